"""Cutting work into pieces that fit in memory."""

from collections.abc import Iterable, Iterator, Sequence

from calmon.data.parsed import Parsed
from calmon.schemas.times import HOUR_MS

BATCH_BYTES = 48 << 20
HOUR_SIZES = f"time // {HOUR_MS}, sum(30 + coalesce(len(logits), 0))::BIGINT"
"""Each hour, and about how many numbers its requests take in memory."""


def hour_ranges(sizes: Sequence[tuple[int, int]], most: int, contiguous: bool = False) -> Iterator[tuple[int, int]]:
    """Group ascending (hour, size) pairs into ranges of about `most` in size."""
    start, end, total = 0, 0, 0
    for hour, size in sizes:
        if total and (total + size > most or (contiguous and hour != end)):
            yield start, end
            total = 0
        start, end, total = start if total else hour, hour + 1, total + size
    if total:
        yield start, end


def batched(parsed: Iterable[Parsed], stored: int = 0) -> Iterator[list[Parsed]]:
    """Group chunks into transactions. Each scans the `stored` requests' keys once, so they grow with the store."""
    batch: list[Parsed] = []
    size = 0
    for item in parsed:
        batch.append(item)
        if (size := size + item.size) >= min(max(BATCH_BYTES, 2 * stored), 2.5 * BATCH_BYTES):
            stored += sum(len(each.rows) for each in batch if each.kind == "inference")
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
