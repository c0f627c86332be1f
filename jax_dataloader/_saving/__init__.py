"""Writing a dataset to a folder."""
