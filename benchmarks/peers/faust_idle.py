"""A Faust agent that only counts raw values."""

import os
import sys
import tempfile
import time
import uuid

import faust

broker, count, topics = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
settings = {
    "value_serializer": "raw",
    "web_enabled": False,
    "topic_disable_leader": True,
    "worker_redirect_stdouts": False,
}
app = faust.App(uuid.uuid4().hex, broker=f"kafka://{broker}", datadir=tempfile.gettempdir(), **settings)


@app.agent(app.topic(*topics))
async def idle(stream):
    seen = 0
    async for _ in stream:
        if not seen:
            start = time.perf_counter()
        if (seen := seen + 1) == count:
            print("", time.perf_counter() - start, flush=True)
            os._exit(0)


faust.Worker(app, loglevel="error", quiet=True, redirect_stdouts=False).execute_from_commandline()
