"""The DuckDB file: raw rows, hourly sums and the monitor's own state."""
