"""The whole loop replayed over logs, on event time."""
