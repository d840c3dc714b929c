"""Turning files, request bodies and Kafka messages into checked rows. Every source ends in `Parser`."""
