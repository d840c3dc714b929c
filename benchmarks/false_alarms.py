"""Pages, tickets and swaps on a healthy simulated model under each condition, beside the rules read literally.

Each condition is a real backtest from a fresh baseline of 3,000 rows. Its first 14 days, in which calmon learns the
model's usual variation, are reported apart. A page or a ticket is any firing of a rule of that severity.
"""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks.healthy import CONDITIONS, CONFIG, healthy_traffic
from benchmarks.literal import literal_alerts
from tests.support.backtests import backtest
from tests.support.scenarios import LEARNING_DAYS

DAYS = 120
KINDS = ("pages", "pages to a person", "tickets", "swaps", "literal pages", "literal tickets")


def one_condition(condition, days):
    """The counts of the start and of the days after it, and the rules that fired in those."""
    # Where labels follow the routing decision, few requests get one, so it takes more traffic.
    per_hour = 500 if condition in ("complaints", "clarified") else 200
    traffic = healthy_traffic(condition, LEARNING_DAYS + days, per_hour, label_rate=0.5)
    result = backtest(traffic, CONFIG, from_hour=24 * LEARNING_DAYS)
    start = Counter()
    later = Counter()
    for kind, events in (
        ("pages", result.pages),
        ("pages to a person", result.alerts(paged=True)),
        ("tickets", result.alerts(severity="ticket")),
        ("swaps", result.swaps),
    ):
        later[kind] = sum(event["hour"] > 0 for event in events)
        start[kind] = len(events) - later[kind]
    for kind, by_day in zip(("literal pages", "literal tickets"), literal_alerts(traffic), strict=True):
        start[kind] = int(by_day[:LEARNING_DAYS].sum())
        later[kind] = int(by_day[LEARNING_DAYS:].sum())
    return start, later, Counter(alert["rule"] for alert in result.alerts() if alert["hour"] > 0)


def run(report, scale):
    days = max(round(DAYS * scale), 1)
    starts = Counter()
    total = Counter()
    with ProcessPoolExecutor() as pool:
        results = pool.map(one_condition, CONDITIONS, [days] * len(CONDITIONS))
        for condition, (start, later, rules) in zip(CONDITIONS, results, strict=True):
            causes = ", ".join(f"{rule} {count}" for rule, count in rules.most_common())
            report(f"{condition}, the first {LEARNING_DAYS} days", **{kind: start[kind] for kind in KINDS})
            report(f"{condition}, the next {days}", **{kind: later[kind] for kind in KINDS}, alerts=causes or "none")
            starts.update(start)
            total.update(later)
    years = days * len(CONDITIONS) / 365
    report(f"all {len(CONDITIONS)} starts", **{kind: starts[kind] for kind in KINDS})
    report(f"all {years:.1f} years after them", **{f"{kind} a year": total[kind] / years for kind in KINDS})
