"""Deterministic crash simulation. Start at `search.py`, which runs a `Simulation` for each seed."""
