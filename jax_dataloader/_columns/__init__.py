"""A batch between reading and collating: trees of arrays, ragged values and lists."""
