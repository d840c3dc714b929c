"""The join: new requests and labels against the stored ones, and the change that they make to the sums.

Which of two versions of a record is kept depends on their content alone, never on which came first.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.calibration.scores import Array
from calmon.data.columns import LABELS, NAME, REQUESTS, SEGMENT, factorize, flags, numbers, replaced, stacked
from calmon.monitor.aggregate import Aggregator
from calmon.schemas.records import Counts
from calmon.storage.session import Session, identifier

JOINED = "SELECT r.*, l.label_time, l.request_id, l.label, l.source"
_REQUESTS = "SELECT * FROM requests SEMI JOIN batch USING (key)"
_VALUES_AT_ONCE = 4_000_000


def as_requests(table: pa.Table) -> pa.Table:
    """Rows from DuckDB, in the parser's types."""
    kinds = {name: REQUESTS.field(name).type for name in REQUESTS.names} | {"label": NAME, "source": NAME}
    columns = {
        name: NAME if name.startswith(SEGMENT) else kinds.get(name, table[name].type) for name in table.column_names
    }
    return table.combine_chunks().cast(pa.schema(columns))


def _keys(keys: Array) -> pa.Table:
    return pa.table({"key": keys})


def _among(keys: pa.ChunkedArray, others: Array) -> Array:
    return numbers(pc.is_in(keys, pa.array(others)))


@dataclass
class Join:
    """One transaction's work. `sums` gathers the changes, for the caller to store."""

    session: Session
    aggregator: Aggregator
    now: float
    keeps_sums: bool = True
    width: int = 0
    """The most logits that a stored request has, if that is many."""
    sums: list[pa.Table] = field(default_factory=list)
    matched: int = 0
    delay_seconds: float = 0.0

    def add_requests(self, rows: pa.Table) -> Counts:
        """Of requests with one id and model version, the earliest is kept."""
        sent = len(rows)
        keys = np.sort(numbers(rows["key"]))
        stored = self.session.table("SELECT key FROM requests SEMI JOIN batch USING (key)", batch=_keys(keys))
        contested = factorize(np.r_[keys[1:][keys[1:] == keys[:-1]], numbers(stored["key"])])[0]
        displaced = rows.slice(0, 0)
        if len(contested):
            rows, displaced = self._contest(rows, contested, any_stored=len(stored) > 0)
        if len(displaced):
            statement = "DELETE FROM requests USING gone WHERE requests.key = gone.key AND requests.model = gone.model"
            self.session.run(statement, gone=displaced.select(["key", "model"]))
        self.session.append("requests", rows)
        self._tally(self.aggregator.requests, rows, displaced)
        labels = self._stored_labels(numbers(rows["key"]))
        if len(labels):
            joined = _attach(rows, labels)
            self._tally(self.aggregator.labels, joined, _attach(displaced, labels))
            waiting = numbers(labels["key"])[~flags(labels["matched"])]
            if len(waiting):
                self.session.run(
                    "UPDATE labels SET matched = true FROM found WHERE labels.key = found.key", found=_keys(waiting)
                )
                self._count_matches(joined, waiting)
        return Counts(stored=len(rows) - len(displaced), repeated=sent - len(rows) + len(displaced))

    def add_labels(self, rows: pa.Table) -> Counts:
        """Of labels for one request id, the latest is kept."""
        sent, old = len(rows), self._stored_labels(numbers(rows["key"])).select(LABELS.names)
        rows, replaces, unchanged = _latest(rows, old)
        if not len(rows):
            return Counts(repeated=sent)
        matched = np.zeros(len(rows), bool)
        new = ~_among(rows["key"], numbers(replaces["key"]))
        # A label is small, but its request holds a logit for each class, so the requests come in pieces.
        for piece in self.session.pieces(_REQUESTS, _VALUES_AT_ONCE // (30 + self.width), batch=rows.select(["key"])):
            requests = as_requests(piece)
            joined, found = _attach(requests, rows), _among(rows["key"], numbers(requests["key"]))
            self._tally(self.aggregator.labels, joined, _attach(requests, replaces))
            self._count_matches(joined, numbers(rows["key"])[found & new & ~matched])
            matched |= found
        if len(replaces):
            self.session.run("DELETE FROM labels USING gone WHERE labels.key = gone.key", gone=replaces.select(["key"]))
        self.session.append(
            "labels", replaced(rows, matched=pa.array(matched), received=pa.repeat(int(self.now), len(rows)))
        )
        return Counts(stored=len(rows) - unchanged, repeated=sent - len(rows) + unchanged)

    def labelled(self, requests: pa.Table) -> pa.Table:
        """Those of `requests` that have a stored label, with it."""
        return _attach(requests, self._stored_labels(numbers(requests["key"])))

    def _contest(self, rows: pa.Table, contested: Array, any_stored: bool) -> tuple[pa.Table, pa.Table]:
        """The new rows to store, and the stored rows that they displace."""
        involved = _among(rows["key"], contested)
        old = as_requests(self.session.table(_REQUESTS, batch=_keys(contested))) if any_stored else rows.slice(0, 0)
        entries = stacked([old, rows.filter(involved)]).combine_chunks()
        # A tie goes to the stored row, which comes first.
        content = ["time", "confidence", "top", "calibrator", "margin", "decision", "threshold"]
        content += [name for name in entries.column_names if name.startswith(SEGMENT)]
        order = ", ".join(identifier(name) for name in [*content, "logits", "place"])
        statement = (
            f"SELECT place FROM entrants QUALIFY row_number() OVER (PARTITION BY key, model ORDER BY {order}) = 1"
        )
        entrants = entries.select(["key", "model", "logits", *content]).append_column(
            "place", pa.array(np.arange(len(entries)))
        )
        wins = np.zeros(len(entries), bool)
        wins[numbers(self.session.table(statement, entrants=entrants)["place"])] = True
        keep = ~involved
        keep[involved] = wins[len(old) :]
        return rows.filter(keep), old.filter(~wins[: len(old)])

    def _tally(self, tally: Callable[[pa.Table, float], pa.Table], added: pa.Table, removed: pa.Table) -> None:
        if self.keeps_sums:
            self.sums += [tally(rows, sign) for rows, sign in ((added, 1), (removed, -1)) if len(rows)]

    def _stored_labels(self, keys: Array) -> pa.Table:
        return as_requests(self.session.table("SELECT * FROM labels SEMI JOIN batch USING (key)", batch=_keys(keys)))

    def _count_matches(self, joined: pa.Table, keys: Array) -> None:
        first = numbers(pc.index_in(keys, joined["key"]).drop_null())
        self.matched += len(first)
        self.delay_seconds += (
            (numbers(joined["label_time"])[first] / 1e6 - numbers(joined["time"])[first] / 1e3).clip(0).sum()
        )


def _attach(requests: pa.Table, labels: pa.Table) -> pa.Table:
    """The requests that have one of `labels`, with it."""
    place = pc.index_in(requests["key"], labels["key"].combine_chunks())
    if place.null_count:
        requests, place = requests.filter(place.is_valid()), place.drop_null()
    return replaced(requests, **{name: labels[name].take(place) for name in LABELS.names[1:]})


def _latest(new: pa.Table, old: pa.Table) -> tuple[pa.Table, pa.Table, int]:
    """The new labels to store, the old ones that they replace, and how many of them only say the same again."""
    both = stacked([old.cast(new.schema), new]).combine_chunks()
    keys = numbers(both["key"])
    if len(factorize(keys)[0]) == len(keys):
        return new, old.slice(0, 0), 0
    texts = {name: both[name].cast(pa.string()).fill_null("") for name in ("label", "source")}
    ranking = pa.table({"key": keys, "time": both["label_time"], **texts})
    # The sort is stable, so a tie goes to the stored label.
    order = numbers(pc.sort_indices(ranking, [(name, "descending") for name in ranking.column_names]))
    wins = np.zeros(len(both), bool)
    wins[order[np.r_[True, keys[order][1:] != keys[order][:-1]]]] = True
    winners, losers = new.filter(wins[len(old) :]), old.filter(~wins[: len(old)])
    said = ranking.drop_columns("time")
    same = (
        said.slice(len(old))
        .filter(wins[len(old) :])
        .join(said.slice(0, len(old)), said.column_names, join_type="left semi")
    )
    return winners, losers, len(same)
