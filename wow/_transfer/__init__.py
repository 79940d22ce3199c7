"""Moving everything between any two stores, as JSON Lines. It all blocks, and needs no program."""
