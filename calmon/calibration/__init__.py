"""Metrics, uncertainty, calibrators and routing policy. Arrays go in and out, with no I/O and no clock."""
