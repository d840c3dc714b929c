"""Each rule is a row of `table.RULES` and a pure function of a `Context`."""
