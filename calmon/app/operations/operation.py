"""An operation is a function of the service, the time, and keyword parameters whose types are checked."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from calmon.app.service import Service
from calmon.errors import CalmonError
from calmon.schemas.api import LOCAL_PREFIX, WIRE_NAMES

Access = Literal["read", "write", "local"]
"""`local` is for commands on the daemon's own machine, and is no part of the public API."""
Limit = Annotated[int, Meta(ge=1, le=100_000)]
Time = Annotated[str, Meta(description="ISO 8601; UTC unless it has an offset")] | None
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operation:
    """A function with its place in the API. Calling it checks the parameters first."""

    method: str
    path: str
    function: Callable[..., Any]
    results: Sequence[Any]
    """The types that the result may have, as OpenAPI describes them."""
    reads_records: bool
    """Whether its result depends on the records, so that those still waiting are joined first."""

    @property
    def access(self) -> Access:
        """Which token it takes."""
        if self.path.startswith(LOCAL_PREFIX):
            return "local"
        return "read" if self.method == "GET" else "write"

    @cached_property
    def parameters(self) -> type[msgspec.Struct]:
        """A Struct of the function's parameters, other than the service and the time."""
        _service, _now, *parameters = inspect.signature(self.function).parameters.values()
        fields = []
        for parameter in parameters:
            default = msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default
            fields.append((parameter.name, parameter.annotation, default))
        name = self.function.__name__.title().replace("_", "")
        return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True, rename=WIRE_NAMES)

    def __call__(self, service: Service, now: float, given: Mapping[str, Any]) -> Any:
        """Check the parameters and run it. `given` may hold numbers and flags as text, as a query does."""
        try:
            parameters = msgspec.convert(given, self.parameters, strict=False)
        except msgspec.ValidationError as error:
            raise CalmonError(str(error)) from None
        if self.reads_records:
            service.catch_up(now)
        return self.function(service, now, **msgspec.structs.asdict(parameters))


OPERATIONS: dict[tuple[str, str], Operation] = {}


def operation(
    method: str, path: str, results: Sequence[Any] = (), reads_records: bool = True
) -> Callable[[Function], Function]:
    """Register a function as an operation. Its docstring is its summary in OpenAPI and in the docs.

    `results` stands in for the return annotation where that cannot say what the JSON holds.
    """

    def register(function: Function) -> Function:
        annotation = inspect.signature(function).return_annotation
        OPERATIONS[method, path] = Operation(method, path, function, results or [annotation], reads_records)
        return function

    return register
