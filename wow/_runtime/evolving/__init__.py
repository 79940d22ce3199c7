"""Holding a program up against what its earlier versions stored."""
