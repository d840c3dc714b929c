"""What a view is about: a model version, a range, and perhaps a segment. All of it lives in the URL."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import urlencode

from calmon.calibration.cells import Cells
from calmon.data.catalog import CalibratorFilter, ModelVersion
from calmon.data.cube import WHOLE, Slice
from calmon.data.history import ALL_TRAFFIC
from calmon.errors import CalmonError, NotFoundError
from calmon.jobs.monitor import Monitor
from calmon.schemas.alerts import Alert
from calmon.schemas.times import HOUR, hour_after, hours_between

RANGES = {"24h": 24, "3d": 72, "7d": 168, "30d": 720, "all": 10**6}
DEFAULT_RANGE = "7d"


@dataclass(frozen=True)
class Scope:
    monitor: Monitor
    now: float
    name: str
    start: int
    end: int
    query: Mapping[str, str]
    segment: Slice = WHOLE

    @classmethod
    def of(cls, monitor: Monitor, now: float, query: Mapping[str, str], names: Sequence[str]) -> "Scope":
        """`names` are the model versions, the default one first. A range ends at the newest request."""
        name, chosen = query.get("model") or next(iter(names), ""), query.get("range", DEFAULT_RANGE)
        span = monitor.history.span(name)
        if name and not span and name not in names:
            raise NotFoundError(f"there is no model version {name!r}")
        if chosen not in RANGES:
            raise CalmonError(f"the range must be one of {', '.join(RANGES)}")
        first, last = span or (hour_after(now), hour_after(now))
        start, end = hours_between(query.get("from"), query.get("to"))
        end = max(min(last if end is None else end, last), first)
        start = min(max(end - RANGES[chosen] if start is None else start, first), end)
        kept = {key: query[key] for key in ("range", "from", "to", "field", "value") if query.get(key)}
        segment = (query["field"], query["value"]) if query.get("field") and query.get("value") else WHOLE
        return cls(monitor, now, name, start, end, {"model": name} | kept, segment)

    def within(self, segment: Slice) -> "Scope":
        return replace(self, segment=segment)

    def link(self, path: str, **changes: str | None) -> str:
        return f"{path}?{urlencode({key: value for key, value in {**self.query, **changes}.items() if value})}"

    @property
    def model(self) -> ModelVersion | None:
        return self.monitor.catalog.versions.get(self.name)

    @property
    def binary(self) -> bool:
        return bool(self.model and self.model.binary)

    @cached_property
    def ece_limit(self) -> float:
        return next((rule.limit for rule in self.monitor.evaluator.rules if rule.name == "ece_high"), 0.05)

    def cells(self, edges: Sequence[int], served: CalibratorFilter = ALL_TRAFFIC) -> Cells:
        """The segment's cells for each period."""
        field, value = self.segment
        return self.monitor.history.cube(self.name, [field], edges, served, only=value).pick([self.segment])[:, 0]

    @cached_property
    def alerts(self) -> list[Alert]:
        """The current ones of this model version and of the monitor itself, pages first."""
        mine = [alert for alert in self.monitor.alert_store.alerts.values() if alert.model_version in (self.name, "")]
        return sorted(mine, key=lambda alert: (alert.state != "firing", alert.severity, alert.since))

    @cached_property
    def latest(self) -> bool:
        """Whether the range reaches the newest request."""
        return self.end >= (self.monitor.history.span(self.name) or (0, 0))[1]

    @cached_property
    def events(self) -> list[Alert]:
        return self.monitor.alert_store.events(
            300, self.name, self.start * HOUR, float("inf") if self.latest else self.end * HOUR
        )

    @cached_property
    def swap(self) -> tuple[str, str, float] | None:
        """The last swap that the range has traffic after: the old version, the new one, and its time."""
        steps = self.model.state.activations if self.model else ()
        turns = [i for i, step in enumerate(steps) if i and step.time < self.end * HOUR]
        return (steps[turns[-1] - 1].version, steps[turns[-1]].version, steps[turns[-1]].time) if turns else None
