"""Bounding the number of slices: past a limit, a field's further values are pooled as one."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from calmon.calibration.sample import NO_VALUE
from calmon.data.columns import ABSENT, categories, names_column, replaced
from calmon.monitor.aggregate import POOLED
from calmon.schemas import limits
from calmon.storage.database import Database, Transaction


class Vocabulary:
    """Used under the database's write lock."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: dict[str, set[str]] = {}

    def reload(self) -> None:
        rows = self._database.rows("SELECT field, list(value) FROM vocabulary GROUP BY field")
        self._known = {field: set(values) for field, values in rows}

    def pooled(self, transaction: Transaction, rows: pa.Table, name: str, exempt: Collection[str] = ()) -> pa.Table:
        """`rows` with the overflow of the column `name` pooled. Call it once per column and transaction."""
        column, known = categories(rows[name]), self._known.get(name, set())
        new = [
            code
            for code, value in enumerate(column.names)
            if not (value in known or value in exempt or value in (ABSENT, NO_VALUE))
        ]
        if not new:
            return rows
        sizes, room = np.bincount(column.codes), max(limits.SEGMENT_VALUES - len(known), 0)
        ranked = [column.names[code] for code in sorted(new, key=lambda code: -sizes[code])]
        admitted, overflow = ranked[:room], set(ranked[room:])
        transaction.append("vocabulary", pa.table({"field": [name] * len(admitted), "value": admitted}))
        transaction.after_commit(lambda: self._known.setdefault(name, set()).update(admitted))
        if not overflow:
            return rows
        pooled = column.renamed(POOLED if value in overflow else value for value in column.names)
        return replaced(rows, **{name: names_column(pooled)})
