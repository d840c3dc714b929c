"""The database file: its format version, its transactions and its backups."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import msgspec
import pyarrow as pa

from calmon.errors import CalmonError, UnavailableError
from calmon.storage.session import SETTINGS, Session, identifier, literal

FORMAT_VERSION = 1
T = TypeVar("T")


class Transaction(Session):
    def __init__(self, cursor: duckdb.DuckDBPyConnection) -> None:
        super().__init__(cursor)
        self.callbacks: list[Callable[[], object]] = []

    def after_commit(self, callback: Callable[[], object]) -> None:
        """What is kept in memory changes here, so that it never runs ahead of the disk."""
        self.callbacks.append(callback)

    def first_after_commit(self, callback: Callable[[], object]) -> None:
        """Like `after_commit`, but ahead of the callbacks that were given so far."""
        self.callbacks.insert(0, callback)

    def put(self, name: str, value: object) -> None:
        body = msgspec.json.encode(value).decode()
        if self.rows("UPDATE documents SET body = $2 WHERE name = $1", name, body) == [(0,)]:
            self.run("INSERT INTO documents VALUES ($1, $2)", name, body)


class Database:
    """Any thread may read or write. Writers take turns."""

    def __init__(self, path: Path, memory_mb: int, read_only: bool = False) -> None:
        self.path, self._memory_mb, self.width = path, memory_mb, 0
        self.lock = threading.RLock()
        self.failure: str | None = None
        """Why the last write failed, until one succeeds."""
        self._settings: dict[str, Any] = SETTINGS | {
            "memory_limit": f"{memory_mb}MB",
            # By default it takes every core, and each thread needs about this much.
            "threads": max(min(os.cpu_count() or 1, memory_mb // 128), 1),
            # Joins are written with the small side on the right, and the planner cannot size an Arrow table.
            "disabled_optimizers": "join_order,build_side_probe_side",
            "checkpoint_threshold": "64MB",
        }
        if path.exists():
            check_format(path)
        else:
            _create(path)
        self._connection = duckdb.connect(path, read_only, config=self._settings)

    @contextmanager
    def read(self) -> Iterator[Session]:
        with self._connection.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            yield Session(cursor)

    @contextmanager
    def write(self, exclusive: bool = True) -> Iterator[Transaction]:
        """All of the block is stored durably, or none of it. Without `exclusive`, it must touch only its own rows."""
        with self.lock if exclusive else nullcontext():
            try:
                with self.read() as session:
                    session.cursor.begin()
                    yield (transaction := Transaction(session.cursor))
                    session.cursor.commit()
            except (duckdb.OperationalError, duckdb.FatalException, duckdb.InternalException) as error:
                self.failure = str(error).splitlines()[0]
                raise UnavailableError(f"the database cannot be written: {self.failure}") from error
            self.failure = None
            for callback in transaction.callbacks:
                callback()

    def rows(self, statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
        with self.read() as session:
            return session.rows(statement, *parameters)

    def table(self, query: str, *parameters: Any, **tables: pa.Table) -> pa.Table:
        with self.read() as session:
            return session.table(query, *parameters, **tables)

    def get(self, name: str, kind: type[T], default: T) -> T:
        found = self.rows("SELECT body FROM documents WHERE name = $1", name)
        return msgspec.json.decode(found[0][0], type=kind) if found else default

    def make_room(self, width: int) -> bool:
        """DuckDB works on 2,048 rows at a time however wide, so many classes need more memory. True if it grew."""
        if grew := width > max(self.width, 20):
            self.width = width
            self.rows(f"SET GLOBAL memory_limit = '{self._memory_mb + width // 2}MB'")
        return grew

    def usable(self) -> bool:
        """False once a failed checkpoint has made DuckDB refuse all statements."""
        try:
            return bool(self.rows("SELECT count(*) FROM documents"))
        except duckdb.Error:
            return False

    def reopen(self) -> None:
        with self.lock:
            self.close()
            self.width = 0
            self._connection = duckdb.connect(self.path, config=self._settings)

    def backup(self, target: Path) -> None:
        """A compact copy of one moment, made while writing goes on."""
        if target.exists():
            raise CalmonError(f"{target} already exists")
        partial = target.with_name(f".{target.name}.partial")
        try:
            partial.unlink(missing_ok=True)
            with self.read() as session:
                (name,) = session.rows("SELECT current_database()")[0]
                session.run(f"ATTACH {literal(str(partial))} AS backup (TYPE duckdb)")
                try:
                    os.chmod(partial, 0o600)
                    session.run(f"COPY FROM DATABASE {identifier(name)} TO backup")
                finally:
                    session.run("DETACH backup")
            partial.rename(target)
        except (duckdb.Error, OSError) as error:
            with suppress(OSError):
                partial.unlink()
            raise CalmonError(f"cannot write the backup {target}: {error}") from None

    def close(self) -> None:
        self._connection.close()


def check_format(path: Path) -> None:
    """Refuse, without writing to it, a file that this release cannot read."""
    with path.open("rb") as file:  # given a CSV or Parquet file, DuckDB would make a database of it
        if file.read(12)[8:] != b"DUCK":
            raise CalmonError(f"{path} is not a calmon database")
    try:
        with duckdb.connect(path, read_only=True, config=SETTINGS) as connection:
            (version,) = connection.execute("SELECT body::INT FROM documents WHERE name = 'format'").fetchall()[0]
    except (duckdb.Error, IndexError) as error:
        raise CalmonError(f"cannot open {path} as a calmon database: {str(error).splitlines()[0]}") from None
    if version > FORMAT_VERSION:
        raise CalmonError(f"{path} has format {version}; this calmon reads up to {FORMAT_VERSION}. Upgrade calmon")


def _create(path: Path) -> None:
    """Under another name first, so that a crash leaves no half-made database."""
    partial = path.with_suffix(".new")
    for leftover in (partial, path.with_suffix(".new.wal")):
        leftover.unlink(missing_ok=True)
    with duckdb.connect(partial, config=SETTINGS) as connection:
        schema = files(__package__).joinpath("schema.sql").read_text()
        connection.execute(f"BEGIN; {schema} INSERT INTO documents VALUES ('format', '{FORMAT_VERSION}'); COMMIT")
    os.chmod(partial, 0o600)
    partial.rename(path)
