"""The closed loop: the refit, its gate, the registry, probation and retention."""
