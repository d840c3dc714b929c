"""Everything that can be asked of a state folder. The HTTP API and the CLI both call these, so they cannot differ."""

from calmon.web.operations import alerts, calibrators, data
from calmon.web.operations.operation import OPERATIONS, Operation

__all__ = ["OPERATIONS", "Operation", "alerts", "calibrators", "data"]
