"""In a backtest: logged requests as the calibrator that it had promoted by then would have served them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from calmon.calibration.calibrators import calibrate
from calmon.calibration.policy import Decider
from calmon.calibration.sample import Categories
from calmon.calibration.scores import Array, top_two
from calmon.data.catalog import Activation, Catalog, ModelVersion
from calmon.data.columns import names_column, numbers, replaced, segment_columns, stacked
from calmon.monitor.scoring import raw_logits
from calmon.schemas.artifact import Artifact, GroupTemperature, Temperature


def at_baseline(model: ModelVersion) -> ModelVersion:
    """A model version before any swap. Its later calibrators stay known, since the logs may name them."""
    first = Activation(model.state.baseline, 0, "baseline")
    return ModelVersion(replace(model.state, activations=(first,), pinned=False), model.artifacts, model.references)


def rescored(rows: pa.Table, catalog: Catalog) -> pa.Table:
    """Score each request with the calibrator that was active at its time.

    The order of rows may change. Those whose logits cannot be recovered stay as logged.
    """
    swapped = any(len(model.state.activations) > 1 for model in catalog.versions.values())
    if not swapped or not len(rows):
        return rows
    parts: list[pa.Table] = []
    for group in catalog.groups(rows):
        if group.model:
            parts.extend(_by_activation(group.rows, group.model))
        else:
            parts.append(group.rows)
    return stacked(parts).combine_chunks()


def _by_activation(rows: pa.Table, model: ModelVersion) -> Iterator[pa.Table]:
    steps = model.activation_at(numbers(rows["time"]))
    for step in np.unique(steps).tolist():
        part = rows.filter(steps == step)
        if step == 0:
            yield part
            continue
        # The logs were written without the replay's swaps, so those have no bearing on what must be undone.
        usable, logits = raw_logits(part, at_baseline(model))
        artifact = model.artifacts[model.state.activations[step].version]
        yield _served(part.filter(usable), logits, artifact)
        yield part.filter(~usable)


def _served(rows: pa.Table, logits: Array, artifact: Artifact) -> pa.Table:
    """The rows as a router with this calibrator would have logged them."""
    two = top_two(calibrate(artifact.parameters, logits, artifact.classes, segment_columns(rows)))
    decider = Decider(artifact.policy, artifact.classes)
    served = replaced(
        rows,
        calibrator=names_column(Categories(np.zeros(len(rows), np.intp), [artifact.calibrator_version])),
        confidence=pa.array(two.confidence),
        second_confidence=pa.array(two.second_confidence),
        margin=pa.array(two.margin),
        decision=pa.array(decider.many(two.top, two.confidence, two.margin)),
        threshold=pa.array(np.array(decider.thresholds)[two.top]),
    )
    if isinstance(artifact.parameters, Temperature | GroupTemperature):
        # A temperature keeps the order of the classes, so the logged names stand, ties included.
        return served
    return replaced(
        served,
        top=names_column(Categories(two.top, artifact.classes)),
        second=names_column(Categories(two.second, artifact.classes)),
    )
