"""Commands for rejected records."""

from typing import TYPE_CHECKING

import click

from calmon.cli import options
from calmon.cli.loading import COUNT_COLUMNS
from calmon.cli.output import say, show

if TYPE_CHECKING:
    from calmon.cli.state_client import StateClient

_RECORD_CHARACTERS_SHOWN = 140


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
    shown = rows if as_json else [row | {"record": row["record"][:_RECORD_CHARACTERS_SHOWN]} for row in rows]
    show(shown, ["source", "position", "reason", "record"], as_json, "The quarantine is empty.")


@quarantine.command("replay")
@options.as_json
@options.with_state
def replay_quarantine(client: "StateClient", as_json: bool) -> None:
    """Read the rejected records again after a config fix. A running daemon needs `calmon reload` first."""
    show([client.call("POST", "/v1/quarantine/replay")], COUNT_COLUMNS, as_json)


@quarantine.command("clear")
@options.with_state
def clear_quarantine(client: "StateClient") -> None:
    """Delete every rejected record. They can then no longer be replayed."""
    say(f"Deleted {client.call('POST', '/v1/quarantine/clear')['deleted']:,} record(s).")


COMMANDS = [quarantine]
