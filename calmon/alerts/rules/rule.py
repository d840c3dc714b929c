"""What a rule is, and what it may conclude."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from calmon.schemas.alerts import Severity

if TYPE_CHECKING:
    from calmon.alerts.context import Context


class Verdict(Enum):
    """Only `BREACH` starts an alert and only `CLEAR` ends one. The room between them keeps it from flapping."""

    BREACH = auto()
    PENDING = auto()
    HOLD = auto()
    CLEAR = auto()
    UNKNOWN = auto()


def verdict(breach: object, clear: object, known: object = True, pending: object = False) -> Verdict:
    if clear:
        return Verdict.CLEAR
    if breach:
        return Verdict.BREACH
    return Verdict.PENDING if pending else Verdict.HOLD if known else Verdict.UNKNOWN


@dataclass
class Finding:
    verdict: Verdict
    summary: str = ""
    value: Any = None
    interval: Any = None
    labels: Any = None
    threshold: Any = None
    """Where it is not the rule's own."""
    segment: dict[str, str] = field(default_factory=dict)
    severity: Severity | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    name: str
    check: Callable[["Context", "Rule"], Iterable[Finding]]
    severity: Severity
    threshold: float | None = None
    window_hours: int = 24
    sigmas: float = 4.0
    """The evidence that it needs, in standard deviations, before allowing for the number of segments."""
    min_labels: int = 50
    segments: tuple[str, ...] | None = ()
    """The fields that it also judges value by value. None is every configured one."""
    per_model: bool = True
    refits: bool = False
    proposes: str | None = None
    """The calibrator that is fitted, for a person to consider, while it fires."""
    action: str = ""
    runbook_url: str = ""

    @property
    def limit(self) -> float:
        assert self.threshold is not None
        return self.threshold
