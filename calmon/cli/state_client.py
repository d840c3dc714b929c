"""Reaching a state folder: directly when it is free, and through the daemon when one holds it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import msgspec

from calmon.cli.options import DEFAULT_STATE
from calmon.errors import CalmonError, UnavailableError
from calmon.schemas.config import Config, load_config
from calmon.schemas.records import Counts
from calmon.storage.folder import Owner, StateFolder

if TYPE_CHECKING:
    from calmon.app.service import Service
    from calmon.data.catalog import Catalog
    from calmon.data.parsed import Parsed
    from calmon.monitor.aggregate import AggregateSettings

_PATIENCE_SECONDS = 30


class Setup(NamedTuple):
    config: Config
    catalog: "Catalog"
    settings: "AggregateSettings"
    stored: int = 0
    """How many requests the store holds."""


class Local:
    def __init__(self, service: "Service") -> None:
        self.service = service

    def call(self, method: str, path: str, given: dict[str, Any]) -> Any:
        from calmon.app.operations import OPERATIONS

        result = OPERATIONS[method, path](self.service, time.time(), given)
        return result if isinstance(result, bytes) else msgspec.json.decode(msgspec.json.encode(result))

    def apply(self, batches: Sequence["Parsed"]) -> dict[str, Counts]:
        self.service.catch_up(time.time())
        return self.service.pipeline.apply(batches, time.time())


class Remote:
    def __init__(self, owner: Owner) -> None:
        import httpx

        # Proxy settings are for other machines, and plain HTTP has no certificate to verify.
        headers = {"Authorization": f"Bearer {owner.token}"}
        self._client = httpx.Client(
            base_url=owner.url, headers=headers, timeout=httpx.Timeout(None, connect=10), trust_env=False, verify=False
        )

    def call(self, method: str, path: str, given: dict[str, Any]) -> Any:
        import httpx

        in_path = {name: quote(given.pop(name), safe="") for name in list(given) if f"{{{name}}}" in path}
        body = (
            None if method == "GET" else (msgspec.msgpack if path.startswith("/local/") else msgspec.json).encode(given)
        )
        try:
            response = self._client.request(
                method, path.format(**in_path), params=None if body else given, content=body
            )
        except httpx.HTTPError as error:
            raise UnavailableError(f"the daemon at {self._client.base_url} did not answer: {error}") from None
        is_json = response.headers.get("content-type") == "application/json"
        if response.is_error:
            raise CalmonError(
                response.json()["error"] if is_json else f"the daemon answered {response.status_code}; see its log"
            )
        return msgspec.json.decode(response.content) if is_json else response.content

    def apply(self, batches: Sequence["Parsed"]) -> dict[str, Counts]:
        return msgspec.convert(
            self.call("POST", "/local/ingest", {"batches": [batch.pack() for batch in batches]}), dict[str, Counts]
        )


class StateClient:
    def __init__(self, state: Path | None, config: Path | None) -> None:
        self.named = state is not None
        self.folder = StateFolder(state or DEFAULT_STATE)
        self.config_path = config or (self.folder.config if self.folder.config.exists() else None)
        self._open: Local | Remote | None = None

    @cached_property
    def config(self) -> Config:
        return load_config(self.config_path)

    @contextmanager
    def opened(self, create: bool = False, read_only: bool = False) -> Iterator[Local | Remote]:
        if self._open:
            yield self._open
            return
        if create:
            self.folder.create()
        owner = self._lock_or_find_owner()
        try:
            if owner:
                self._open = Remote(owner)
            else:
                from calmon.app.service import Service

                self._open = Local(Service(self.folder, self.config, self.config_path, read_only))
            yield self._open
        finally:
            if isinstance(self._open, Local):
                self._open.service.close()
            if not owner:
                self.folder.unlock()
            self._open = None

    @contextmanager
    def owned(self) -> Iterator["Service"]:
        """For what cannot share the folder with a daemon."""
        with self.opened(create=True) as monitor:
            if isinstance(monitor, Remote):
                owner = self.folder.owner()
                where = f" (process {owner.pid}, {owner.url})" if owner else ""
                raise CalmonError(f"a daemon is already running on {self.folder.path}{where}")
            yield monitor.service

    def call(self, method: str, path: str, /, **parameters: Any) -> Any:
        """Run an operation. Parameters that are None are left out."""
        given = {
            {"start": "from", "end": "to"}.get(name, name): value
            for name, value in parameters.items()
            if value is not None
        }
        with self.opened() as monitor:
            return monitor.call(method, path, msgspec.to_builtins(given))

    def setup(self) -> Setup:
        """The daemon's config stands in when this command has none. Nothing is written."""
        from calmon.data.catalog import Catalog, ModelVersion
        from calmon.monitor.aggregate import AggregateSettings

        if not self._open and not self.folder.database.exists():
            return Setup(self.config, Catalog(), AggregateSettings.of(self.config))
        with self.opened(read_only=True) as monitor:
            found = monitor.call("GET", "/local/setup", {})
        catalog = Catalog(msgspec.convert(found["models"], dict[str, ModelVersion]))
        own = Setup(self.config, catalog, AggregateSettings.of(self.config), found["stored"])
        if self.config_path:
            return own
        config, settings = msgspec.convert((found["config"], found["settings"]), tuple[Config, AggregateSettings])
        return own._replace(config=config, settings=settings)

    def _lock_or_find_owner(self) -> Owner | None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self.folder.try_lock():
            if owner := self.folder.owner():
                return owner
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"another calmon command is using {self.folder.path}; try again when it has finished"
                )
            time.sleep(0.05)
        return None
