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
    """Tell whether a host name or address stands for this machine alone."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Guard:
    """Checks a request's token. The write token also reads, and the local one does everything."""

    read_token: str
    write_token: str
    local_token: str
    exposed: bool
    """Whether the daemon can be reached from other machines."""

    def check(self, request: Request, access: Access) -> None:
        """Raise 401 for a missing or unknown token, and 403 for one that does not reach as far as `access`."""
        if access == "read" and not self.exposed and _is_direct(request):
            return
        token = _given_token(request, access)
        is_local = hmac.compare_digest(token, self.local_token.encode())
        may_write = hmac.compare_digest(token, self.write_token.encode()) or is_local
        may_read = hmac.compare_digest(token, self.read_token.encode()) or may_write
        if {"read": may_read, "write": may_write, "local": is_local}[access]:
            return
        if may_read:
            raise HTTPException(403, "this token may not do that")
        challenge = 'Basic realm="calmon: any user name, and a token as the password"' if access == "read" else "Bearer"
        raise HTTPException(401, "send a valid token as `Authorization: Bearer TOKEN`", {"WWW-Authenticate": challenge})


def _given_token(request: Request, access: Access) -> bytes:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode()
    # A browser sends a Basic password by itself, to other sites' forms too, so it is good for reading only.
    return _password(credentials) if access == "read" else b""


def _is_direct(request: Request) -> bool:
    """Tell a local client from a proxy, and from a web page that has pointed its own host name at 127.0.0.1."""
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
