"""Printing: tables for people, JSON Lines for programs, and progress on the terminal only."""

import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click


def printable(text: str) -> str:
    """Logged text must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e]", lambda match: repr(match[0])[1:-1], text)


def cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.3f}"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, Mapping):
        return ", ".join(f"{name}={cell(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ("-" if len(value) == 2 and isinstance(value[0], float) else ", ").join(map(cell, value))
    return printable(str(value)).replace("\n", "\\n")


def print_json(rows: Iterable[Any]) -> None:
    import msgspec

    sys.stdout.flush()
    sys.stdout.buffer.writelines(msgspec.json.encode(row) + b"\n" for row in rows)
    sys.stdout.buffer.flush()


def show(
    rows: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool = False, empty: str = "Nothing to show."
) -> None:
    """A column is a field's name, or `heading=field`."""
    if as_json:
        print_json(rows)
    elif not rows:
        click.echo(empty)
    else:
        from tabulate import tabulate

        headings, fields = (
            [column.partition("=")[0] for column in columns],
            [column.rpartition("=")[2] for column in columns],
        )
        numeric = [any(type(row.get(field)) in (int, float) for row in rows) for field in fields]
        body = [[cell(row.get(field)) for field in fields] for row in rows]
        widths = [70 if field in ("summary", "reason", "record") else None for field in fields]
        alignment = ["right" if is_number else "left" for is_number in numeric]
        click.echo(
            tabulate(
                body, headings, disable_numparse=True, colalign=alignment, maxcolwidths=widths if any(widths) else None
            )
        )


def say(text: str, to_stderr: bool = False) -> None:
    click.echo(printable(text), err=to_stderr)


def progress(total: int | None, description: str, unit: str) -> Any:
    from tqdm import tqdm

    return tqdm(total=total, desc=description, unit=unit, unit_scale=unit == "B", disable=None, leave=False, delay=0.3)


def is_news(event: Mapping[str, Any]) -> bool:
    """A daily refit that changes nothing is not."""
    return bool(event.get("outcome") != "kept" or event["trigger"] != "daily")


def event_line(event: Mapping[str, Any]) -> str:
    """One of the loop's events, for people."""
    match event["type"]:
        case "alert":
            what = event["severity"].upper() if event["state"] == "firing" else "resolved"
            text = " ".join(filter(None, [event["rule"], cell(event["segment"])])) + f": {event['summary']}"
        case "refit":
            what, text = "refit", f"{event['outcome']}: {event['reason']}"
        case other:
            what, text = other if other != "note" else "--", event.get("reason") or event["text"]
    return printable(f"{event['time'][:16].replace('T', ' ')}  {what:<8}  {text}")


def described(artifact: Mapping[str, Any]) -> str:
    """A calibrator, for people."""
    temperature = artifact["parameters"].get("temperature") if artifact["parameters"]["kind"] == "temperature" else None
    return f"{artifact['calibrator_version']} ({f'T = {temperature:.4f}' if temperature else artifact['method']})"
