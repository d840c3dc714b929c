"""An operation is a function of the service, the time, and keyword parameters whose types are checked."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from calmon.app.service import Service
from calmon.errors import CalmonError

Access = Literal["read", "write", "local"]
"""`local` is for commands on the daemon's own machine, and is no part of the public API."""
Limit = Annotated[int, Meta(ge=1, le=100_000)]
Time = Annotated[str, Meta(description="ISO 8601; UTC unless it has an offset")] | None
F = TypeVar("F", bound=Callable[..., Any])

_WIRE_NAMES = {"start": "from", "end": "to"}


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    access: Access
    function: Callable[..., Any]

    @cached_property
    def parameters(self) -> type[msgspec.Struct]:
        taken = list(inspect.signature(self.function).parameters.values())[2:]
        fields = [(p.name, p.annotation) if p.default is p.empty else (p.name, p.annotation, p.default) for p in taken]
        name = self.function.__name__.title().replace("_", "")
        return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True, rename=_WIRE_NAMES)

    def __call__(self, service: Service, now: float, given: Mapping[str, Any]) -> Any:
        try:
            parameters = msgspec.convert(given, self.parameters, strict=False)
        except msgspec.ValidationError as error:
            raise CalmonError(str(error)) from None
        service.catch_up(now)
        return self.function(service, now, **msgspec.structs.asdict(parameters))


OPERATIONS: dict[tuple[str, str], Operation] = {}


def operation(method: str, path: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        access: Access = "local" if path.startswith("/local/") else "read" if method == "GET" else "write"
        OPERATIONS[method, path] = Operation(method, path, access, function)
        return function

    return register
