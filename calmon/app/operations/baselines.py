"""Recording a model version's baseline."""

import msgspec

from calmon.app.operations.operation import Time, operation
from calmon.app.service import Service
from calmon.data.catalog import Reference
from calmon.data.cube import MARGIN, OVERALL, STEP, TRUTH
from calmon.errors import CalmonError
from calmon.schemas.artifact import Artifact
from calmon.schemas.config import CLASS_FIELD

# The rules compare later traffic with the baseline's accuracy and ECE, which fewer labels leave too uncertain.
_FEWEST_LABELS = 100
_DEFAULT_WINDOW_HOURS = 7 * 24


@operation("POST", "/local/baseline")
def baseline(service: Service, now: float, artifact: Artifact, reference: Reference, replace: bool = False) -> Artifact:
    """Record a baseline that a command has worked out from a validation file."""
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
    """Make the active calibrator's own traffic the reference. `artifact` is for a model that has none yet."""
    name = service.model_name(model_version)
    edges = service.window(name, start, end, _DEFAULT_WINDOW_HOURS, now)
    has_baseline = name in service.catalog.versions
    if artifact and has_baseline:
        raise CalmonError(f"{name} has a baseline, so leave out --classes and --temperature")
    if not artifact and not has_baseline:
        raise CalmonError(f"{name} has no baseline yet, so give --classes and the --temperature in service")
    fields = [OVERALL, CLASS_FIELD, STEP, MARGIN, TRUTH, *service.config.slicings]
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
