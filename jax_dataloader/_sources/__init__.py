"""How each kind of indexed data is read."""
