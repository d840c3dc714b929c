"""Figures for people and programs: hourly records, ranges, calibrator listings and exports."""
