"""The state folder: where things are in it, who owns it, and its tokens."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from calmon.disk import write_atomically
from calmon.errors import CalmonError


class Owner(Struct):
    """How commands on this machine reach the daemon that holds the folder."""

    url: str
    token: str
    pid: int


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database, self.config = path / "calmon.duckdb", path / "calmon.toml"
        self._owner = path / "daemon.json"
        self._lock = FileLock(path / "lock", thread_local=False)

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def try_lock(self) -> bool:
        """The system releases the lock when its process dies, so it is never stale."""
        if not self.path.is_dir():
            raise CalmonError(
                f"there is no state folder at {self.path}; check --state, or start with `calmon baseline`"
            )
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        self._owner.unlink(missing_ok=True)
        return True

    def unlock(self) -> None:
        self._owner.unlink(missing_ok=True)
        self._lock.release()

    def announce(self, owner: Owner) -> None:
        write_atomically(self._owner, msgspec.json.encode(owner), 0o600)

    def owner(self) -> Owner | None:
        with suppress(FileNotFoundError):
            return msgspec.json.decode(self._owner.read_bytes(), type=Owner)
        return None

    def token(self, variable: str, name: str) -> str:
        """From the environment, or else generated once into the folder."""
        if token := os.environ.get(variable, "").strip():
            return token
        path = self.path / name
        if not path.exists() or not path.read_text().strip():
            write_atomically(path, secrets.token_urlsafe(32).encode() + b"\n", 0o600)
        return path.read_text().strip()
