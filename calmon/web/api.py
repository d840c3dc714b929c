"""The HTTP routes."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import duckdb
import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from calmon.app.operations import OPERATIONS, Operation
from calmon.app.operations.operation import Access
from calmon.client.following import etag_of
from calmon.daemon.daemon import Daemon
from calmon.daemon.posts import TooLargeError, body_chunk
from calmon.errors import CalmonError, NotFoundError, UnavailableError
from calmon.schemas import limits
from calmon.schemas.responses import Liveness, Readiness
from calmon.web.access import Guard
from calmon.web.exporter import registry_for
from calmon.web.openapi import description
from calmon.web.pages import dashboard_routes

Handler = Callable[[Request], Awaitable[Response]]

_LOCAL_BODY_BYTES = 512 << 20
_BYTES_IN_FLIGHT = 4 * limits.BODY_BYTES
_STATUS: dict[type[Exception], int] = {TooLargeError: 413, NotFoundError: 404, UnavailableError: 503}


def json_response(content: object, status: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


class Api:
    def __init__(self, daemon: Daemon, guard: Guard) -> None:
        self._daemon, self._service, self._guard = daemon, daemon.service, guard
        self._metrics, self._in_flight = registry_for(daemon), 0

    def application(self) -> Starlette:
        routes: list[tuple[str, str, Access | None, Handler]] = [
            ("POST", "/v1/inferences", "write", partial(self._ingest, "inference")),
            ("POST", "/v1/feedback", "write", partial(self._ingest, "feedback")),
            ("GET", "/v1/calibrators/{model_version:path}/active", "read", self._active),
            ("GET", "/healthz", None, self._healthz),
            ("GET", "/readyz", None, self._readyz),
            ("GET", "/metrics", "read", self._scrape),
            ("GET", "/openapi.json", "read", self._openapi),
            *((op.method, op.path, op.access, partial(self._operate, op)) for op in OPERATIONS.values()),
            *(("GET", path, "read", handler) for path, handler in dashboard_routes(self._service, self._daemon.clock)),
        ]
        return Starlette(
            routes=[
                Route(path, partial(self._guarded, access, handler), methods=[method], name=path)
                for method, path, access, handler in routes
            ],
            exception_handlers=dict.fromkeys((CalmonError, HTTPException, duckdb.Error, ClientDisconnect), _failure),
        )

    async def _guarded(self, access: Access | None, handler: Handler, request: Request) -> Response:
        if access:
            self._guard.check(request, access)
        return await handler(request)

    async def _ingest(self, stream: str, request: Request) -> Response:
        declared = request.headers.get("content-length", "")
        encoding = request.headers.get("content-encoding", "").lower()
        size = (
            min(int(declared), limits.BODY_BYTES) if declared.isdecimal() and not encoding else limits.BODY_BYTES // 8
        )
        if self._in_flight + size > _BYTES_IN_FLIGHT:
            raise UnavailableError("too many large bodies are being read; try again")
        self._in_flight += size
        try:
            body = await _body(request, limits.BODY_BYTES)
            small = len(body) < limits.RECORD_BYTES and not encoding
            chunk = body_chunk(body, encoding) if small else await run_in_threadpool(body_chunk, body, encoding)
            result = await asyncio.wrap_future(self._daemon.posts.submit(stream, chunk))
        finally:
            self._in_flight -= size
        return json_response(result, 422 if result["rejected"] and not result["accepted"] else 200)

    async def _active(self, request: Request) -> Response:
        """From memory, so that routers are served whatever the database is doing."""
        name = request.path_params["model_version"]
        if (content := self._service.registry.published.get(name)) is None:
            raise NotFoundError(f"model version {name!r} has no baseline; record one with `calmon baseline`")
        headers = {"ETag": etag_of(content), "Cache-Control": "no-cache"}
        if headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(content, 200, headers, "application/json")

    async def _healthz(self, request: Request) -> Response:
        return json_response(Liveness(alive=True))

    async def _readyz(self, request: Request) -> Response:
        """Anyone may ask, so the causes are given only to those who may read."""
        problems = {name: problem for name, problem in self._daemon.problems().items() if problem}
        try:
            self._guard.check(request, "read")
        except HTTPException:
            problems = dict.fromkeys(problems, "failing")
        return json_response(Readiness(not problems, problems), 503 if problems else 200)

    async def _scrape(self, request: Request) -> Response:
        return Response(await run_in_threadpool(generate_latest, self._metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _openapi(self, request: Request) -> Response:
        return json_response(description())

    async def _operate(self, operation: Operation, request: Request) -> Response:
        local = operation.access == "local"
        body = await _body(request, _LOCAL_BODY_BYTES if local else limits.RECORD_BYTES)
        try:
            given = (msgspec.msgpack if local else msgspec.json).decode(body, type=dict[str, Any]) if body else {}
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise CalmonError(f"the body is not a JSON object: {error}") from None
        result = await run_in_threadpool(
            operation, self._service, self._daemon.clock(), {**request.query_params, **given, **request.path_params}
        )
        return (
            Response(result, media_type="application/octet-stream")
            if isinstance(result, bytes)
            else json_response(result)
        )


async def _body(request: Request, most: int) -> bytes:
    declared, parts, size = request.headers.get("content-length", ""), [], 0
    if not declared.isdecimal() or int(declared) <= most:
        async for part in request.stream():
            parts.append(part)
            if (size := size + len(part)) > most:
                break
        else:
            return b"".join(parts)
    raise TooLargeError(f"a body is limited to {most:,} bytes; send smaller batches")


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response({"error": error.detail}, error.status_code, error.headers)
    status = 503 if isinstance(error, duckdb.Error) else _STATUS.get(type(error), 400)
    return json_response({"error": str(error)}, status, {"Retry-After": "5"} if status == 503 else None)
