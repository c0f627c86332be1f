"""From a dataset to the source or stream that reads it."""
