"""How a `Router` gets its calibrator: from a monitor or a file, through a cache on disk."""

import hashlib
import logging
import os
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from calmon.disk import write_atomically
from calmon.errors import CalmonError, UnavailableError
from calmon.schemas.artifact import Artifact, active_path, load_artifact

if TYPE_CHECKING:
    import httpx

log = logging.getLogger("calmon.router")
TIMEOUT_SECONDS = 2.0
"""Short, since a service that is starting waits this long for a silent monitor before it takes the cache."""
ROUTER_HEADER = "Calmon-Router"
"""Tells the monitor that whoever fetches a calibrator is going to serve it."""
_DIGEST_CHARACTERS = 32  # 128 bits of a SHA-256: too many to collide by chance
_QUOTED_CHARACTERS = 200  # of an error's body, which may be a proxy's whole page


class Follower:
    """Fetches one model version's active calibrator, and caches each on disk. Only one thread may use it."""

    def __init__(self, source: str | Path, model_version: str, token: str | None, cache_dir: str | Path | None) -> None:
        self._model_version = model_version
        self._content = b""
        self._etag = ""
        self._client = None
        if str(source).startswith(("http://", "https://")):
            import httpx  # slow to import, and a router that follows a file has no use for it

            token = token or os.environ.get("CALMON_READ_TOKEN") or os.environ.get("CALMON_TOKEN")
            headers = {ROUTER_HEADER: "1"}
            if token:
                headers["Authorization"] = f"Bearer {token.strip()}"
            self._client = httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS)
            self._source = f"{str(source).rstrip('/')}/v1/calibrators/{quote(model_version, safe='')}/active"
        else:
            self._source = os.path.abspath(source)
        cache_name = _digest(f"{self._source} {model_version}".encode())
        self._cache = Path(cache_dir or _default_cache_dir()) / f"{cache_name}.json"

    def first(self) -> Artifact:
        """The source's calibrator, or else the cached one."""
        try:
            return self._accept(self._fetch())
        except CalmonError as error:
            try:
                artifact = self._accept(self._cache.read_bytes())
            except (OSError, CalmonError):
                raise type(error)(f"no calibrator for {self._model_version}, and none cached: {error}") from None
            log.warning("starting from the cached calibrator %s: %s", artifact.calibrator_version, error)
            return artifact

    def changed(self) -> Artifact | None:
        """The source's calibrator if it is not the one last returned. Raises `CalmonError` if it is unusable."""
        content = self._fetch()
        return None if content == self._content else self._accept(content)

    def close(self) -> None:
        """Close the connection to the monitor, if the source is one."""
        if self._client:
            self._client.close()

    def _fetch(self) -> bytes:
        if self._client is None:
            return self._read_file()
        return self._download(self._client)

    def _read_file(self) -> bytes:
        source = Path(self._source)
        try:
            path = active_path(source, self._model_version) if source.is_dir() else source
            return path.read_bytes()
        except OSError as error:
            hint = "; a URL starts with http://" if ":" in source.name else ""
            raise UnavailableError(f"cannot read {error.filename}: {error.strerror}{hint}") from None

    def _download(self, client: "httpx.Client") -> bytes:
        import httpx

        headers = {"If-None-Match": self._etag} if self._etag else {}
        try:
            response = client.get(self._source, headers=headers)
        except httpx.HTTPError as error:
            raise UnavailableError(f"the monitor is unreachable ({type(error).__name__})") from None
        if response.status_code == HTTPStatus.NOT_MODIFIED:
            return self._content
        if response.status_code != HTTPStatus.OK:
            raise UnavailableError(f"the monitor answered {response.status_code}: {response.text[:_QUOTED_CHARACTERS]}")
        return response.content

    def _accept(self, content: bytes) -> Artifact:
        """Check an artifact, then remember and cache it. A cache that cannot be written is only a warning."""
        artifact = load_artifact(content)
        if artifact.model_version != self._model_version:
            raise CalmonError(f"the calibrator is for {artifact.model_version}, not {self._model_version}")
        self._content = content
        self._etag = etag_of(content)
        try:
            write_atomically(self._cache, content)
        except OSError as error:
            log.warning("cannot cache the calibrator in %s: %s", self._cache.parent, error.strerror)
        return artifact


def etag_of(content: bytes) -> str:
    """An artifact's HTTP entity tag. It depends on the bytes alone, so the monitor and a router each work it out."""
    return f'"{_digest(content)}"'


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_CHARACTERS]


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "calmon"
