"""Reading a request's body within a limit, and writing answers and errors as JSON."""

from collections.abc import Mapping

import duckdb
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from calmon.daemon.posts import TooLargeError
from calmon.errors import CalmonError, NotFoundError, UnavailableError
from calmon.schemas.responses import Failure

EXPECTED_ERRORS = (CalmonError, HTTPException, duckdb.Error, ClientDisconnect)
"""Those that `error_response` answers. Any other is a bug, which is logged with its traceback."""
_RETRY_AFTER_SECONDS = 5


def declared_size(request: Request) -> int | None:
    """Give the request's Content-Length, if it has one."""
    declared = request.headers.get("content-length", "")
    return int(declared) if declared.isdecimal() else None


async def read_body(request: Request, most_bytes: int) -> bytes:
    """Read a body, and refuse it as soon as it is known to be too large."""
    _check_size(declared_size(request) or 0, most_bytes)
    parts = []
    size = 0
    async for part in request.stream():
        size += len(part)
        _check_size(size, most_bytes)
        parts.append(part)
    return b"".join(parts)


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise TooLargeError(f"a body is limited to {most_bytes:,} bytes; send smaller batches")


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Answer with anything that msgspec can encode."""
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def error_response(request: Request, error: Exception) -> Response:
    """Answer with an error's message and the status that fits it."""
    if isinstance(error, HTTPException):
        return json_response(Failure(error.detail), error.status_code, error.headers)
    failure = Failure(str(error))
    if isinstance(error, UnavailableError | duckdb.Error):
        return json_response(failure, 503, {"Retry-After": str(_RETRY_AFTER_SECONDS)})
    if isinstance(error, TooLargeError):
        return json_response(failure, 413)
    if isinstance(error, NotFoundError):
        return json_response(failure, 404)
    return json_response(failure, 400)
