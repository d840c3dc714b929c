"""How a `Router` gets its calibrator: from a monitor or a file, through a cache on disk."""

import hashlib
import logging
import os
from pathlib import Path
from urllib.parse import quote

from calmon.disk import write_atomically
from calmon.errors import CalmonError, UnavailableError
from calmon.schemas.artifact import Artifact, active_path, load_artifact

log = logging.getLogger("calmon.router")
TIMEOUT_SECONDS = 2.0


class Follower:
    """Not thread-safe: one thread follows."""

    def __init__(self, source: str | Path, model_version: str, token: str | None, cache_dir: str | Path | None) -> None:
        self._model_version = model_version
        self._content, self._etag = b"", ""
        self._client = None
        if str(source).startswith(("http://", "https://")):
            import httpx  # slow to import, and a router that follows a file has no use for it

            token = token or os.environ.get("CALMON_READ_TOKEN") or os.environ.get("CALMON_TOKEN")
            headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
            self._client = httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS)
            self._source = f"{str(source).rstrip('/')}/v1/calibrators/{quote(model_version, safe='')}/active"
        else:
            self._source = os.path.abspath(source)
        folder = cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "calmon"
        self._cache = (
            Path(folder) / f"{hashlib.sha256(f'{self._source} {model_version}'.encode()).hexdigest()[:32]}.json"
        )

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
        if self._client:
            self._client.close()

    def _fetch(self) -> bytes:
        if self._client is None:
            path = Path(self._source)
            try:
                return (active_path(path, self._model_version) if path.is_dir() else path).read_bytes()
            except OSError as error:
                hint = "; a URL starts with http://" if ":" in path.name else ""
                raise UnavailableError(f"cannot read {error.filename}: {error.strerror}{hint}") from None
        import httpx

        try:
            response = self._client.get(self._source, headers={"If-None-Match": self._etag} if self._etag else {})
        except httpx.HTTPError as error:
            raise UnavailableError(f"the monitor is unreachable ({type(error).__name__})") from None
        if response.status_code not in (200, 304):
            raise UnavailableError(f"the monitor answered {response.status_code}: {response.text[:200]}")
        return self._content if response.status_code == 304 else response.content

    def _accept(self, content: bytes) -> Artifact:
        artifact = load_artifact(content)
        if artifact.model_version != self._model_version:
            raise CalmonError(f"the calibrator is for {artifact.model_version}, not {self._model_version}")
        self._content, self._etag = content, etag_of(content)
        try:
            write_atomically(self._cache, content)
        except OSError as error:
            log.warning("cannot cache the calibrator in %s: %s", self._cache.parent, error.strerror)
        return artifact


def etag_of(content: bytes) -> str:
    return f'"{hashlib.sha256(content).hexdigest()[:32]}"'
