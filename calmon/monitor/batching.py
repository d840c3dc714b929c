"""Cutting work into pieces that fit in memory."""

from collections.abc import Iterable, Iterator, Sequence

from calmon.data.parsed import Parsed

BATCH_BYTES = 48 << 20
"""Parsed rows in one transaction. Storing them takes several copies, while as many again are being parsed."""
# Matching labels scans the keys of all stored requests, so a transaction grows by this much for each, up to a limit.
_BYTES_PER_STORED_REQUEST = 2
_LARGEST_BATCH_BYTES = 120 << 20


def hour_ranges(sizes: Sequence[tuple[int, int]], most: int, contiguous: bool = False) -> Iterator[tuple[int, int]]:
    """Group ascending (hour, size) pairs into ranges of about `most` in size. A `contiguous` one skips no hour."""
    start = end = total = 0
    for hour, size in sizes:
        if total and (total + size > most or (contiguous and hour != end)):
            yield start, end
            total = 0
        if not total:
            start = hour
        end = hour + 1
        total += size
    if total:
        yield start, end


def batched(parsed: Iterable[Parsed], stored: int = 0) -> Iterator[list[Parsed]]:
    """Group chunks into transactions, for a database that holds `stored` requests."""
    batch: list[Parsed] = []
    size = 0
    for item in parsed:
        batch.append(item)
        size += item.size
        if size >= min(max(BATCH_BYTES, _BYTES_PER_STORED_REQUEST * stored), _LARGEST_BATCH_BYTES):
            stored += sum(len(each.rows) for each in batch if each.kind == "inference")
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
