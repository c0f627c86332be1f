"""File formats, one to a file, and the source that reads a folder of them."""
