"""Which records of a chunk are still good, and why the others are not."""

import numpy as np

from calmon.calibration.scores import Array


class Verdicts:
    """A record keeps the first reason that it is given."""

    def __init__(self, size: int) -> None:
        self.good = np.ones(size, bool)
        self.reasons: dict[int, str] = {}
        self.empty = 0

    def reject(self, rows: Array, reason: str) -> None:
        """`rows` is a mask."""
        if rows.any():
            self.reasons.update(dict.fromkeys(np.flatnonzero(rows & self.good).tolist(), reason))
            self.good &= ~rows

    def reject_one(self, row: int, reason: str) -> None:
        if self.good[row]:
            self.good[row], self.reasons[row] = False, reason

    def skip(self, rows: Array) -> None:
        """Set aside records that are sound but say nothing."""
        self.empty += int((rows & self.good).sum())
        self.good &= ~rows
