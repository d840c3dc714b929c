"""A backtest's events and summary, for people."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from calmon.cli.output import event_line, is_news, say, show, to_the_minute

if TYPE_CHECKING:
    from calmon.backtest.summary import Summary

_WAYS_TO_SERVE = {"served": "calmon", "never_refitted": "never refitting", "refitted_daily": "a daily refit"}


@dataclass
class _KeptRun:
    """One model version's refits that changed nothing, with no other event between them."""

    first: Mapping[str, Any]
    last: Mapping[str, Any]
    count: int = 0
    is_news: bool = False

    def add(self, refit: Mapping[str, Any]) -> None:
        """Extend the run."""
        self.last = refit
        self.count += 1
        self.is_news |= is_news(refit)

    def line(self) -> str:
        """The run as one line, at the time of its first refit."""
        if self.count == 1:
            return event_line(self.first)
        outcome = f"kept {self.count:,} times until {to_the_minute(self.last['time'])}"
        return event_line({**self.first, "outcome": outcome, "reason": self.last["reason"]})


def event_lines(events: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """A line for each event, and one for each run of kept refits.

    A run of only daily refits is left out, unless it is the last: that one says why nothing more was done.
    """
    runs: dict[str, _KeptRun] = {}
    for event in events:
        if event.get("outcome") == "kept":
            runs.setdefault(event["model_version"], _KeptRun(event, event)).add(event)
            continue
        yield from (run.line() for run in runs.values() if run.is_news)
        runs.clear()
        yield event_line(event)
    yield from (run.line() for run in runs.values())


def show_summary(summary: "Summary") -> None:
    """Print what each way of serving would have scored, and then the counts."""
    rows = [
        {
            "model_version": model.model_version,
            "served by": title,
            "NLL": f"{getattr(model, f'nll_{way}'):.4f}",
            "ECE": getattr(model, f"ece_{way}"),
            "labels": model.labels,
        }
        for model in summary.models
        if model.nll_served is not None
        for way, title in _WAYS_TO_SERVE.items()
    ]
    say("")
    if rows:
        show(rows, list(rows[0]))
        say("")
    for model in summary.models:
        for note in model.notes:
            say(f"{model.model_version}: {note}")
    say(summary.headline)
