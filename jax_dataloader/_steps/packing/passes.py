"""Keep the passes of repeated data apart, in a window that holds more than one.

Packed all together, the longest documents of every pass would come first, and copies of a document
would lie side by side. So the window is cut into *stretches*, wherever one of its sources starts a
new pass. They are packed in turn, and their rows are handed over in turn. A row that one stretch
leaves open is filled from the next, but not with a document that it already holds.

With rows of three documents, and two passes over A to D:

    documents   B D A C | C A D B
    rows        B D A   C A D   C B       the second C waits for another row

A source whose passes are shorter than two rows may have a document twice in a row, as its rows
would otherwise be mostly padding.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.runs import group_by
from jax_dataloader._columns.ragged import select
from jax_dataloader._sources.held import Columns
from jax_dataloader._streams.block import INDEX, PASS, ROW, Block
from jax_dataloader._streams.passes import SOURCE_BITS

_SHORT = 2  # rows


class Passes(NamedTuple):
    "For each document of a window."

    stretches: Array
    names: list[Hashable]  # the same for its copies in other passes; `None` if they may meet


def _checksums(documents: Block) -> list[int]:
    "Of the values of each document's first field."
    found = np.zeros(documents.size, np.int64)
    for picks, part in documents.by_part():
        field = select(cast(Columns, part.parts[0]).tree[0], part.table[:, ROW])
        found[picks] = [zlib.crc32(values.tobytes()) for values in field.tolist()]
    return list(found.tolist())


def _names(documents: Block) -> list[Hashable]:
    """Of the documents of one source: their row numbers. A stream's rows have none, and the rows of
    `flat_map` share theirs, so those are told by their content."""
    tags = documents.table[:, PASS].tolist()
    index = documents.table[:, INDEX].tolist()
    source = tags[0] & SOURCE_BITS
    if min(index) >= 0 and len(set(zip(tags, index))) == len(index):
        return [(source, number) for number in index]
    seen = Counter[Hashable]()
    names = list[Hashable]()
    for tag, number, checksum in zip(tags, index, _checksums(documents)):
        seen[tag, number, checksum] += 1  # equal documents of one pass are different documents
        names.append((source, number, checksum, seen[tag, number, checksum]))
    return names


def _numbered(tags: Array) -> Array:
    "Passes as 0, 1 and so on, in the order in which they first show."
    _, firsts, which = np.unique(tags, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[which]


def _are_short(passes: Array, shares: Array) -> bool:
    "Of three passes or more, some lie wholly in the window."
    rows = max(np.bincount(passes, column).max() for column in shares.T)
    return bool(passes.max() >= 2 and rows < _SHORT)


def find_passes(documents: Block, shares: Array) -> Passes | None:
    "`shares` is each document's part of a row, by each limit. `None` if no source starts anew."
    tags = documents.table[:, PASS]
    if (tags == tags[0]).all():
        return None
    slots = np.arange(documents.size)
    starts = np.zeros(documents.size, np.int64)
    names: list[Hashable] = [None] * documents.size
    for _, picks in group_by(tags & SOURCE_BITS):
        if (tags[picks] == tags[picks[0]]).all():
            continue
        passes = _numbered(tags[picks])
        in_turn = passes.argsort(kind="stable")  # a shuffle buffer may have mixed them
        slots[picks[in_turn]] = picks
        starts[picks[1:]] = np.diff(passes[in_turn])
        if not _are_short(passes, shares[picks]):
            for place, name in zip(picks.tolist(), _names(documents.take(picks))):
                names[place] = name
    return Passes(starts.cumsum()[slots], names) if starts.any() else None
