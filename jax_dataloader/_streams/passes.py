"""Which pass over which source a row of a block belongs to, so that packing can keep passes apart.

A *tag* is one number, in the column `PASS`. Its low 32 bits stand for the source, and the others
for the pass. Rows that aren't repeated have the tag 0.
"""

from __future__ import annotations

from typing import Any

from jax_dataloader._base.checks import Array

SOURCE_BITS = 2**32 - 1
_ODD = 0x9E3779B1


def tagged(inner: Array, source: Any, passes: Any = 0) -> Array:
    "The tags of rows that had the `inner` ones, as rows of this source and pass."
    tags: Array = inner * _ODD + (source & SOURCE_BITS) + (passes << 32)
    return tags
