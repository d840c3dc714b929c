"""Rules decide, the engine keeps their state, and the outbox delivers."""
