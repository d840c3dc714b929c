"""Rules on labels that cannot be used."""

from collections.abc import Iterator

from calmon.alerts.context import Context
from calmon.alerts.rules.rule import Finding, Rule, Verdict


def label_source_biased(context: Context, rule: Rule) -> Iterator[Finding]:
    """A source of labels is set aside because it selects on the outcome."""
    yield Finding(Verdict.UNKNOWN)


def labels_too_late(context: Context, rule: Rule) -> Iterator[Finding]:
    """Too many labels come after their requests were purged."""
    yield Finding(Verdict.UNKNOWN)
