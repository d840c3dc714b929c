"""What a whole backtest comes to: who would have been woken, and how good the served probabilities were."""

from msgspec import Struct

from calmon.backtest.comparison import Comparison


class Summary(Struct, kw_only=True, tag_field="type", tag="summary"):
    """The last line of `backtest --json`. Its `time` is the end of the replay."""

    time: str
    days: float
    pages: int
    tickets: int
    swaps: int
    """Promotions and rollbacks."""
    models: list[Comparison]
