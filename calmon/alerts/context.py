"""The data that rules are handed: one model version's recent past, as of one moment."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calmon.calibration.estimates import Estimate
from calmon.calibration.sample import NO_VALUE
from calmon.calibration.scores import Array, ratio
from calmon.data.catalog import CalibratorFilter, Catalog, ModelVersion, Reference
from calmon.data.cube import WHOLE, Cube
from calmon.data.history import ALL_TRAFFIC, Arrivals, History, Timeline
from calmon.data.serving import serving_calibrator
from calmon.schemas.alerts import Alert, alert_key
from calmon.schemas.config import Config
from calmon.schemas.runs import Run
from calmon.schemas.times import HOUR, hour_after, hour_of

# Two weeks: the refit's default window, and long enough to hold a weekly pause twice.
LOOKBACK_HOURS = 14 * 24
# Windows move back at most this far to wait for labels, which allows for weekly batches.
LABEL_PATIENCE_HOURS = 7 * 24
# An hour's labels have come once it has this share of the usual label rate. A few early ones are not enough.
_ARRIVED_SHARE = 0.25
# With no request for half a day, traffic has stopped, and its last labelled hours must not pass for the present.
_STOPPED_HOURS = 12
# A nightly batch leaves labels a day behind, and this allows half a day more. Beyond it they may be a backlog.
_LATE_HOURS = 36
# Labels come in a burst when the latest hours of arrival bring several times what the best-labelled hour holds.
# It takes two hours, since the newest may have only just begun; steady labelling would then give a factor of 2.
_BURST_HOURS = 2
_BURST_FACTOR = 6
# Each rung is at most twice the one before, so some window fits a change of any age.
_LADDER = (1, 2, 3, 4, 6, 8, 12, 24, 48, 96, 168, 336)
# Segments are ranked by a lower bound on ECE, so that noise names none. A notification has room for a few.
_WORST_SEGMENT_SIGMAS = 2
_WORST_SEGMENTS = 3


class HourlyTraffic(NamedTuple):
    """Requests and their labels in each hour of the lookback, oldest first."""

    requests: Array
    labels: Array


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
        timeline = self.snapshot.timeline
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

    def labelled_until(self, served: CalibratorFilter = ALL_TRAFFIC) -> int:
        """Where label-based windows end: before the trailing hours whose labels have mostly not come yet.

        They never move back into a backlog of labels that is still arriving, where a past incident would look current.
        """
        requests, labels = self.traffic(served)
        usual_rate = ratio(labels.sum(), requests.sum(), 0)
        arrived = np.flatnonzero((labels > 0) & (labels >= usual_rate * requests * _ARRIVED_SHARE))
        if not len(arrived) or not requests[-_STOPPED_HOURS:].any():
            return self.snapshot.end
        hours_late = LOOKBACK_HOURS - 1 - int(arrived[-1])
        if hours_late > _LATE_HOURS and self._labels_are_bursting():
            return self.snapshot.end
        return self.snapshot.end - min(hours_late, LABEL_PATIENCE_HOURS)

    def _labels_are_bursting(self) -> bool:
        just_arrived = self.snapshot.arrivals.labels[-_BURST_HOURS:].sum()
        best_hour = self.snapshot.timeline.labels.sum(0).max()
        return just_arrived > _BURST_FACTOR * best_hour

    def labels_before(self, end: int, served: CalibratorFilter = ALL_TRAFFIC) -> Array:
        """The labels in each hour of the lookback, up to the hour `end`."""
        first = self.snapshot.end - LOOKBACK_HOURS
        return self.traffic(served).labels[: end - first]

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
