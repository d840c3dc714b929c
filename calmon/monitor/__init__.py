"""From bytes to hourly sums: sources, reading, the join and the aggregates."""
