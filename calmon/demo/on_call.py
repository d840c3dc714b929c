"""What a person on call would have received during the demo."""

from collections import Counter

from calmon.backtest.events import Event


class OnCall:
    """Follows the loop's events as a receiver of every alert would get them."""

    def __init__(self) -> None:
        self._incidents: set[str] = set()
        self._received: Counter[str] = Counter()

    def as_received(self, event: Event) -> Event:
        """The event, where a firing's `severity` says what it was to the person: `page`, `ticket` or `added`."""
        if event["type"] != "alert" or event["state"] != "firing":
            return event
        if event["paged"]:
            kind = "page"
        elif event["incident_id"] in self._incidents:
            kind = "added"
        else:
            kind = "ticket"
        self._incidents.add(event["incident_id"])
        self._received[kind] += 1
        return event | {"severity": kind}

    def summary(self) -> str:
        """One sentence with the counts."""
        pages = _counted(self._received["page"], "page")
        tickets = _counted(self._received["ticket"], "ticket")
        added = _counted(self._received["added"], "further finding")
        return f"On-call would have received {pages} and {tickets}, with {added} added to them."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
