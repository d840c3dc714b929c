"""Commands that read log files."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from calmon.cli import options
from calmon.cli.output import event_line, is_news, print_json, progress, say, show
from calmon.errors import CalmonError

if TYPE_CHECKING:
    from calmon.cli.state_client import StateClient
    from calmon.data.parsed import Parsed
    from calmon.schemas.records import Counts

COUNTS = ("stored", "repeated", "rejected", "too_late", "empty")


@click.command()
@options.logs
@options.as_json
@options.with_state
def ingest(client: "StateClient", inference: Sequence[str], feedback: Sequence[str], as_json: bool) -> None:
    """Load logs and labels from JSON Lines, CSV or Parquet files, compressed or not.

    Example: calmon ingest --inference 'logs/*.jsonl.gz' --feedback labels.csv
    """
    from calmon.cli.reading import Reading

    reading = Reading(inference, feedback)
    with client.opened(create=True) as monitor:
        reading.run(client.setup(), monitor.apply)
        labels = client.call("GET", "/local/unmatched")
    rows: list[dict[str, Any]] = [
        {
            "stream": stream,
            **{name: getattr(count, name) for name in COUNTS},
            "unmatched": labels["unmatched"] if stream == "feedback" else None,
        }
        for stream, count in reading.counts.items()
    ]
    show(rows, ["stream", *COUNTS, "unmatched"], as_json)
    reading.explain()
    if labels["request_ids"] and labels["unmatched"] > 0.8 * labels["labels"]:
        say(
            f"Most labels match no request. Label ids look like {labels['label_ids']}, "
            f"and request ids like {labels['request_ids']}.",
            to_stderr=True,
        )
    reading.finish()


@click.command()
@options.logs
@options.as_json
@options.with_state
def check(client: "StateClient", inference: Sequence[str], feedback: Sequence[str], as_json: bool) -> None:
    """Try a sample against the config and explain what would be rejected. Nothing is stored.

    It fails if any record would be rejected.
    """
    from calmon.cli.reading import Reading
    from calmon.schemas.records import Counts

    reading, setup = Reading(inference, feedback, inspector=True), client.setup()

    def count(batches: list["Parsed"]) -> dict[str, "Counts"]:
        return {
            batches[0].kind: sum(
                (Counts(len(b.rows), rejected=len(b.rejects), empty=b.empty) for b in batches), Counts()
            )
        }

    reading.run(setup, count)
    rows = [
        {"stream": stream, "usable": c.stored, "rejected": c.rejected, "empty": c.empty}
        for stream, c in reading.counts.items()
    ]
    show([*rows, *(reading.rejects() if as_json else ())], ["stream", "usable", "rejected", "empty"], as_json)
    reading.explain()
    reading.finish()
    if reading.reasons:
        raise CalmonError(f"{reading.reasons.total():,} records would be rejected")


@click.command()
@options.logs
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the dashboard's views to this HTML file.",
)
@options.model_version
@options.as_json
@options.with_state
def backtest(
    client: "StateClient",
    inference: Sequence[str],
    feedback: Sequence[str],
    report: Path | None,
    model_version: str | None,
    as_json: bool,
) -> None:
    """What would have paged me? Replay logs through the whole loop, from the baseline in the state folder.

    It notifies no one and leaves the state as it is. --model-version chooses the report's model.
    """
    import tempfile
    import time

    from calmon.backtest.backtest import Backtest
    from calmon.cli.reading import Reading
    from calmon.disk import write_atomically

    if not inference:
        raise click.UsageError("a backtest needs --inference")
    reading, setup, totals = Reading(inference, feedback, inspector=True), client.setup(), Counter[str]()
    if not setup.catalog.versions:
        raise CalmonError(f"there is no baseline in {client.folder.path}; record one with `calmon baseline`")
    with (
        tempfile.TemporaryDirectory(prefix="calmon-") as scratch,
        Backtest(Path(scratch), setup.catalog.versions, setup.settings, setup.config) as run,
    ):
        reading.run(setup._replace(stored=0), lambda batches: run.add(batches, time.time()))
        reading.explain()
        reading.finish()
        if reading.inspector and not reading.inspector.models & setup.catalog.versions.keys():
            raise CalmonError("none of the logged model versions has a baseline")
        if run.untimed_labels:
            say(
                f"{run.untimed_labels:,} labels have no timestamp, so they arrive at their request's time. "
                "Real alerts would come later.",
                to_stderr=True,
            )
        first, end = run.span
        with progress(end - first, "replaying", "h") as bar:
            for event in run.events(keep_sums=bool(report), progress=bar.update):
                totals[
                    event.get("outcome") or (event["severity"] if event.get("state") == "firing" else event["type"])
                ] += 1
                if as_json:
                    print_json([event])
                elif is_news(event):
                    bar.write(event_line(event))
        if not as_json:
            say(
                f"In {(end - first) / 24:.1f} days: {totals['page']} page(s), {totals['ticket']} ticket(s), "
                f"{run.swaps} swap(s)."
            )
        if report:
            from calmon.dashboard.pages import backtest_page

            write_atomically(report, backtest_page(run.monitor, (first, end), model_version).encode())
            say(f"Wrote {report}", to_stderr=as_json)


@click.group()
def quarantine() -> None:
    """Rejected records."""


@quarantine.command("list")
@click.option("--limit", type=int, default=50, help="How many of the latest to show.")
@options.as_json
@options.with_state
def list_quarantine(client: "StateClient", limit: int, as_json: bool) -> None:
    """Show rejected records, with their reason and where they came from."""
    rows = client.call("POST", "/v1/quarantine/list", limit=limit)
    shown = rows if as_json else [row | {"record": row["record"][:140]} for row in rows]
    show(shown, ["source", "position", "reason", "record"], as_json, "The quarantine is empty.")


@quarantine.command("replay")
@options.as_json
@options.with_state
def replay_quarantine(client: "StateClient", as_json: bool) -> None:
    """Read the rejected records again after a config fix. A running daemon needs `calmon reload` first."""
    show([client.call("POST", "/v1/quarantine/replay")], COUNTS, as_json)


COMMANDS = [ingest, check, backtest, quarantine]
