"""In a backtest: logged requests as the calibrator that it had promoted by then would have served them."""

import numpy as np
import pyarrow as pa

from calmon.calibration.calibrators import calibrate
from calmon.calibration.policy import Decider
from calmon.calibration.sample import Categories
from calmon.calibration.scores import top_two
from calmon.data.catalog import Catalog
from calmon.data.columns import names_column, numbers, replaced, segment_columns, stacked
from calmon.monitor.scoring import raw_logits
from calmon.schemas.artifact import Artifact


def rescored(rows: pa.Table, catalog: Catalog) -> pa.Table:
    """The order of rows may change. Those whose logits cannot be recovered stay as logged."""
    if not len(rows) or all(len(model.state.activations) == 1 for model in catalog.versions.values()):
        return rows
    parts = []
    for model, _, group, _ in catalog.groups(rows):
        steps = model.activation_at(numbers(group["time"])) if model else np.zeros(len(group), int)
        for step in np.unique(steps).tolist():
            part = group.filter(steps == step)
            if model and step:
                usable, logits = raw_logits(part, model)
                parts.append(
                    _served(part.filter(usable), logits, model.artifacts[model.state.activations[step].version])
                )
                part = part.filter(~usable)
            parts.append(part)
    return stacked(parts).combine_chunks()


def _served(rows: pa.Table, logits: np.ndarray, artifact: Artifact) -> pa.Table:
    two = top_two(calibrate(artifact.parameters, logits, artifact.classes, segment_columns(rows)))
    decider = Decider(artifact.policy, artifact.classes)
    # A temperature keeps the order of the classes, so the logged names stand, ties included.
    return replaced(
        rows,
        calibrator=names_column(Categories(np.zeros(len(rows), np.intp), [artifact.calibrator_version])),
        confidence=pa.array(two.confidence),
        second_confidence=pa.array(two.second_confidence),
        margin=pa.array(two.margin),
        decision=pa.array(decider.many(two.top, two.confidence, two.margin)),
        threshold=pa.array(np.array(decider.thresholds)[two.top]),
    )
