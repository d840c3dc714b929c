"""Reading log files for a command, and saying what became of their records."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from calmon.cli.output import progress, say
from calmon.cli.state_client import Setup
from calmon.data.parsed import Parsed
from calmon.errors import CalmonError
from calmon.monitor.batching import batched
from calmon.monitor.reading.chunks import Chunk
from calmon.monitor.reading.files import STDIN, expand, file_chunks, parse_ahead
from calmon.monitor.reading.inspector import LogInspector
from calmon.schemas.records import Counts

_REASONS_SHOWN = 10


class Reading:
    """A file that cannot be read is reported at the end, and does not stop the others."""

    def __init__(self, inference: Sequence[str], feedback: Sequence[str], inspector: bool = False) -> None:
        if not inference and not feedback:
            raise click.UsageError("give --inference, --feedback or both")
        if [*inference, *feedback].count(STDIN) > 1:
            raise click.UsageError("standard input can be read only once")
        self.paths = {
            stream: expand(patterns)
            for stream, patterns in (("inference", inference), ("feedback", feedback))
            if patterns
        }
        self.counts = {stream: Counts() for stream in self.paths}
        self.reasons: Counter[str] = Counter()
        self.examples: dict[str, dict[str, Any]] = {}
        self.failures: list[str] = []
        self.inspector, self._remarks = LogInspector() if inspector else None, list[str]()

    def run(self, setup: Setup, take: Callable[[list[Parsed]], dict[str, Counts]]) -> None:
        everything = [path for paths in self.paths.values() for path in paths]
        total = sum(map(os.path.getsize, everything)) if all(map(os.path.isfile, everything)) else None

        def store(stream: str, batch: list[Parsed]) -> None:
            self.counts[stream] += take(batch).get(stream, Counts())
            for each in batch:
                self._note_rejects(each)
                if self.inspector:
                    self.inspector.add(each)

        # One batch is stored while the next is read and parsed.
        with progress(total, "reading", "B") as bar, ThreadPoolExecutor(1) as pool:
            storing = pool.submit(lambda: None)
            for stream, paths in self.paths.items():
                chunks = self._chunks(stream, paths, setup, bar.update)
                for batch in batched(
                    parse_ahead(chunks, stream, setup.config, setup.catalog, time.time()), setup.stored
                ):
                    storing.result()
                    storing = pool.submit(store, stream, batch)
            storing.result()
        self._remarks = list(self.inspector.remarks(setup.catalog, setup.config)) if self.inspector else []

    def rejects(self) -> list[dict[str, Any]]:
        return [self.examples[reason] | {"count": count} for reason, count in self.reasons.most_common()]

    def explain(self) -> None:
        for remark in self._remarks:
            say(remark, to_stderr=True)
        for reject in self.rejects()[:_REASONS_SHOWN]:
            say(f"{reject['count']:,} rejected: {reject['reason']}", to_stderr=True)
            say(f"  first at {reject['source']}, line {reject['position']}: {reject['record'][:160]}", to_stderr=True)

    def finish(self) -> None:
        """Fail if a file was unreadable, or if a stream had nothing usable."""
        usable = {stream: count.stored + count.repeated for stream, count in self.counts.items()}
        problems = self.failures or [
            f"no {stream} record was usable"
            + (": all came too late for hours already purged" if count.too_late else "")
            for stream, count in self.counts.items()
            if not usable[stream] and (count.rejected or count.too_late or not any(usable.values()))
        ]
        if problems:
            raise CalmonError("\n".join(problems))

    def _chunks(self, stream: str, paths: list[str], setup: Setup, advance: Callable[[int], object]) -> Iterator[Chunk]:
        for path in paths:
            try:
                yield from file_chunks(path, stream, setup.config, advance)
            except CalmonError as error:
                self.failures.append(str(error))

    def _note_rejects(self, parsed: Parsed) -> None:
        reasons = parsed.rejects["reason"].to_pylist()
        self.reasons.update(reasons)
        for reason in set(reasons) - self.examples.keys():
            (first,) = parsed.rejects.slice(reasons.index(reason), 1).drop_columns("envelope").to_pylist()
            self.examples[reason] = first | {
                "stream": parsed.kind,
                "record": first["record"][:1000].decode(errors="replace"),
            }
