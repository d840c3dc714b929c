"""Figures for people and programs: hourly records, ranges, exports and the monitor's own status."""
