"""Benchmarks of wow beside its peers: `python -m tests.benchmarks --help`."""
