"""JSON that is not one record a line: an array, or records that each span several lines."""

import json
import re
from typing import Literal

from calmon.errors import CalmonError
from calmon.monitor.reading.chunks import Chunk
from calmon.schemas import limits

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_LOOK_BYTES = 1 << 17


def json_shape(head: bytes) -> Literal["lines", "document"] | None:
    """From the start of a file. None if it is not JSON at all."""
    if head.startswith(b'{"') and head.startswith(b"}\n{", head.find(b"\n") - 1):
        return "lines"
    text = head[:_LOOK_BYTES].decode(json.detect_encoding(head), "replace").lstrip()
    if re.match(r"\[\s*[{\]]", text) and not re.match(r"\[.*\]\s*\n\{", text):
        return "document"
    try:
        end = _DECODER.raw_decode(text)[1] if text.startswith("{") else 0
    except (ValueError, RecursionError):
        end = 0
    if end and ("\n" in text[:end] or re.match(r"[ \r,]*\{", text[end:])):
        return "document"
    return "lines" if not text or text.startswith("{") or re.search(r'^\s*\{\s*"', text, re.MULTILINE) else None


def document_chunk(document: bytes, source: str) -> Chunk:
    """Records are numbered from 1. One that is malformed ends the reading, since the next cannot be found."""
    try:
        text = document.decode("utf-8-sig").strip()
        if text.startswith("["):
            if not text.endswith("]"):
                raise CalmonError("the JSON array is not closed; the file may be cut short")
            text = " " + text[1:-1]
        records, start = [], _skip(text, 0)
        while start < len(text):
            end = _DECODER.raw_decode(text, start)[1]
            records.append(text[start:end].encode())
            start = _skip(text, end)
    except ValueError as error:
        raise CalmonError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise CalmonError(f"it is nested deeper than the limit of {limits.NESTING:,}") from None
    return Chunk.of(records, source)


def _skip(text: str, start: int) -> int:
    match = _BETWEEN.match(text, start)
    assert match
    return match.end()
