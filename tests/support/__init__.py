"""Simulated traffic and real services, for the tests and the benchmarks."""
