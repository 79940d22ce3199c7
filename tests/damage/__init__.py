"""Crashes, full disks and damage on real files. `docs/durability.md` describes the trials."""
