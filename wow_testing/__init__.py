"""Tools for testing programs and stores."""
