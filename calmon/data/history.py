"""What rules and jobs may ask about the past. The store answers for the daemon, and a replay for a backtest."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa

from calmon.calibration.scores import Array
from calmon.data.catalog import CalibratorFilter
from calmon.data.cube import Cube

ALL_TRAFFIC = CalibratorFilter()


class Timeline(NamedTuple):
    """Requests and labels by the request's hour: one row for each (model version, logged calibrator) in `names`."""

    names: list[tuple[str, str]]
    requests: Array
    labels: Array


class Arrivals(NamedTuple):
    """Records by the hour in which calmon received them."""

    requests: Array
    labels: Array
    rejected: Array


class Unmatched(NamedTuple):
    labels: int
    unmatched: int
    label_ids: list[str]
    request_ids: list[str]


class Gap(NamedTuple):
    """Kafka records that were gone before they could be read."""

    time: float
    description: str
    size: int | None


class History(Protocol):
    """Times are hours, and a range excludes its end."""

    def cube(
        self,
        model: str,
        fields: Sequence[str],
        edges: Sequence[int],
        served: CalibratorFilter = ALL_TRAFFIC,
        flat: bool = False,
    ) -> Cube:
        """Sums for `fields` between each pair of ascending `edges`. `flat` adds all the cells into one."""

    def timeline(self, start: int, end: int) -> Timeline: ...

    def span(self, model: str | None = None) -> tuple[int, int] | None:
        """The hours from the first request to the newest, not counting a few strays far outside the rest."""

    def arrivals(self, start: int, end: int) -> Arrivals: ...

    def gaps(self) -> list[Gap]: ...

    def unmatched(self, since: float, before: float) -> Unmatched:
        """Of the labels received after `since` and dated before `before`, in seconds."""

    def labelled(self, model: str, start: int, end: int, one_in: int = 1) -> pa.Table:
        """Requests joined to their labels, thinned by request to about one in `one_in`."""
