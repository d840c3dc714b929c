"""Who may read and who may write."""

import base64
import binascii
import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from calmon.app.operations.operation import Access


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Guard:
    read_token: str
    write_token: str
    local_token: str
    exposed: bool
    """Whether the daemon can be reached from other machines."""

    def check(self, request: Request, access: Access) -> None:
        if access == "read" and not self.exposed and _is_direct(request):
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # A browser sends a Basic password by itself, to other sites' forms too, so it is good for reading only.
        token = given.strip().encode() if scheme.lower() == "bearer" else _password(given) if access == "read" else b""
        allowed = {"read": 0, "write": 1, "local": 2}[access]
        matches = [
            hmac.compare_digest(token, known.encode())
            for known in (self.read_token, self.write_token, self.local_token)
        ]
        if any(matches[allowed:]):
            return
        if any(matches):
            raise HTTPException(403, "this token may not do that")
        challenge = 'Basic realm="calmon: any user name, and a token as the password"' if access == "read" else "Bearer"
        raise HTTPException(401, "send a valid token as `Authorization: Bearer TOKEN`", {"WWW-Authenticate": challenge})


def _is_direct(request: Request) -> bool:
    """False behind a proxy, and for a web page that has pointed its own host name at 127.0.0.1."""
    try:
        host = urlsplit("//" + request.headers.get("host", "")).hostname
    except ValueError:
        return False
    return is_loopback(host) and not any(name in request.headers for name in ("forwarded", "x-forwarded-for"))


def _password(credentials: str) -> bytes:
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except (binascii.Error, ValueError):
        return b""
