"""Baselines, calibrators and refits."""

from typing import Any

import msgspec

from calmon.app.operations.operation import Limit, Time, operation
from calmon.app.service import Service
from calmon.data.catalog import Reference
from calmon.data.cube import MARGIN, OVERALL, STEP, TRUTH
from calmon.errors import CalmonError
from calmon.reports.calibrators import calibrator_rows
from calmon.schemas.artifact import Artifact, dump_artifact
from calmon.schemas.config import CLASS_FIELD
from calmon.schemas.runs import Run

_FEWEST_LABELS = 100


@operation("GET", "/v1/calibrators")
def calibrators(service: Service, now: float, model_version: str | None = None) -> list[dict[str, Any]]:
    """Every calibrator, with its status and why it has it."""
    catalog = service.catalog
    models = [catalog.model(model_version)] if model_version else catalog.versions.values()
    return [row for model in models for row in calibrator_rows(model)]


@operation("GET", "/v1/calibrator")
def calibrator(service: Service, now: float, model_version: str | None = None, version: str | None = None) -> Any:
    """One calibrator's artifact; by default the active one."""
    model = service.catalog.model(service.model_name(model_version))
    return msgspec.json.decode(dump_artifact(model.artifact(version) if version else model.active))


@operation("POST", "/v1/promote")
def promote(service: Service, now: float, version: str, model_version: str | None = None) -> Artifact:
    """Make a calibrator active. It is on probation like any other, unless it is then pinned."""
    with service.registry.change(service.model_name(model_version), now) as change:
        change.promote(version, "Promoted by hand.")
    return change.model.active


@operation("POST", "/v1/rollback")
def rollback(service: Service, now: float, model_version: str | None = None) -> Artifact:
    """Return to the calibrator that was active before the last promotion."""
    with service.registry.change(service.model_name(model_version), now) as change:
        change.roll_back("Rolled back by hand.")
    return change.model.active


@operation("POST", "/v1/pin")
def pin(
    service: Service, now: float, pinned: bool = True, version: str | None = None, model_version: str | None = None
) -> Artifact:
    """Hold a calibrator in place, by default the active one, or let go of it."""
    with service.registry.change(service.model_name(model_version), now) as change:
        change.pin(False)
        if version and version != change.model.active.calibrator_version:
            change.promote(version, "Promoted and pinned by hand.")
        change.pin(pinned)
    return change.model.active


@operation("POST", "/v1/retire")
def retire(service: Service, now: float, model_version: str, retired: bool = True) -> None:
    """Stop judging and refitting a model version, and resolve its alerts. Its data stays."""
    service.registry.retire(service.model_name(model_version), retired)
    service.evaluator.tidy(now)


@operation("POST", "/v1/refit")
def refit(service: Service, now: float, model_version: str | None = None, dry_run: bool = False) -> list[Run]:
    """Run the refit job now, for one model version or all that have a baseline."""
    catalog = service.catalog
    names = (
        [service.model_name(model_version)]
        if model_version
        else [name for name in catalog.versions if name not in catalog.retired]
    )
    if not names:
        raise CalmonError("there is no baseline to refit from; record one with `calmon baseline`")
    return [service.refitter.refit(name, now, dry_run=dry_run) for name in names]


@operation("GET", "/v1/runs")
def runs(service: Service, now: float, model_version: str | None = None, limit: Limit = 50) -> list[Run]:
    """The latest runs of the refit job, oldest first."""
    return service.runs.recent(model_version, limit)


@operation("POST", "/local/baseline")
def baseline(service: Service, now: float, artifact: Artifact, reference: Reference, replace: bool = False) -> Artifact:
    with service.registry.change(artifact.model_version, now) as change:
        return change.baseline(artifact, reference, replace)


@operation("POST", "/local/baseline/window")
def baseline_from_window(
    service: Service,
    now: float,
    model_version: str | None = None,
    start: Time = None,
    end: Time = None,
    artifact: Artifact | None = None,
) -> Artifact:
    """The active calibrator's own traffic becomes the reference. `artifact` is for a model that has none yet."""
    pipeline, name = service.pipeline, service.model_name(model_version)
    edges, fields = (
        service.window(name, start, end, 7 * 24),
        [OVERALL, CLASS_FIELD, STEP, MARGIN, TRUTH, *service.config.slicings],
    )
    if (artifact is None) == (name not in pipeline.catalog.versions):
        raise CalmonError(
            f"{name} has a baseline, so leave out --classes and --temperature"
            if artifact
            else f"{name} has no baseline yet, so give --classes and the --temperature in service"
        )
    with service.registry.change(name, now) as change:
        if artifact:
            change.baseline(msgspec.structs.replace(artifact, model_version=name), Reference([], 0))
        active = change.model.active
        cube = change.history.cube(name, fields, edges, change.model.served_by(active.calibrator_version))
        if (labels := cube.overall.labels.sum()) < _FEWEST_LABELS:
            raise CalmonError(
                f"that range has {labels:.0f} labels under {active.calibrator_version}; "
                f"a baseline needs {_FEWEST_LABELS}"
            )
        active = msgspec.structs.replace(active, evidence={"prior": {}})  # the window's own class mix takes over
        return change.baseline(active, Reference(cube.pack(), float(cube.overall.requests.sum())))


@operation("POST", "/local/calibrators")
def add_calibrator(
    service: Service, now: float, artifact: Artifact, reference: Reference, promote: bool = False
) -> Artifact:
    with service.registry.change(artifact.model_version, now) as change:
        version = change.add(artifact, reference)
        if promote:
            change.promote(version, "Published and promoted by hand.")
    return change.model.artifacts[version]
