"""Starts real programs on loopback, for the tests and the benchmarks."""
