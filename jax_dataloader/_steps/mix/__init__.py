"""Mixtures: dealing rows to their sources, and changing them at a restore."""
