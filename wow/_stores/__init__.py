"""Stores: blocking objects that keep logs, rows and receipts, and know no program."""
