"""CSV as spreadsheets and people save it."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import IO

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.errors import CalmonError
from calmon.monitor.reading.chunks import CHUNK_BYTES, CHUNK_RECORDS, Chunk
from calmon.monitor.reading.mapping import NUMBERS, SCORE_LISTS, FieldMap
from calmon.monitor.reading.tables import Layout
from calmon.schemas import limits

HEADER_WITHIN = 50
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp932"]

csv.field_size_limit(limits.RECORD_BYTES)


def csv_chunks(stream: IO[bytes], head: bytes, source: str, fields: FieldMap) -> Iterator[Chunk]:
    """`head` is the start of `stream`, not yet consumed."""
    # Other encodings are all but never valid UTF-8, so that wins however odd the text looks.
    possible = charset_normalizer.from_bytes(head, threshold=100, cp_isolation=_ENCODINGS)
    guess = min(possible, key=lambda match: match.encoding != "utf_8", default=None)
    text = io.TextIOWrapper(stream, guess.encoding if guess else "utf-8", "replace", newline="")
    lines = (line.removeprefix("\ufeff") for line in iter(lambda: text.readline(limits.RECORD_BYTES + 3), ""))
    top = list(islice(lines, HEADER_WITHIN))
    skipped, delimiter, header = _find_header(top, fields)
    layout, reader = (
        Layout(header, fields),
        csv.reader(chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=True),
    )
    rows: list[list[str]] = []
    positions: list[int] = []
    refused: dict[int, str] = {}
    line, size, failure = skipped, 0, None
    try:
        for row in reader:
            if (joined := "".join(row)).strip() and row != header and not row[0].startswith("# "):
                if any(cell.strip() for cell in row[len(header) :]):
                    refused[len(rows)] = "the row has more cells than the header; quote cells that hold the separator"
                elif "\ufffd" in joined and any("\ufffd" in row[i] for i in layout.columns.values() if i < len(row)):
                    refused[len(rows)] = "the row is not in the file's text encoding; save the file as UTF-8"
                rows.append(row)
                positions.append(line + 1)
                size += len(joined) + len(row)
            line = skipped + reader.line_num
            if len(rows) >= CHUNK_RECORDS or size >= CHUNK_BYTES // 4:
                yield Chunk(_records(rows, header, layout), source, np.array(positions), refused=refused)
                rows, positions, refused, size = [], [], {}, 0
    except csv.Error as error:
        failure = CalmonError(f"line {line + 1}: {error}; is a quote left open? Rows before it were read")
    if rows:
        yield Chunk(_records(rows, header, layout), source, np.array(positions), refused=refused)
    if failure:
        raise failure


def _find_header(lines: list[str], fields: FieldMap) -> tuple[int, str, list[str]]:
    """The first line that names the required columns under some separator, and how many lines that takes."""
    closest: tuple[int, int, list[str], list[str]] | None = None
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            header = next(
                csv.reader([line[: limits.RECORD_BYTES].rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), []
            )
            missing = Layout(header, fields).missing
            if not missing and sum(map(bool, header)) > 1:
                return number, delimiter, header
            if not closest or (len(missing), -len(header)) < closest[:2]:
                closest = (len(missing), -len(header), missing, header)
    assert closest
    seen = ", ".join(name.strip()[:30] for name in closest[3][:12])
    raise CalmonError(
        f"it is not JSON Lines, and as CSV it has no header with {' and '.join(closest[2]) or 'two columns'} "
        f"(the nearest has: {seen}). Rename the column, or map it in [input.{fields.kind}]"
    )


def _records(rows: list[list[str]], header: list[str], layout: Layout) -> pa.Array:
    cells = islice(zip_longest(header, *rows, fillvalue=""), len(header))
    columns = [pc.utf8_trim_whitespace(pa.array(column[1:], pa.string())) for column in cells]
    wide = [index for members in layout.wide.values() for index in members.values()]
    for index in {*wide, *(index for field, index in layout.columns.items() if field in NUMBERS)}:
        columns[index] = _numbers(columns[index])
    for index in {index for field, index in layout.columns.items() if field in SCORE_LISTS}:
        columns[index] = pa.array([_score_list(cell) for cell in columns[index].to_pylist()], pa.string())
    return layout.records(columns)


def _numbers(cells: pa.Array) -> pa.Array:
    """Scores are small, so a comma in one is a decimal comma."""
    for pattern, replacement in (
        ("^(?i:n/?a|#n/a|null|none|nan|-)$", ""),
        ("\u2212", "-"),
        (r"^\+", ""),
        (r"^(-?\d*),(\d+)", r"\1.\2"),
        (r"^(-?)\.", r"\10."),
        (r"[\s\x{a0}\x{202f}]*%$", "e-2"),
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _score_list(cell: str) -> str:
    """A list or a map as JSON, Python or numpy prints it."""
    if "{" in cell:
        return cell if '"' in cell else cell.replace("'", '"')
    values = re.split(r"\s*[;|]\s*" if re.search("[;|]", cell) else r"[\s,]+", cell.strip("[]() \n"))
    return json.dumps([value.replace(",", ".") for value in values]) if cell else ""
