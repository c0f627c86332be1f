"""Folders of files as indexed data: finding, counting and decoding them."""
