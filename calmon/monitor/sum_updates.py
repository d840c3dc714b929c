"""Keeping the hourly sums equal to those of the stored rows, within the transaction that changes the rows."""

import pyarrow as pa

from calmon.data.columns import flags, numbers, replaced, rows_of_keys
from calmon.monitor.aggregate import Aggregator
from calmon.monitor.batching import hour_ranges
from calmon.storage import matches, published, requests, sums
from calmon.storage.session import Session

# As doubles, 32 MB. The sums take several copies of each piece.
_VALUES_AT_ONCE = 4_000_000


class SumUpdates:
    """Gathers one transaction's changes to the sums, until `store`."""

    def __init__(self, session: Session, aggregator: Aggregator, widest: int) -> None:
        """`widest` is the most logits that a stored request has."""
        self._session = session
        self._aggregator = aggregator
        self._rows_at_once = _VALUES_AT_ONCE // (requests.VALUES_BESIDES_LOGITS + widest)
        self._changes: list[pa.Table] = []

    def add_requests(self, rows: pa.Table, sign: int = 1) -> None:
        """Add requests, or with a `sign` of -1 take them out."""
        self._changes.append(self._aggregator.requests(rows, sign))

    def change_labels(self, changed: pa.Table, sign: int) -> None:
        """Add the labels of these matches, or take them out. Their requests must be stored."""
        changed = changed.filter(flags(changed["latest"]))
        if not len(changed):
            return
        # A label is small, but its request holds a logit for each class, so the requests come in pieces.
        for piece in requests.with_serials(self._session, numbers(changed["serial"]), self._rows_at_once):
            own = changed.take(rows_of_keys(piece["serial"], changed["serial"]))
            rows = replaced(piece, **{name: own[name] for name in ("label", "source", "label_time", "dated")})
            self._changes.append(self._aggregator.labels(rows, sign))

    def store(self) -> None:
        """Write what was gathered."""
        if self._changes:
            sums.add(self._session, pa.concat_tables(self._changes))
        self._changes = []

    def restate(self, model_version: str | None, start: int = 0) -> None:
        """Work out the sums of the stored requests again from the hour `start`, for one model version or all."""
        self.store()
        published.forget(self._session, model_version, start)
        sums.clear(self._session, model_version, start)
        for first, end in hour_ranges(requests.hour_sizes(self._session, model_version, start), _VALUES_AT_ONCE):
            self.add_requests(requests.in_hours(self._session, model_version, first, end))
            self._changes.append(self._aggregator.labels(matches.labelled(self._session, model_version, first, end)))
            self.store()


class NoSumUpdates(SumUpdates):
    """For a database that holds rows and matches alone."""

    def add_requests(self, rows: pa.Table, sign: int = 1) -> None:
        """Do nothing."""

    def change_labels(self, changed: pa.Table, sign: int) -> None:
        """Do nothing."""

    def restate(self, model_version: str | None, start: int = 0) -> None:
        """Do nothing."""
