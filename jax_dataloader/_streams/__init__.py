"""Data that is read in order, in blocks."""
