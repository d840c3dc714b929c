"""Small values that are always read and written whole, each kept as one row of JSON."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from calmon.storage.session import Reader, Session

T = TypeVar("T")


@dataclass(frozen=True)
class Document(Generic[T]):
    """One typed value. The module that owns it declares it, so that its name and type are written once."""

    name: str
    kind: type[T]
    default: Callable[[], T]

    def read(self, reader: Reader) -> T:
        """The stored value, or the default if none was ever written."""
        found = reader.rows("SELECT body FROM documents WHERE name = $1", self.name)
        return msgspec.json.decode(found[0][0], type=self.kind) if found else self.default()

    def write(self, session: Session, value: T) -> None:
        """Replace the stored value."""
        body = msgspec.json.encode(value).decode()
        ((updated,),) = session.rows("UPDATE documents SET body = $2 WHERE name = $1", self.name, body)
        if not updated:
            session.run("INSERT INTO documents VALUES ($1, $2)", self.name, body)
