"""Benchmarks. Run `make bench`."""
