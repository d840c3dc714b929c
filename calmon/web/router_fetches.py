"""Noticing that a router has fetched a new calibrator, which is a sign that it is served."""

import logging
from collections.abc import Callable

from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from calmon.app.service import Service
from calmon.client.following import ROUTER_HEADER
from calmon.data.catalog import Activation
from calmon.data.serving import awaits_sign
from calmon.errors import CalmonError
from calmon.schemas.artifact import dump_artifact

log = logging.getLogger(__name__)


def is_router(request: Request, has_current: bool) -> bool:
    """Tell a router from a person. It says so, or it polls with the current ETag, as the `Router` of 0.1.0 does.

    A browser that reloads the page sends the ETag too, so browsers are left out.
    """
    is_browser = request.headers.get("user-agent", "").startswith("Mozilla/")
    return ROUTER_HEADER in request.headers or (has_current and not is_browser)


class RouterFetches:
    """Stores the first fetch of each swap. Only the server's event loop may use it."""

    def __init__(self, service: Service, clock: Callable[[], float]) -> None:
        self._service = service
        self._clock = clock
        self._storing: set[str] = set()
        """Model versions whose sign is being written, so that a busy database does not gather waiting threads."""

    def task_for(self, name: str, content: bytes) -> BackgroundTask | None:
        """What to do once a router has been given `content`. It runs after the answer, so no router waits for it."""
        model = self._service.catalog.versions.get(name)
        if model is None or not awaits_sign(model) or content != dump_artifact(model.active):
            return None
        return BackgroundTask(self._store, name, model.state.activations[-1], self._clock())

    async def _store(self, name: str, swap: Activation, now: float) -> None:
        if name in self._storing:
            return
        self._storing.add(name)
        try:
            await run_in_threadpool(self._service.adoption_signs.confirm, name, swap, now)
        except CalmonError as error:
            log.warning("a router's fetch of %s was not stored, and its next will be: %s", swap.version, error)
        finally:
            self._storing.discard(name)
