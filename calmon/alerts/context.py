"""The data that rules are handed: one model version's recent past, as of one moment."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from calmon.alerts.memory import Memory
from calmon.alerts.past import LABELLED_FIGURES, PAST_HOURS, Figure, Past
from calmon.calibration.estimates import Estimate
from calmon.calibration.sample import NO_VALUE
from calmon.calibration.scores import Array, ratio
from calmon.calibration.variation import DAY, SHORT_STEP, WEEK
from calmon.data.catalog import CalibratorFilter, Catalog, ModelVersion, Reference
from calmon.data.cube import WHOLE, Cube
from calmon.data.history import ALL_TRAFFIC, Arrivals, History, Timeline
from calmon.data.maturity import Maturity, maturity
from calmon.data.serving import serving_calibrator
from calmon.schemas.alerts import Alert, alert_key
from calmon.schemas.config import Config
from calmon.schemas.runs import Run
from calmon.schemas.times import HOUR, hour_after, hour_of, parse_time

# Two weeks: the refit's default window, and long enough to hold a weekly pause twice.
LOOKBACK_HOURS = 14 * 24
# An hour's labels have come once it has this share of the usual label rate. A few early ones are not enough.
_ARRIVED_SHARE = 0.25
# With no request for half a day, traffic has stopped, and its last labelled hours must not pass for the present.
_STOPPED_HOURS = 12
# A nightly batch leaves labels a day behind, and this allows half a day more. Beyond it they are slow, or a backlog.
_LATE_HOURS = 36
# Labels come in a burst when the latest hours of arrival bring several times what the best-labelled hour holds.
# It takes two hours, since the newest may have only just begun; steady labelling would then give a factor of 2.
_BURST_HOURS = 2
_BURST_FACTOR = 6
# What was learned is learned again each time that the records grow by about a fifth, as at the start or in a backfill.
_GROWTH = 1.2
# Otherwise delays are learned four times a day, since a swap may be waiting for them.
_MATURITY_HOURS = 6
# `ece_high` fires when a fault is two days old.
_HOURS_TO_CONFIRM = 48
# Each rung is at most twice the one before, so some window fits a change of any age.
_LADDER = (1, 2, 3, 4, 6, 8, 12, 24, 48, 96, 168, 336)
# Segments are ranked by a lower bound on ECE, so that noise names none. A notification has room for a few.
_WORST_SEGMENT_SIGMAS = 2
_WORST_SEGMENTS = 3


class HourlyTraffic(NamedTuple):
    """Requests and their labels in each hour of the lookback, oldest first."""

    requests: Array
    labels: Array


def _hours_late(traffic: HourlyTraffic) -> int | None:
    """How many hours follow the last one whose labels have come. None if none has any."""
    requests, labels = traffic
    usual_rate = ratio(labels.sum(), requests.sum(), 0)
    arrived = np.flatnonzero((labels > 0) & (labels >= usual_rate * requests * _ARRIVED_SHARE))
    return len(labels) - 1 - int(arrived[-1]) if len(arrived) else None


def ladder(hours: int) -> tuple[int, ...]:
    """Windows from one hour up to `hours`, so that a sharp change is seen early and a slight one at all."""
    return (*(span for span in _LADDER if span < hours), hours)


@dataclass(frozen=True)
class Snapshot:
    """The state at one moment, which all model versions share. `alerts` is updated as each rule is evaluated."""

    now: float
    config: Config
    history: History
    catalog: Catalog
    alerts: Mapping[str, Alert]
    runs: Mapping[str, Run]
    """The latest refit of each model version."""
    events: Callable[[str, float], Iterable[Alert]]
    """A model version's alerts as they fired and resolved, since a time."""
    memory: Memory

    def with_state(self, catalog: Catalog, alerts: Mapping[str, Alert]) -> "Snapshot":
        """The same moment with another catalog and alerts, keeping what was already read."""
        snapshot = copy(self)
        vars(snapshot).update(catalog=catalog, alerts=alerts)
        return snapshot

    @cached_property
    def end(self) -> int:
        """Where the lookback ends: at the end of the hour that is under way."""
        return hour_after(self.now)

    @cached_property
    def timeline(self) -> Timeline:
        """The lookback's requests and labels, by the hour of the request."""
        return self.history.timeline(self.end - LOOKBACK_HOURS, self.end)

    @cached_property
    def long_timeline(self) -> Timeline:
        """The same, for a lookback before the oldest request that a label can still find."""
        return self.history.timeline(self.end - LOOKBACK_HOURS - DAY * self.config.retention_days, self.end)

    @cached_property
    def arrivals(self) -> Arrivals:
        """The lookback's records, by the hour in which they were received."""
        return self.history.arrivals(self.end - LOOKBACK_HOURS, self.end)


@dataclass(frozen=True)
class Context:
    """One model version's view of a snapshot. The `name` is empty for rules on the monitor itself.

    Its windows hold only the traffic of the calibrator now serving, which is compared with its own reference.
    """

    snapshot: Snapshot
    name: str
    _cubes: dict[object, Cube] = field(default_factory=dict)
    _inflations: dict[object, Array] = field(default_factory=dict)

    @cached_property
    def model(self) -> ModelVersion | None:
        """The model version's calibrators and references, if it has a baseline."""
        return self.snapshot.catalog.versions.get(self.name)

    def alert(self, rule: str, segment: dict[str, str] | None = None) -> Alert | None:
        """A rule's alert in any state, for a segment or by default the whole model."""
        return self.snapshot.alerts.get(alert_key(rule, self.name, segment or {}))

    def firing(self, rule: str, segment: dict[str, str] | None = None) -> Alert | None:
        """The same as `alert`, but only if it is firing."""
        alert = self.alert(rule, segment)
        return alert if alert and alert.state == "firing" else None

    def traffic(self, served: CalibratorFilter = ALL_TRAFFIC) -> HourlyTraffic:
        """The model version's traffic over the lookback, by default under any calibrator."""
        return self._traffic_in(self.snapshot.timeline, served)

    def _traffic_in(self, timeline: Timeline, served: CalibratorFilter) -> HourlyTraffic:
        mine = np.array([model == self.name and served.includes(logged) for model, logged in timeline.names], float)
        return HourlyTraffic(mine @ timeline.requests, mine @ timeline.labels)

    @cached_property
    def serving(self) -> str | None:
        """The active calibrator once routers have taken it up; until then, the one that they use most."""
        if not self.model:
            return None
        return serving_calibrator(self.model, self.snapshot.timeline, self.model.active.calibrator_version)

    @cached_property
    def served(self) -> CalibratorFilter:
        """Selects the serving calibrator's traffic."""
        return self.model.served_by(self.serving) if self.model and self.serving else ALL_TRAFFIC

    @cached_property
    def reference(self) -> Reference | None:
        """What good traffic looks like under the serving calibrator."""
        return self.model.references[self.serving] if self.model and self.serving else None

    @cached_property
    def start(self) -> int:
        """The first hour that counts. It is 0 unless the calibrator is back in service after an earlier turn."""
        if not self.model:
            return 0
        turns = [step for step in self.model.state.activations if step.version == self.serving]
        return hour_of(turns[-1].time) if len(turns) > 1 else 0

    @cached_property
    def _growth(self) -> tuple[int, ...]:
        """Changes whenever the lookback's requests or labels have grown or shrunk by `_GROWTH`."""
        return tuple(int(math.log(1 + hourly.sum().clip(0), _GROWTH)) for hourly in self.traffic())

    @cached_property
    def maturity(self) -> Maturity:
        """How long a request's labels must be waited for, before those that have come speak for the rest."""
        snapshot = self.snapshot
        stamp = (snapshot.end // _MATURITY_HOURS, self._growth)
        learn = partial(maturity, snapshot.history, snapshot.config, self.name, snapshot.now)
        return snapshot.memory.recall((self.name, "maturity"), stamp, learn)

    def labelled_until(self, served: CalibratorFilter = ALL_TRAFFIC) -> int:
        """Where label-based windows end: before the trailing hours whose labels are not mature, or have not come."""
        end = self.snapshot.end
        if not self.maturity.settled:
            return end - len(self._traffic_in(self.snapshot.long_timeline, served).labels)
        return end - max(self._hours_without_labels(served), self.maturity.wait_hours)

    def _hours_without_labels(self, served: CalibratorFilter) -> int:
        """How many trailing hours have under a share of their labels.

        None count while a backlog is arriving, since a past incident in it would look current.
        """
        recent = self.traffic(served)
        if not recent.requests[-_STOPPED_HOURS:].any():
            return 0
        late = _hours_late(recent)
        if late is not None and late <= _LATE_HOURS:
            return late
        timeline = self.snapshot.long_timeline
        just_arrived = self.snapshot.arrivals.labels[-_BURST_HOURS:].sum()
        if just_arrived > _BURST_FACTOR * timeline.labels.sum(0).max():
            return 0
        return _hours_late(self._traffic_in(timeline, served)) or 0

    def labels_before(self, end: int, served: CalibratorFilter = ALL_TRAFFIC) -> Array:
        """The labels in each hour up to the hour `end`, for about the length of the lookback."""
        late = self.snapshot.end - end
        timeline = self.snapshot.timeline if late <= _LATE_HOURS else self.snapshot.long_timeline
        labels = self._traffic_in(timeline, served).labels
        return labels[: max(len(labels) - late, 0)][-LOOKBACK_HOURS:]

    @cached_property
    def labelled_past(self) -> Past:
        """The last weeks whose labels are in."""
        return self._past("labelled past", self.labelled_until())

    @cached_property
    def past(self) -> Past:
        """The last weeks, for figures that need no labels."""
        return self._past("past", self.snapshot.end)

    def _past(self, kind: str, end: int) -> Past:
        """The weeks before about the hour `end`. They are read again once a day, and more often while they are few."""
        snapshot = self.snapshot
        is_young = not self.traffic().requests[:WEEK].any()
        stamp = (
            end // (SHORT_STEP if is_young else DAY),
            self._growth,
            self.model and len(self.model.state.activations),
        )

        def read() -> Past:
            return Past(snapshot.history, self.name, self.model, end, self._incidents())

        return snapshot.memory.recall((self.name, kind), stamp, read)

    def _incidents(self) -> list[tuple[int, int]]:
        """The hours of the requests that made `ece_high` fire for the whole model."""
        late = self.snapshot.end - self.labelled_until()
        since = self.snapshot.now - (PAST_HOURS + late) * HOUR
        spells = {}
        for alert in [*self.snapshot.events(self.name, since), self.alert("ece_high")]:
            if alert and alert.rule == "ece_high" and not alert.segment and alert.fired_at:
                ended = parse_time(alert.since) if alert.state == "resolved" else self.snapshot.now
                spells[hour_of(parse_time(alert.fired_at))] = hour_after(ended)
        return [(fired - _HOURS_TO_CONFIRM - late, ended - late) for fired, ended in spells.items()]

    def inflation(self, figure: Figure, hours: int, sigmas: float) -> Array:
        """How many times its sampling variance a figure of the last `hours` usually varies by.

        A rule whose `sigmas` are 0 is to be read literally, and is allowed no variation.
        """
        key = (figure, hours)
        if key not in self._inflations:
            needs_labels = figure in LABELLED_FIGURES
            past = self.labelled_past if needs_labels else self.past
            end, counts = self._labelled_counts if needs_labels else self._request_counts
            # Few lengths of window are learned, so that they can be kept.
            learned_hours = max(span for span in _LADDER if span <= self.seen(hours))
            self._inflations[key] = past.inflation(figure, learned_hours, end, counts[-hours:].sum())
        return self._inflations[key] if sigmas else np.ones_like(self._inflations[key])

    @cached_property
    def _labelled_counts(self) -> tuple[int, Array]:
        return self.labelled_end, self.labels_before(self.labelled_end, self.served)

    @cached_property
    def _request_counts(self) -> tuple[int, Array]:
        return self.snapshot.end, self.traffic(self.served).requests

    def varying(self, estimate: Estimate, spans: Sequence[int], sigmas: float) -> Estimate:
        """An estimate of the last `spans` hours, one to a row, with the model's usual variation in its noise.

        A segment is taken to vary by the same multiple of its sampling noise as the whole model.
        """
        inflation = np.array([self.inflation("gaps", hours, sigmas) for hours in spans])
        return estimate.varying(np.expand_dims(inflation, tuple(range(1, estimate.labels.ndim))))

    @cached_property
    def labelled_end(self) -> int:
        """Where the serving calibrator's label-based windows end."""
        return self.labelled_until(self.served)

    @cached_property
    def hours_served(self) -> float:
        """For how long the serving calibrator has had traffic in this turn, as far as the lookback shows."""
        busy = np.flatnonzero(self.traffic(self.served).requests)
        first = self.snapshot.end - LOOKBACK_HOURS + int(busy[0]) if len(busy) else self.snapshot.end
        return self.snapshot.now / HOUR - max(first, self.start)

    def seen(self, hours: int) -> int:
        """How much of a window the serving calibrator has filled."""
        return max(min(hours, math.ceil(self.hours_served)), 1)

    def periods(
        self, ages: Sequence[int], fields: Sequence[str] = (), labelled: bool = True, flat: bool = False
    ) -> Cube:
        """Back-to-back periods, oldest first, that start these many hours before the end.

        `ages` descend. The end is `labelled_end`, or the present if not `labelled`. `flat` adds all cells into one.
        """
        key = (tuple(ages), tuple(fields), labelled, flat)
        if key not in self._cubes:
            end = self.labelled_end if labelled else self.snapshot.end
            earliest = min(self.start, end)
            edges = [max(end - age, earliest) for age in (*ages, 0)]
            self._cubes[key] = self.snapshot.history.cube(self.name, fields, edges, self.served, flat)
        return self._cubes[key]

    def trailing(
        self, spans: Sequence[int], fields: Sequence[str] = (), labelled: bool = True, flat: bool = False
    ) -> Cube:
        """The last `span` hours for each of the ascending `spans`."""
        cube = self.periods(spans[::-1], fields, labelled, flat)
        newest_periods = np.tri(len(spans))[:, ::-1]  # row i adds up the last i + 1 periods
        return Cube(cube.slices, cube.cells.combined(newest_periods))

    def worst_segments(self, hours: int) -> list[dict[str, object]]:
        """The segment values that add most miscalibration to the whole."""
        cube = self.trailing([hours], self.snapshot.config.slicings)
        estimate = Estimate(cube.cells[0])
        least_ece = estimate.gaps.at_least(_WORST_SEGMENT_SIGMAS)
        harm = np.where(estimate.known, least_ece * np.sqrt(estimate.requests), 0)
        worst: list[dict[str, object]] = []
        for i in np.argsort(-harm).tolist():
            name, value = cube.slices[i]
            if harm[i] > 0 and (name, value) != WHOLE and value != NO_VALUE:
                worst.append(
                    {"segment": {name: value}, "ece": float(estimate.ece[i]), "labels": int(estimate.labels[i])}
                )
            if len(worst) == _WORST_SEGMENTS:
                break
        return worst
