"""The in-memory forms that storage and the monitor share: Arrow rows, cubes of sums, and the catalog."""
