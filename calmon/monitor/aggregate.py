"""From rows to sums. Adding a row's sums with the weight -1 takes it out again exactly."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from calmon.calibration.cells import CELLS, MEASURES, cell_of
from calmon.calibration.delays import EDGES, bucket_of
from calmon.calibration.metrics import BINS, bin_of, brier_scores, log_losses
from calmon.calibration.sample import NO_VALUE, Categories
from calmon.calibration.scores import Array
from calmon.calibration.thresholds import GRID, step_of
from calmon.data.catalog import Catalog, Group
from calmon.data.columns import ABSENT, POOLED, categories, factorize, flags, numbers, present, segment_columns
from calmon.data.cube import DELAY, MARGIN, NEGATIVE, OUTSIDE, OVERALL, POSITIVE, SOURCE, STEP, TOP_LABEL, TRUTH
from calmon.monitor.classes import canonical, class_of, fold
from calmon.monitor.derive import decider_for, derived, least_margin
from calmon.monitor.scoring import served_probabilities
from calmon.schemas.config import CLASS_FIELD, GROUP_FIELD, AggregateSettings
from calmon.schemas.records import AUTO_ROUTE
from calmon.schemas.times import HOUR_MS

SUMS = pa.schema(
    {"hour": pa.int64()}
    | dict.fromkeys(("model_version", "calibrator", "field", "value"), pa.string())
    | {"cell": pa.int8()}
    | dict.fromkeys(MEASURES, pa.float64())
)
_STEP_NAMES, _BIN_NAMES = [str(i) for i in range(len(GRID))], [str(i) for i in range(BINS)]


def counted(sources: Categories, settings: AggregateSettings) -> Array:
    """Which labels are from a source that the config does not exclude."""
    excluded = set(map(fold, settings.exclude_sources))
    return np.array([fold(name) not in excluded for name in sources.names], bool)[sources.codes]


@dataclass(frozen=True)
class Aggregator:
    """`hours` overrides the hour that each row is added to."""

    catalog: Catalog
    settings: AggregateSettings

    def requests(self, rows: pa.Table, weights: Array | float = 1.0, hours: Array | None = None) -> pa.Table:
        return _joined([sums for part in self._parts(rows, weights, hours) for sums in part.requests()])

    def labels(self, rows: pa.Table, weights: Array | float = 1.0, hours: Array | None = None) -> pa.Table:
        """`rows` are requests joined to their labels."""
        return _joined([sums for part in self._parts(rows, weights, hours) for sums in part.labels()])

    def _parts(self, rows: pa.Table, weights: Array | float, hours: Array | None) -> Iterator["_Part"]:
        if len(rows):
            hours = numbers(rows["time"]) // HOUR_MS if hours is None else hours
            for group in derived(rows, self.catalog, self.settings.policy):
                yield _Part(
                    group, self.settings, np.broadcast_to(weights, len(rows))[group.places], hours[group.places]
                )


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).combine_chunks() if tables else SUMS.empty_table()


def cells_of(group: Group) -> Array:
    """The stratum of each complete row."""
    binary = group.model is not None and group.model.binary
    negative = class_of(categories(group.rows["top"]), group.model.classes) == 0 if group.model and binary else None
    return cell_of(numbers(group.rows["decision"]), numbers(group.rows["confidence"]), negative)


class _Part:
    """The rows of one calibrator."""

    def __init__(self, group: Group, settings: AggregateSettings, weights: Array, hours: Array) -> None:
        self.group, self.rows, self.settings = group, group.rows, settings
        self.weights = None if (weights == 1).all() else weights
        self.classes = group.model.classes if group.model else ()
        self.top = canonical(categories(self.rows["top"]), self.classes)
        self.confidence, self.cell = numbers(self.rows["confidence"]), cells_of(group)
        models, calibrators = categories(self.rows["model_version"]), categories(self.rows["calibrator"])
        first, shape = hours.min(), (int(np.ptp(hours)) + 1, len(models.names), len(calibrators.names))
        keys, self.base = factorize(np.ravel_multi_index((hours - first, models.codes, calibrators.codes), shape))
        hour, model, calibrator = np.unravel_index(keys, shape)
        self.bases = pa.table(
            [hour + first, pa.array(models.names).take(model), pa.array(calibrators.names).take(calibrator)],
            SUMS.names[:3],
        )

    def requests(self) -> Iterator[pa.Table]:
        margin = numbers(self.rows["margin"])
        known = ~np.isnan(margin)
        ones = np.ones(len(margin))
        known_margins = np.where(known, margin, 0)
        measures = {
            "requests": ones,
            "confidence": self.confidence,
            "margin_count": known * ones,
            "margin_sum": known_margins,
        }
        yield from self._by_segment(measures | {"covered": self._covered(margin) * ones})
        yield self._sum(STEP, Categories(step_of(self.confidence), _STEP_NAMES), {"requests": ones})
        yield self._sum(MARGIN, Categories(bin_of(known_margins), _BIN_NAMES), {"requests": known * ones}, cell=0)

    def labels(self) -> Iterator[pa.Table]:
        label, sources = canonical(categories(self.rows["label"]), self.classes), categories(self.rows["source"])
        truth = class_of(label, self.classes)
        correct = self._correct(label, truth)
        named = np.array([name not in (ABSENT, POOLED) for name in self.top.names])[self.top.codes]
        counts = named & counted(sources, self.settings)

        def judged(rows: Array) -> dict[str, Array]:
            return {"labels": rows * 1.0, "correct": rows * correct * 1.0, "label_confidence": rows * self.confidence}

        measures = judged(counts) | {"matched": np.ones(len(truth))}
        if self.group.model and self.group.artifact:
            probabilities, exact = served_probabilities(self.rows, self.group.model, self.group.artifact)
            scored = (counts & exact & (truth >= 0)) * 1.0
            measures["nll"], measures["brier"] = (scored * f(probabilities, truth) for f in (log_losses, brier_scores))
            measures["scored"] = scored
            yield self._truth(probabilities, truth, counts & (truth >= 0))
            yield self._sum(OUTSIDE, label, {"labels": (counts & (truth < 0)) * 1.0}, cell=0)
        if "label_time" in self.rows.column_names:
            yield self._delays(truth, correct, counts)
        yield from self._by_segment(measures)
        yield self._sum(STEP, Categories(step_of(self.confidence), _STEP_NAMES), judged(counts))
        yield self._sum(
            SOURCE,
            sources.renamed(name or NO_VALUE for name in sources.names),
            judged(named) | {"matched": measures["matched"]},
        )

    def _delays(self, truth: Array, correct: Array, counts: Array) -> pa.Table:
        """The labels by their delay. An undated one's runs from its request's receipt, so a backfill has none."""
        asked_ms = np.where(
            flags(self.rows["dated"]), numbers(self.rows["time"]), 1000 * numbers(self.rows["received"])
        )
        buckets = bucket_of((numbers(self.rows["label_time"]) // 1000 - asked_ms) / HOUR_MS)
        names = [str(bucket) for bucket in range(len(EDGES))]
        if len(self.classes) == 2:
            buckets = 2 * buckets + (truth == 1)
            names = [name + side for name in names for side in (NEGATIVE, POSITIVE)]
        known = (counts & present(self.rows["dated"])) * 1.0
        return self._sum(DELAY, Categories(buckets, names), {"labels": known, "correct": known * correct}, cell=0)

    def _correct(self, label: Categories, truth: Array) -> Array:
        if self.classes:
            return (truth >= 0) & (truth == class_of(self.top, self.classes))
        folded = Categories.of(map(fold, [*label.names, *self.top.names])).codes
        return folded[label.codes] == folded[len(label.names) + self.top.codes]

    def _covered(self, margin: Array) -> Array:
        """The logged decision where it was made at the calibrator's threshold, else the decision that this gives."""
        decider = decider_for(self.top, self.group.artifact, self.settings.policy)
        decision = numbers(self.rows["decision"])
        same = np.abs(numbers(self.rows["threshold"]) - np.array(decider.thresholds)[self.top.codes]) < 1e-6
        if not same.all():
            ours = decider.many(self.top.codes, self.confidence, least_margin(self.confidence, margin))
            decision = np.where(same, decision, ours)
        return decision == AUTO_ROUTE

    def _by_segment(self, measures: Mapping[str, Array]) -> Iterator[pa.Table]:
        slicings = [(OVERALL, Categories(np.zeros(len(self.cell), np.intp), [""])), *segment_columns(self.rows).items()]
        slicings.append((CLASS_FIELD, self.top.renamed(name or NO_VALUE for name in self.top.names)))
        for name, members in self.settings.class_groups.items():
            folded = set(map(fold, members))
            inside = np.array([fold(top) in folded for top in self.top.names], np.intp)
            slicings.append((GROUP_FIELD, Categories(inside[self.top.codes], [ABSENT, name])))
        for field, values in slicings:
            yield self._sum(field, values, measures, skip_absent=field != OVERALL)
            if len(self.classes) == 2:
                cell = cell_of(numbers(self.rows["decision"]), self.confidence)
                yield self._sum(TOP_LABEL + field, values, measures, cell, skip_absent=field != OVERALL)

    def _truth(self, probabilities: Array, truth: Array, counts: Array) -> pa.Table:
        strata, stratum = factorize(self.base * CELLS + self.cell)
        order = np.argsort(stratum, kind="stable")
        starts = np.searchsorted(stratum[order], np.arange(len(strata)))
        weights = (counts * (1.0 if self.weights is None else self.weights))[order, None]
        probabilities, happened = probabilities[order], truth[order, None] == np.arange(len(self.classes))
        parts = {"labels": happened, "label_confidence": probabilities, "brier": (happened - probabilities) ** 2}
        sums = {name: np.add.reduceat(part * weights, starts).ravel() for name, part in parts.items()}
        stratum, value = np.divmod(np.arange(len(strata) * len(self.classes)), len(self.classes))
        return self._table(
            TRUTH, strata[stratum] // CELLS, Categories(value, self.classes), strata[stratum] % CELLS, sums
        )

    def _sum(
        self,
        field: str,
        values: Categories,
        measures: Mapping[str, Array],
        cell: Array | int | None = None,
        skip_absent: bool = False,
    ) -> pa.Table:
        shape = (len(self.bases), len(values.names), CELLS)
        index = (self.base * shape[1] + values.codes) * CELLS + (self.cell if cell is None else cell)
        keys, index = (np.arange(np.prod(shape)), index) if np.prod(shape) <= len(index) else factorize(index)
        sums = {
            name: np.bincount(index, column if self.weights is None else column * self.weights, len(keys))
            for name, column in measures.items()
        }
        base, value, cells = np.unravel_index(keys, shape)
        keep = np.array([name != ABSENT for name in values.names])[value] if skip_absent else True
        return self._table(field, base, Categories(value, values.names), cells, sums, keep)

    def _table(
        self,
        field: str,
        base: Array,
        values: Categories,
        cell: Array,
        sums: Mapping[str, Array],
        keep: Array | bool = True,
    ) -> pa.Table:
        rows = np.flatnonzero(np.any(list(sums.values()), axis=0) & keep)
        names, zeros = pa.array(values.names, pa.string()).take(values.codes[rows]), pa.array(np.zeros(len(rows)))
        measures = [sums[name][rows] if name in sums else zeros for name in MEASURES]
        keys = [*self.bases.take(base[rows]).columns, pa.repeat(field, len(rows)), names, cell[rows].astype(np.int8)]
        return pa.table([*keys, *measures], schema=SUMS)
