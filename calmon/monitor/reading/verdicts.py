"""Which records of a chunk are still good, and why the others are not."""

import numpy as np

from calmon.calibration.scores import Array


class Verdicts:
    """Marks a chunk's records as good, rejected or empty. A record keeps the first reason that it is given."""

    def __init__(self, size: int) -> None:
        self.good = np.ones(size, bool)
        self.reasons: dict[int, str] = {}
        self.empty = 0

    def reject(self, rows: Array, reason: str) -> None:
        """Reject the records in the mask `rows` that are still good."""
        if rows.any():
            self.reasons.update(dict.fromkeys(np.flatnonzero(rows & self.good).tolist(), reason))
            self.good &= ~rows

    def reject_one(self, row: int, reason: str) -> None:
        """Reject the record at this index, if it is still good."""
        if self.good[row]:
            self.good[row] = False
            self.reasons[row] = reason

    def skip(self, rows: Array) -> None:
        """Set aside records that are sound but say nothing."""
        self.empty += int((rows & self.good).sum())
        self.good &= ~rows
