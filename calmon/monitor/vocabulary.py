"""The names that records use, within bounds: the values of each sliced field, and each version's classes."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from calmon.calibration.sample import NO_VALUE
from calmon.data.catalog import Catalog
from calmon.data.columns import ABSENT, POOLED, categories, lengths_of, names_column, replaced, whole
from calmon.monitor.classes import REST
from calmon.schemas import limits
from calmon.storage import names as stored
from calmon.storage.database import Database, Transaction


class Vocabulary:
    """The stored names, in memory. It is used under the database's write lock."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._values: dict[str, set[str]] = {}
        self.seen_classes: dict[str, set[str]] = {}
        """The class names that each model version logged before it had a baseline."""

    def load(self) -> None:
        """Read the stored names."""
        self._values = stored.vocabulary(self._database)
        self.seen_classes = stored.seen_classes(self._database)

    def pooled(self, transaction: Transaction, rows: pa.Table, name: str, exempt: Collection[str] = ()) -> pa.Table:
        """`rows` with the values of a column pooled as one past the limit. Call it once per column and transaction."""
        column = categories(rows[name])
        known = self._values.get(name, set())
        new = [
            code
            for code, value in enumerate(column.names)
            if not (value in known or value in exempt or value in (ABSENT, NO_VALUE))
        ]
        if not new:
            return rows
        sizes = np.bincount(column.codes)
        ranked = [column.names[code] for code in sorted(new, key=lambda code: -sizes[code])]
        room = max(limits.SEGMENT_VALUES - len(known), 0)
        admitted = ranked[:room]
        overflow = set(ranked[room:])
        stored.add_to_vocabulary(transaction, name, admitted)
        transaction.after_commit(lambda: self._values.setdefault(name, set()).update(admitted))
        if not overflow:
            return rows
        pooled = column.renamed(POOLED if value in overflow else value for value in column.names)
        return replaced(rows, **{name: names_column(pooled)})

    def note_classes(self, transaction: Transaction, rows: pa.Table, catalog: Catalog) -> dict[str, set[str]]:
        """Store the class names in the requests of versions with no baseline. Returns all that were seen so far."""
        versions = categories(rows["model_version"])
        seen = dict(self.seen_classes)
        for code, version in enumerate(versions.names):
            if version in catalog.versions or (version not in seen and len(seen) >= limits.SORTED_VERSIONS):
                continue
            known = seen.get(version, set())
            logged = _class_names(rows.select(["top", "second", "names"]).filter(versions.codes == code))
            if new := sorted(logged - known)[: max(limits.CLASSES - len(known), 0)]:
                stored.add_seen_classes(transaction, version, new)
                seen[version] = known.union(new)
        transaction.after_commit(lambda: setattr(self, "seen_classes", seen))
        return seen


def _class_names(rows: pa.Table) -> set[str]:
    """The names that requests predict or score, and `ABSENT` to say that there were requests."""
    names = {ABSENT, *categories(rows["top"]).names, *categories(rows["second"]).names}
    if lengths_of(rows["names"]).any():
        names.update(categories(whole(rows["names"]).flatten()).names)
    return names - {POOLED, REST}
