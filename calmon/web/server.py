"""Running the daemon as a process: the socket, the signals and the clean stop."""

import gc
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from msgspec.structs import replace

from calmon.app.service import Service
from calmon.daemon.daemon import Daemon
from calmon.errors import CalmonError
from calmon.storage.folder import Owner
from calmon.web.access import Guard, is_loopback
from calmon.web.api import Api

log = logging.getLogger(__name__)


def serve(service: Service) -> None:
    """Until SIGTERM or SIGINT. SIGHUP reloads the config."""
    settings, folder = service.config.server, service.folder
    listener = _listen(settings.listen)
    host, port = listener.getsockname()[:2]
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"[{reachable}]:{port}" if ":" in reachable else f"{reachable}:{port}"
    service.evaluator.configure(replace(service.config, server=replace(settings, listen=address)))
    exposed = not is_loopback(host) or bool(
        settings.public_url and not is_loopback(urlsplit(settings.public_url).hostname)
    )
    guard = Guard(
        folder.token("CALMON_READ_TOKEN", "read-token"),
        folder.token("CALMON_TOKEN", "token"),
        secrets.token_urlsafe(32),
        exposed,
    )
    if guard.read_token == guard.write_token:
        raise CalmonError("the read token must differ from the write token")
    daemon = Daemon(service)
    options: dict[str, Any] = {
        "log_config": None,
        "log_level": "warning",
        "access_log": False,
        "proxy_headers": False,
        "server_header": False,
    }
    server = uvicorn.Server(
        uvicorn.Config(
            Api(daemon, guard).application(), lifespan="off", ws="none", timeout_graceful_shutdown=10, **options
        )
    )

    def reload() -> None:
        with suppress(CalmonError):  # it is logged, and shown on the dashboard
            daemon.reload()

    # uvicorn raises the signal again once it has stopped, which by default would end the process before the rest.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=reload, daemon=True).start())
    # Kafka's client is pure Python. At the default 5 ms it would stall each short call of the other threads.
    sys.setswitchinterval(0.0001)
    # It also makes a tuple for each record, and each 700 of those would start the cycle collector.
    gc.freeze()
    gc.set_threshold(200_000)
    daemon.start()
    folder.announce(Owner(f"http://{address}", guard.local_token, os.getpid()))
    log.info("serving the dashboard and the API at http://%s, with state in %s", address, folder.path)
    try:
        server.run([listener])
    finally:
        daemon.stop()
    log.info("stopped")


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise CalmonError(f"cannot listen on {address!r}; write it as HOST:PORT")
    host = host.strip("[]") or "127.0.0.1"
    try:
        listener = socket.create_server(
            (host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except OSError as error:
        raise CalmonError(f"cannot listen on {address}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
