"""What is costly to learn and slow to change, kept from one pass of the rules to the next."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memory:
    """A cache that holds one value for each key, until that key's stamp changes."""

    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[Hashable, Any]] = {}

    def recall(self, key: Hashable, stamp: Hashable, learn: Callable[[], T]) -> T:
        """The value that was learned under this stamp, or else a new one."""
        known = self._values.get(key)
        if known is None or known[0] != stamp:
            known = (stamp, learn())
            self._values[key] = known
        return known[1]
