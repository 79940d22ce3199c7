"""Programs, their work and the pure step. Nothing here knows Trio or does I/O."""
