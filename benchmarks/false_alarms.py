"""Pages and tickets a year on healthy simulated traffic, beside the same rules read literally.

The real rules run every hour. To make decades affordable, each hour's sums are drawn straight from a large population
of requests, and labels arrive at once. Each year has a fresh baseline of 3,000 rows, so its noise counts too.
"""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from calmon.alerts.context import Snapshot
from calmon.alerts.engine import Evaluation
from calmon.alerts.rules.table import configured_rules
from calmon.calibration.cells import CELLS, MEASURES, Cells
from calmon.calibration.estimates import labelled_ece
from calmon.data.catalog import Activation, Catalog, ModelVersion, VersionState
from calmon.data.columns import categories, factorize, numbers
from calmon.data.cube import OVERALL, WHOLE, Cube
from calmon.data.history import Arrivals, IdReuse, Timeline, Unmatched
from calmon.demo.simulator import Simulator
from calmon.jobs.baseline import baseline_of
from calmon.monitor.aggregate import Aggregator
from calmon.monitor.reference import rows_of
from calmon.reports.figures import shift_figures
from calmon.schemas.config import AggregateSettings, Config
from tests.support.traffic import CALIBRATOR, HOUR, MODEL

YEAR, RING, POPULATION = 365 * 24, 400, 300_000
CONFIG, SIMULATOR = Config(), Simulator()


def healthy_sample(rng, size):
    """As in a real model, a few sure answers are wrong whatever the temperature. The true ECE is about 0.015."""
    sample = SIMULATOR.validation(rng, size)
    slips = rng.random(size) < 0.016
    sample.labels[slips] = rng.integers(0, len(sample.classes), slips.sum())
    return sample


def catalog_of(sample):
    artifact, reference = baseline_of(sample, MODEL, CONFIG, SIMULATOR.temperature, CALIBRATOR)
    state = VersionState(CALIBRATOR, (Activation(CALIBRATOR, 0, "baseline"),))
    return Catalog({MODEL: ModelVersion(state, {CALIBRATOR: artifact}, {CALIBRATOR: reference})})


@cache
def population():
    """What each request, and each label, adds to each (measure, slice, cell)."""
    sample = healthy_sample(np.random.default_rng(0), POPULATION)
    aggregator, each = Aggregator(catalog_of(sample.take(np.arange(100))), AggregateSettings()), np.arange(POPULATION)
    rows = rows_of(sample, MODEL)
    parts = [aggregator.requests(rows, hours=each), aggregator.labels(rows, hours=each)]
    sums = pa.concat_tables(parts)
    fields, values = categories(sums["field"]), categories(sums["value"])
    pairs, pair = factorize(fields.codes * len(values.names) + values.codes)
    slices = [(fields.names[code // len(values.names)], values.names[code % len(values.names)]) for code in pairs]
    measures = np.array([numbers(sums[name]) for name in MEASURES])
    measure, row = np.nonzero(measures)
    keys, column = factorize((measure * len(slices) + pair[row]) * CELLS + numbers(sums["cell"])[row])
    owner = numbers(sums["hour"])[row] + POPULATION * (row >= len(parts[0]))
    return (
        csr_array((measures[measure, row], (owner, column))),
        slices,
        np.unravel_index(keys, (len(MEASURES), len(slices), CELLS)),
    )


class DrawnHistory:
    def __init__(self, rng, labels_per_hour):
        self.rng, self.labels_per_hour, self.now = rng, labels_per_hour, RING
        self.matrix, self.slices, self.keys = population()
        self.totals, self.counts = np.zeros((RING, self.matrix.shape[1])), np.zeros((2, RING + YEAR))
        self.layout = cache(self._layout)

    def advance(self):
        requests = self.rng.integers(0, POPULATION, self.rng.poisson(max(10 * self.labels_per_hour, 200)))
        labels = requests[: self.rng.poisson(self.labels_per_hour)]
        drawn = self.matrix[np.concatenate([requests, labels + POPULATION])]
        self.totals[(self.now + 1) % RING] = self.totals[self.now % RING] + np.bincount(
            drawn.indices, drawn.data, drawn.shape[1]
        )
        self.counts[:, self.now] = len(requests), len(labels)
        self.now += 1

    def _layout(self, fields):
        wanted = sorted({WHOLE, *(name for name in self.slices if name[0] in fields)})
        place = np.array([wanted.index(name) if name in wanted else -1 for name in self.slices])[self.keys[1]]
        columns = np.flatnonzero(place >= 0)
        return wanted, columns, (self.keys[0][columns], slice(None), place[columns], self.keys[2][columns])

    def cube(self, model, fields, edges, served=None, flat=False):
        slices, columns, index = self.layout((OVERALL, *fields))
        cells = Cells.empty(len(edges) - 1, len(slices))
        cells.data[index] = np.diff(self.totals[np.array(edges)[:, None] % RING, columns], axis=0).T
        return Cube(slices, Cells(cells.data @ np.ones((CELLS, 1))) if flat else cells)

    def timeline(self, start, end):
        return Timeline([(MODEL, CALIBRATOR)], self.counts[:1, start:end], self.counts[1:, start:end])

    def arrivals(self, start, end):
        return Arrivals(*self.counts[:, start:end], np.zeros(end - start))

    def gaps(self):
        return []

    def unmatched(self, since, before):
        return Unmatched(0, 0, [], [])

    def id_reuse(self, since):
        return IdReuse(0, 0, 0, 0, 0)


def literal_conditions(history, model, daily_ece):
    """`ece_high`, `ece_drift` and the KL rules on calendar days, with thresholds and no evidence."""
    cube = history.cube(MODEL, [*CONFIG.segments, "top_intent", "@step", "@margin"], [history.now - 24, history.now])
    segments = [name for name in cube.slices if name[0] in (OVERALL, *CONFIG.segments)]
    daily_ece.append(np.nan_to_num(labelled_ece(cube.pick(segments)[0])))
    lasting, reference = np.min(daily_ece[-2:], axis=0) * (len(daily_ece) > 1), model.references[CALIBRATOR]
    kls = [
        values[0] > 0.05 for name, values in shift_figures(cube, model.classes, {}, reference).items() if "kl" in name
    ]
    return lasting > 0.05, np.array([lasting[0] > reference.overall.ece + 0.01, *kls])


def one_year(labels_per_hour, seed):
    rng = np.random.default_rng([labels_per_hour, seed])
    history, catalog, rules = (
        DrawnHistory(rng, labels_per_hour),
        catalog_of(healthy_sample(rng, 3000)),
        configured_rules(CONFIG),
    )
    alerts, fired, daily_ece, was = {}, Counter(), [], (False, False)
    for hour in range(1, YEAR + 1):
        history.advance()
        evaluation = Evaluation(Snapshot(history.now * HOUR, CONFIG, history, catalog, alerts, {}), alerts, "")
        evaluation.run([rule for rule in rules if rule.name != "refit_overdue"])
        assert not evaluation.failures, evaluation.failures
        fired.update((alert.severity, alert.rule) for alert in evaluation.changes if alert.state == "firing")
        if hour % 24 == 0:
            now = literal_conditions(history, catalog.versions[MODEL], daily_ece)
            for severity, before, after in zip(("page", "ticket"), was, now, strict=True):
                fired[f"literal {severity}", ""] += int((after & ~np.array(before)).sum())
            was = now
    return fired


def run(report, scale):
    with ProcessPoolExecutor() as pool:
        for rate, years in ((100, 30), (5, 4), (1800, 4)):
            years = max(round(years * scale), 1)
            fired = sum(pool.map(one_year, [rate] * years, range(years)), Counter())
            kinds = ("page", "ticket", "literal page", "literal ticket")
            figures = {
                f"{kind}s a year": sum(n for (severity, _), n in fired.items() if severity == kind) / years
                for kind in kinds
            }
            causes = ", ".join(f"{rule} {count}" for (_, rule), count in fired.most_common() if rule)
            report(f"{rate} labels an hour, {years} years", **figures, alerts=causes or "none")
