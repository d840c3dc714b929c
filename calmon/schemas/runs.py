"""The record of one run of the refit job."""

from typing import Literal

from msgspec import Struct


class Quality(Struct):
    """How well a calibrator did on labels that its fit did not see."""

    nll: float
    ece: float
    coverage: float


class Candidate(Struct):
    """A calibrator fitted on the last `hours` of the window."""

    hours: int
    labels: int
    temperature: float | None
    converged: bool
    held_out_nll: float


class Run(Struct, kw_only=True):
    """What one run of the refit job saw and decided."""

    time: str
    model_version: str
    trigger: str
    outcome: Literal["promoted", "proposed", "kept", "escalated"] = "kept"
    reason: str = ""
    incidents: list[str] = []
    """The firing alerts that it ran under."""
    dry_run: bool = False
    method: str = "temperature"
    temperature: float | None = None
    incumbent: str = ""
    calibrator_version: str | None = None
    """The calibrator that this run promoted or proposed."""
    window_start: str | None = None
    window_end: str | None = None
    labels: int = 0
    held_out_labels: int = 0
    candidates: list[Candidate] = []
    before: Quality | None = None
    after: Quality | None = None
    diagnosis: str | None = None
    proposals: list[str] = []
    retry_at: str | None = None
    """When a change that is still too young will be old enough."""
