"""Connecting to DuckDB, and quoting for the few places where it takes no parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

# calmon downloads nothing. Stored times are integers, so the host's time zone plays no part.
SETTINGS: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Session:
    """One cursor, for one thread. Keyword arguments are Arrow tables that the statement may name."""

    def __init__(self, cursor: duckdb.DuckDBPyConnection) -> None:
        self.cursor = cursor

    def table(self, query: str, *parameters: Any, **tables: pa.Table) -> pa.Table:
        with self._naming(tables):
            return self.cursor.sql(query, params=parameters or None).to_arrow_table()

    def run(self, statement: str, *parameters: Any, **tables: pa.Table) -> None:
        with self._naming(tables):
            self.cursor.execute(statement, parameters)

    def rows(self, statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self.cursor.execute(statement, parameters).fetchall()

    def append(self, name: str, table: pa.Table) -> None:
        if len(table):
            self.run(f"INSERT INTO {name} BY NAME FROM added", added=table)

    @contextmanager
    def _naming(self, tables: dict[str, pa.Table]) -> Iterator[None]:
        for name, table in tables.items():
            self.cursor.register(name, table)
        yield
        for name in tables:
            self.cursor.unregister(name)


def scratch_session(time_zone: str = "UTC") -> Session:
    """For expressions over Arrow tables. It stores nothing and runs on the caller's thread."""
    cursor = duckdb.connect(config=SETTINGS | {"threads": 1, "temp_directory": ""})
    cursor.execute(f"SET enable_progress_bar = false; SET TimeZone = {literal(time_zone)}")
    return Session(cursor)
