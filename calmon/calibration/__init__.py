"""Metrics, uncertainty, calibrators and routing policy. Arrays go in and out; nothing here does I/O or reads a clock."""
