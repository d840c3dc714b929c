"""The data that rules are handed: one model version's recent past, as of one moment."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from calmon.calibration.estimates import Estimate
from calmon.calibration.sample import NO_VALUE
from calmon.calibration.scores import Array, ratio
from calmon.data.catalog import CalibratorFilter, Catalog, ModelVersion, Reference
from calmon.data.cube import Cube
from calmon.data.history import ALL_TRAFFIC, Arrivals, History, Timeline
from calmon.data.serving import serving_calibrator
from calmon.schemas.alerts import Alert, alert_key
from calmon.schemas.config import Config
from calmon.schemas.runs import Run
from calmon.schemas.times import HOUR, hour_after, hour_of

LOOKBACK_HOURS = 14 * 24
LABEL_PATIENCE_HOURS = 7 * 24
_LATE_HOURS = 36
_LADDER = (1, 2, 3, 4, 6, 8, 12, 24, 48, 96, 168, 336)


def ladder(hours: int) -> tuple[int, ...]:
    """Windows from one hour up to `hours`, so that a sharp change is seen early and a slight one at all."""
    return (*(span for span in _LADDER if span < hours), hours)


@dataclass(frozen=True)
class Snapshot:
    """What all model versions share. `alerts` is updated as each rule is evaluated."""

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
        return hour_after(self.now)

    @cached_property
    def timeline(self) -> Timeline:
        return self.history.timeline(self.end - LOOKBACK_HOURS, self.end)

    @cached_property
    def arrivals(self) -> Arrivals:
        return self.history.arrivals(self.end - LOOKBACK_HOURS, self.end)


@dataclass(frozen=True)
class Context:
    """Its windows hold only the traffic of the calibrator now serving, which is compared with its own reference."""

    snapshot: Snapshot
    name: str
    _cubes: dict[object, Cube] = field(default_factory=dict)

    @cached_property
    def model(self) -> ModelVersion | None:
        return self.snapshot.catalog.versions.get(self.name)

    def alert(self, rule: str, segment: dict[str, str] | None = None) -> Alert | None:
        return self.snapshot.alerts.get(alert_key(rule, self.name, segment or {}))

    def firing(self, rule: str, segment: dict[str, str] | None = None) -> Alert | None:
        alert = self.alert(rule, segment)
        return alert if alert and alert.state == "firing" else None

    def traffic(self, served: CalibratorFilter = ALL_TRAFFIC) -> tuple[Array, Array]:
        """Requests and labels in each hour of the lookback."""
        timeline = self.snapshot.timeline
        mine = np.array([model == self.name and served.includes(logged) for model, logged in timeline.names], float)
        return mine @ timeline.requests, mine @ timeline.labels

    @cached_property
    def serving(self) -> str | None:
        """The active calibrator once routers have taken it up; until then, the one that they use most."""
        if not self.model:
            return None
        return serving_calibrator(self.model, self.snapshot.timeline, self.model.active.calibrator_version)

    @cached_property
    def served(self) -> CalibratorFilter:
        return self.model.served_by(self.serving) if self.model and self.serving else ALL_TRAFFIC

    @cached_property
    def reference(self) -> Reference | None:
        return self.model.references[self.serving] if self.model and self.serving else None

    @cached_property
    def start(self) -> int:
        """A calibrator that is back in service is not judged on its earlier turn."""
        steps = [step for step in self.model.state.activations if step.version == self.serving] if self.model else []
        return hour_of(steps[-1].time) if len(steps) > 1 else 0

    def labelled_until(self, served: CalibratorFilter = ALL_TRAFFIC) -> int:
        """Where label-based windows end: before the trailing hours whose labels have mostly not come yet.

        They never move back into a backlog of labels that is still arriving, where a past incident would look current.
        """
        requests, labels = self.traffic(served)
        arrived = np.flatnonzero((labels > 0) & (labels >= ratio(labels.sum(), requests.sum(), 0) * requests / 4))
        if not len(arrived) or not requests[-12:].any():
            return self.snapshot.end
        late = LOOKBACK_HOURS - 1 - int(arrived[-1])
        if (
            late > _LATE_HOURS
            and self.snapshot.arrivals.labels[-2:].sum() > 6 * self.snapshot.timeline.labels.sum(0).max()
        ):
            return self.snapshot.end
        return self.snapshot.end - min(late, LABEL_PATIENCE_HOURS)

    def labels_before(self, end: int, served: CalibratorFilter = ALL_TRAFFIC) -> Array:
        """The labels in each hour of the lookback, up to the hour `end`."""
        return self.traffic(served)[1][: LOOKBACK_HOURS - self.snapshot.end + end]

    @cached_property
    def labelled_end(self) -> int:
        return self.labelled_until(self.served)

    @cached_property
    def hours_served(self) -> float:
        hours = np.flatnonzero(self.traffic(self.served)[0])
        first = self.snapshot.end - LOOKBACK_HOURS + int(hours[0]) if len(hours) else self.snapshot.end
        return self.snapshot.now / HOUR - max(first, self.start)

    def seen(self, hours: int) -> int:
        """How much of a window the serving calibrator has filled."""
        return max(min(hours, math.ceil(self.hours_served)), 1)

    def periods(
        self, ages: Sequence[int], fields: Sequence[str] = (), labelled: bool = True, flat: bool = False
    ) -> Cube:
        """Back-to-back periods, oldest first, that start these many hours before the end. `ages` descend."""
        key = (tuple(ages), tuple(fields), labelled, flat)
        if key not in self._cubes:
            end = self.labelled_end if labelled else self.snapshot.end
            edges = [max(end - age, min(self.start, end)) for age in (*ages, 0)]
            self._cubes[key] = self.snapshot.history.cube(self.name, fields, edges, self.served, flat)
        return self._cubes[key]

    def trailing(
        self, spans: Sequence[int], fields: Sequence[str] = (), labelled: bool = True, flat: bool = False
    ) -> Cube:
        """The last `span` hours for each of the ascending `spans`."""
        cube = self.periods(spans[::-1], fields, labelled, flat)
        return Cube(cube.slices, cube.cells.combined(np.tri(len(spans))[:, ::-1]))

    def worst_segments(self, hours: int) -> list[dict[str, object]]:
        """The segment values that add most miscalibration to the whole."""
        cube = self.trailing([hours], self.snapshot.config.slicings)
        estimate = Estimate(cube.cells[0])
        harm = np.where(estimate.known, estimate.gaps.at_least(2) * np.sqrt(estimate.requests), 0)
        ranked = [i for i in np.argsort(-harm).tolist() if i and harm[i] > 0 and cube.slices[i][1] != NO_VALUE]
        return [
            {"segment": dict([cube.slices[i]]), "ece": float(estimate.ece[i]), "labels": int(estimate.labels[i])}
            for i in ranked[:3]
        ]
