"""Reading timestamps: the usual forms in SQL, and the rest one distinct value at a time."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from dateutil import parser

from calmon.calibration.scores import Array
from calmon.data.columns import numbers, present
from calmon.monitor.reading.verdicts import Verdicts
from calmon.schemas import limits
from calmon.schemas.config import Input
from calmon.schemas.times import HOUR
from calmon.storage.session import literal

_EARLIEST = datetime(limits.EARLIEST_YEAR, 1, 1, tzinfo=UTC).timestamp()
_SET_FORMAT = "set input.time_format, such as '%d/%m/%Y %H:%M'"


def microseconds_sql(text: str, settings: Input) -> str:
    """Null for what `resolve` must look at. A zone's abbreviation is one such case, since `BST` names two."""
    n = f"try_cast({text} AS DOUBLE)"
    unit = f"CASE WHEN {n} < 1e11 THEN 1e6 WHEN {n} < 1e14 THEN 1e3 WHEN {n} < 1e17 THEN 1 ELSE 1e-3 END"
    epoch = f"try_cast(floor({n} * {unit}) AS BIGINT)"
    usual = f"""CASE
        WHEN {text} NOT LIKE '____-%' THEN {epoch}
        WHEN {text}[-2] <= ':' OR suffix({text}, ' UTC') THEN epoch_us(try_cast({text} AS TIMESTAMPTZ))
    END"""
    if settings.time_format:
        return f"coalesce(epoch_us(try_strptime(trim({text}), {literal(settings.time_format)})::TIMESTAMPTZ), {usual})"
    return usual


def resolve(
    parsed: pa.Array, unparsed: pa.Array, verdicts: Verdicts, settings: Input, name: str, now: float
) -> tuple[Array, Array]:
    """Epoch microseconds, and which rows have a time at all. `unparsed` is the text where `parsed` is null."""
    times, given = numbers(parsed.fill_null(0)).copy(), present(parsed)
    for row in np.flatnonzero(present(unparsed) & verdicts.good).tolist():
        if text := unparsed[row].as_py().strip():
            result = _read(text[:100], settings.time_zone, settings.time_format)
            if isinstance(result, str):
                verdicts.reject_one(row, f"{name} {result}")
            else:
                times[row], given[row] = result, True
    verdicts.reject(
        given & (times < _EARLIEST * 1e6),
        f"{name} is before {limits.EARLIEST_YEAR}; if it is a spreadsheet's day number, format the column as a date",
    )
    late = given & (times > (now + limits.FUTURE_HOURS * HOUR) * 1e6)
    verdicts.reject(late, f"{name} is more than {limits.FUTURE_HOURS} hours in the future")
    return times, given


@lru_cache(maxsize=4096)
def _read(text: str, zone: str, time_format: str | None) -> int | str:
    """Epoch microseconds, or what is wrong."""
    if not re.search(r"(?<![\d:+])(19|20)\d\d", text) or re.match(r"\d\d?[/.-]\d\d?[/.-]\d\d(?!\d)", text):
        return f"is not a date with a four-digit year; write it as ISO 8601 or {_SET_FORMAT}"
    if time_format and re.match(r"\d\d?[/.-]\d", text):
        return f"does not match input.time_format, {time_format!r}"
    if re.match(r"\d\d?[/-]\d\d?[/-]\d{4}", text):
        # Taking only the days past the 12th would load part of such a file and make it look complete.
        return f"is ambiguous: a date like 03/04/2026 may be day-first or month-first; {_SET_FORMAT}"
    day_first = bool(re.match(r"\d\d?\.\d", text))
    try:
        # A part that the text lacks would come from the default, so two defaults show whether any is missing.
        first, second = (
            parser.parse(text.upper(), default=default, dayfirst=day_first, tzinfos=_zone_of)
            for default in (datetime(2001, 1, 1, tzinfo=ZoneInfo(zone)), datetime(2002, 3, 3, tzinfo=ZoneInfo(zone)))
        )
        if first == second:
            return round(first.replace(tzinfo=first.tzinfo or ZoneInfo(zone)).timestamp() * 1e6)
    except _AmbiguousZoneError:
        return "has a zone abbreviation, which is ambiguous; write an offset such as +09:00"
    except (ValueError, ArithmeticError):
        pass
    return f"is not a date and time; write it as ISO 8601 or {_SET_FORMAT}"


class _AmbiguousZoneError(Exception):
    pass


def _zone_of(name: str | None, offset: int | None) -> Any:
    if name and offset is None:
        raise _AmbiguousZoneError
    return offset
