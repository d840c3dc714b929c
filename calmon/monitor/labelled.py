"""A window of labelled requests as a sample, weighted back to traffic."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from calmon.calibration.cells import CELLS
from calmon.calibration.rebuild import EXTREME
from calmon.calibration.sample import NO_VALUE, Categories, Sample
from calmon.calibration.scores import LOG_ZERO, Array, ratio
from calmon.data.columns import SEGMENT, categories, numbers, segment_columns, stacked, whole
from calmon.data.cube import OVERALL
from calmon.data.history import History
from calmon.monitor.aggregate import Aggregator, cells_of, counted
from calmon.monitor.classes import class_of
from calmon.monitor.derive import derived
from calmon.monitor.scoring import raw_logits
from calmon.schemas.times import HOUR_MS

MOST_LOGITS = 3_000_000
"""A period with more than this is thinned. That still leaves a temperature within a fraction of a percent."""
_FEWEST_ROWS = 10_000


@dataclass(frozen=True)
class Labelled:
    sample: Sample
    rows: pa.Table
    """The `time` and `key` of each of the sample's rows."""
    extreme_logits: Array | None
    """The logits under the other guess at values that rounding hid, if any were."""
    unusable: int
    """Labels left out because their logits are neither logged nor recoverable."""
    unlabelled_share: float
    """Of the last period's traffic, the share in strata that have no label."""

    @property
    def hours(self) -> Array:
        return numbers(self.rows["time"]) // HOUR_MS


def labelled_window(history: History, aggregator: Aggregator, name: str, edges: Sequence[int]) -> Labelled:
    """Each label stands for the requests of its stratum, calibrator and period. `edges` bound the periods."""
    model, periods = aggregator.catalog.model(name), len(edges) - 1
    labels = history.cube(name, [OVERALL], edges, flat=True).overall.labels[:, 0]
    most = max(MOST_LOGITS // len(model.classes), _FEWEST_ROWS)
    thinning = [int(count // most) + 1 for count in labels]
    rows = stacked([history.labelled(name, edges[i], edges[i + 1], thinning[i]) for i in range(periods)])
    rows = rows.filter(counted(categories(rows["source"]), aggregator.settings))
    columns = ["time", "key", *(column for column in rows.column_names if column.startswith(SEGMENT))]
    kept, truths, weights = [rows.slice(0, 0).select(columns)], [np.empty(0, np.intp)], [np.empty(0)]
    logits, extremes = ([np.empty((0, len(model.classes)), np.float32)] for _ in range(2))
    covered = 0.0
    for group in derived(rows, aggregator.catalog, aggregator.settings.policy) if len(rows) else ():
        assert group.artifact
        truth = class_of(categories(group.rows["label"]), model.classes)
        usable, likely = raw_logits(group.rows, model, truth)
        hidden = group.rows["logits"].null_count or (numbers(whole(group.rows["logits"]).flatten()) == LOG_ZERO).any()
        logits.append(likely)
        extremes.append(raw_logits(group.rows, model, truth, EXTREME)[1] if hidden else likely)
        period = np.searchsorted(edges, numbers(group.rows["time"]) // HOUR_MS, "right") - 1
        stratum = (period * CELLS + cells_of(group))[usable]
        served = model.served_by(group.artifact.calibrator_version)
        traffic = history.cube(name, [OVERALL], edges, served).overall.requests.ravel()
        sizes = np.bincount(stratum, minlength=len(traffic))
        weights.append(np.maximum(ratio(traffic, sizes, 0), 1)[stratum])
        covered += traffic[-CELLS:] @ (sizes[-CELLS:] > 0)
        truths.append(truth[usable])
        kept.append(group.rows.select(columns).filter(usable))
    table, rebuilt = stacked(kept), rows["logits"].null_count > 0 and not model.binary
    segments = {field: _named(column) for field, column in segment_columns(table).items()}
    sample = Sample(
        model.classes, np.concatenate(logits), np.concatenate(truths), np.concatenate(weights), segments, rebuilt
    )
    differs = any(a is not b for a, b in zip(logits[1:], extremes[1:], strict=True))
    recent = history.cube(name, [OVERALL], edges[-2:], flat=True).overall.requests.sum()
    return Labelled(
        sample=sample,
        rows=table.select(["time", "key"]),
        extreme_logits=np.concatenate(extremes) if differs else None,
        unusable=len(rows) - len(table),
        unlabelled_share=1 - float(ratio(covered, recent, 1)),
    )


def _named(column: Categories) -> Categories:
    return column.renamed(name or NO_VALUE for name in column.names)
