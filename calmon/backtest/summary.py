"""What a whole backtest comes to: who would have been woken, and how good the served probabilities were."""

from collections import Counter

from msgspec import Struct

from calmon.backtest.comparison import Comparison
from calmon.backtest.events import Event


class Summary(Struct, kw_only=True, tag_field="type", tag="summary"):
    """The last line of `backtest --json`. Its `time` is the end of the replay."""

    time: str
    days: float
    incidents: int
    pages: int
    """Those that a person would have got: at most one for each incident."""
    firings: dict[str, int]
    """How often a rule fired, by severity."""
    swaps: int
    """Promotions and rollbacks."""
    models: list[Comparison]

    @property
    def headline(self) -> str:
        """The counts, for people."""
        return (
            f"In {self.days:.1f} days: {self.incidents} incident(s), {self.pages} page(s), {self.swaps} swap(s). "
            f"Rules fired {self.firings['page']} time(s) at page severity and {self.firings['ticket']} as tickets."
        )


class AlertCounts:
    """Counts a replay's alerts as they pass."""

    def __init__(self) -> None:
        self.incidents: set[str] = set()
        self.paged_incidents: set[str] = set()
        self.firings = Counter(page=0, ticket=0)

    def add(self, event: Event) -> None:
        """Count an event, if it is the firing of an alert."""
        if event["type"] != "alert" or event["state"] != "firing":
            return
        self.firings[event["severity"]] += 1
        self.incidents.add(event["incident_id"])
        if event["paged"]:
            self.paged_incidents.add(event["incident_id"])
