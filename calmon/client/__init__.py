"""What a service imports: `Router`, and how it follows swaps. It needs no DuckDB, Kafka or web server."""
