"""The dashboard. The daemon serves its views one at a time, and a report holds them all in one file."""
