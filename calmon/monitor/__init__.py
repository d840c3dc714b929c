"""From bytes to hourly sums: reading, the join, the store and the figures."""
