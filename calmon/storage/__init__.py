"""The state folder and its database. No other package holds SQL on the state."""
