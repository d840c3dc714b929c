"""The routes that take inference and feedback records."""

import asyncio

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from calmon.daemon.posts import PostQueue, body_chunk
from calmon.errors import UnavailableError
from calmon.schemas import limits
from calmon.web.bodies import declared_size, json_response, read_body

# Bodies wait in memory until they are stored, so this bounds what many senders at once can take up.
_MOST_BYTES_IN_FLIGHT = 4 * limits.BODY_BYTES
# What a compressed or chunked body is taken to need. At the full limit, only four could be read at once.
_ASSUMED_BODY_BYTES = limits.BODY_BYTES // 8


class IngestEndpoint:
    """Hands posted bodies to the queue that stores them, and answers once they are durable."""

    def __init__(self, posts: PostQueue) -> None:
        self._posts = posts
        self._bytes_in_flight = 0

    async def post(self, stream: str, request: Request) -> Response:
        """Store one body. The status is 422 if it had records and every one was rejected."""
        encoding = request.headers.get("content-encoding", "").lower()
        declared = declared_size(request)
        size = _ASSUMED_BODY_BYTES if declared is None or encoding else min(declared, limits.BODY_BYTES)
        if self._bytes_in_flight + size > _MOST_BYTES_IN_FLIGHT:
            raise UnavailableError("too many large bodies are being read; try again")
        self._bytes_in_flight += size
        try:
            body = await read_body(request, limits.BODY_BYTES)
            if encoding or len(body) >= limits.RECORD_BYTES:  # slow enough to hold up the other requests
                chunk = await run_in_threadpool(body_chunk, body, encoding)
            else:
                chunk = body_chunk(body, encoding)
            receipt = await asyncio.wrap_future(self._posts.submit(stream, chunk))
        finally:
            self._bytes_in_flight -= size
        all_rejected = receipt.rejected and not (receipt.accepted or receipt.too_late)
        return json_response(receipt, 422 if all_rejected else 200)
