"""Time is UTC throughout: `now` is epoch seconds, a stored time is epoch milliseconds, an hour is a count of hours."""

import re
from datetime import UTC, datetime

from calmon.errors import CalmonError

HOUR = 3600
DAY = 24 * HOUR
HOUR_MS = 1000 * HOUR


def hour_of(time: float) -> int:
    return int(time // HOUR)


def hour_after(time: float) -> int:
    """The first hour that starts at or after `time`: the excluded end of a window that reaches it."""
    return int(-(-time // HOUR))


def iso(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_time(text: str) -> float:
    """Read an ISO 8601 date or time; one without a zone is UTC."""
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise CalmonError(f"{text!r} is not a time; write it like 2026-04-21 or 2026-04-21T15:00:00Z") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def parse_duration(text: str) -> float:
    """Read `90m`, `12h` or `7d` as seconds."""
    match = re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?([smhd])", text.strip().lower())
    if not match or not float(match[1]):
        raise CalmonError(f"{text!r} is not a duration; write it like 90m, 12h or 7d")
    return float(match[1]) * {"s": 1, "m": 60, "h": HOUR, "d": DAY}[match[2]]
