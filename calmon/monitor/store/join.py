"""The join: new requests and labels against the stored ones, and the change that they make to the sums.

Which of two versions of a record is kept depends on their content alone, never on which came first.
"""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.calibration.scores import Array
from calmon.monitor.columns import LABELS, NAME, REQUESTS, SEGMENT, flags, numbers, replaced, stacked
from calmon.monitor.sql import Session, identifier
from calmon.monitor.tally import SUMS, Tallier
from calmon.schemas.records import Counts

JOINED = "SELECT r.*, l.label_time, l.request_id, l.label, l.source"


def as_requests(table: pa.Table) -> pa.Table:
    """Rows from DuckDB, in the parser's types."""
    kinds = {name: REQUESTS.field(name).type for name in REQUESTS.names} | {"label": NAME, "source": NAME}
    columns = {
        name: NAME if name.startswith(SEGMENT) else kinds.get(name, table[name].type) for name in table.column_names
    }
    return table.combine_chunks().cast(pa.schema(columns))


def _keys(keys: Array) -> pa.Table:
    return pa.table({"key": keys})


@dataclass
class Join:
    """One transaction's work."""

    session: Session
    now: float
    matched: int = 0
    delay_seconds: float = 0.0
    _requests: list[tuple[pa.Table, float]] = field(default_factory=list)
    _labels: list[tuple[pa.Table, float]] = field(default_factory=list)

    def sums(self, tallier: Tallier) -> pa.Table:
        """What all that was added and displaced does to the sums."""
        requests = [tallier.requests(rows, sign) for rows, sign in self._requests]
        return pa.concat_tables(
            [SUMS.empty_table(), *requests, *(tallier.labels(rows, sign) for rows, sign in self._labels)]
        )

    def add_requests(self, rows: pa.Table) -> Counts:
        """Of requests with one id and model version, the earliest is kept."""
        sent = len(rows)
        keys = np.sort(numbers(rows["key"]))
        stored = self.session.table("SELECT key FROM requests SEMI JOIN batch USING (key)", batch=_keys(keys))
        contested = np.union1d(keys[1:][keys[1:] == keys[:-1]], numbers(stored["key"]))
        displaced = rows.slice(0, 0)
        if len(contested):
            rows, displaced = self._contest(rows, contested, any_stored=len(stored) > 0)
        if len(displaced):
            statement = "DELETE FROM requests USING gone WHERE requests.key = gone.key AND requests.model = gone.model"
            self.session.run(statement, gone=displaced.select(["key", "model"]))
        self.session.append("requests", rows)
        self._requests += [(rows, 1), (displaced, -1)]
        labels = self._stored_labels(numbers(rows["key"]))
        if len(labels):
            joined = _attach(rows, labels)
            self._labels += [(joined, 1), (_attach(displaced, labels), -1)]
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
        requests = self._stored_requests(numbers(rows["key"]))
        joined = _attach(requests, rows)
        if len(replaces):
            self.session.run("DELETE FROM labels USING gone WHERE labels.key = gone.key", gone=replaces.select(["key"]))
            self._labels.append((_attach(requests, replaces), -1))
        self._labels.append((joined, 1))
        matched = np.isin(numbers(rows["key"]), numbers(requests["key"]))
        self.session.append(
            "labels", replaced(rows, matched=pa.array(matched), received=pa.repeat(int(self.now), len(rows)))
        )
        self._count_matches(joined, np.setdiff1d(numbers(rows["key"])[matched], numbers(replaces["key"])))
        return Counts(stored=len(rows) - unchanged, repeated=sent - len(rows) + unchanged)

    def labelled(self, requests: pa.Table) -> pa.Table:
        """Those of `requests` that have a stored label, with it."""
        return _attach(requests, self._stored_labels(numbers(requests["key"])))

    def _contest(self, rows: pa.Table, contested: Array, any_stored: bool) -> tuple[pa.Table, pa.Table]:
        """The new rows to store, and the stored rows that they displace."""
        involved = np.isin(numbers(rows["key"]), contested)
        old = self._stored_requests(contested) if any_stored else rows.slice(0, 0)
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

    def _stored_requests(self, keys: Array) -> pa.Table:
        return as_requests(self.session.table("SELECT * FROM requests SEMI JOIN batch USING (key)", batch=_keys(keys)))

    def _stored_labels(self, keys: Array) -> pa.Table:
        return as_requests(self.session.table("SELECT * FROM labels SEMI JOIN batch USING (key)", batch=_keys(keys)))

    def _count_matches(self, joined: pa.Table, keys: Array) -> None:
        first = np.unique(numbers(joined["key"]), return_index=True)[1]
        first = first[np.isin(numbers(joined["key"])[first], keys)]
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
    if len(np.unique(keys)) == len(keys):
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
