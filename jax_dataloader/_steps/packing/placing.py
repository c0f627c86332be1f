"""Lay a window's documents out in rows.

With rows of 8 and documents of 5, 4, 3 and 2 tokens, named A to D:

    whole documents   AAAAACCC   BBBBDD..    the longest first, each into the fullest row that fits it
    split=True        AAAAABBB   BCCCDD..    in turn, and cut at the ends of rows
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable
from itertools import repeat
from typing import NamedTuple

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._codecs.text.best_fit import emptiest_rows, fullest_rows
from jax_dataloader._steps.packing.passes import Passes


class Placement(NamedTuple):
    "Segments in turn, each of which lies in one document and one row."

    documents: Array  # that they come from
    counts: Array  # of segments in each row
    # If documents are cut: each segment's first token in its document, and its length.
    parts: tuple[Array, Array] | None = None
    has_copies: bool = False  # its last row holds a document twice

    def new_documents(self, rows: Array) -> Array:
        "For each of the rows in this order, how many of its documents no earlier one has."
        if self.parts is None:
            return self.counts[rows]
        turns = np.full(self.documents.max() + 1, len(rows))
        np.minimum.at(turns, self.documents, rows.argsort().repeat(self.counts))
        return np.bincount(turns, minlength=len(rows))

    def by_pass(self, rows: Array, passes: Passes) -> Array:
        "The rows with those of earlier stretches first, and otherwise in the order given."
        starts = self.counts.cumsum() - self.counts
        stretches = passes.stretches[self.documents]
        first = np.minimum.reduceat(stretches, starts)
        last = np.maximum.reduceat(stretches, starts)
        return rows[np.lexsort((last[rows], first[rows]))]


def fitted(sizes: Array, capacity: Array, passes: Passes | None) -> Placement:
    "Whole documents. `sizes` has a column for each of a row's limits."
    stretches = passes.stretches if passes else np.zeros(len(sizes), np.int64)
    order = np.lexsort((-(sizes / capacity).sum(1), stretches))
    names: Iterable[Hashable] = repeat(None)
    if passes:
        names = [passes.names[document] for document in order.tolist()]
    if len(capacity) == 1:
        homes = fullest_rows(sizes[order, 0], int(capacity[0]), names)
    else:
        needed = (sizes[order].cumsum(0) // capacity).max(1)
        needed[-1] = (-(-sizes.sum(0) // capacity)).max()
        ends = stretches[order].searchsorted(stretches[order], "right") - 1
        homes = emptiest_rows(sizes[order], capacity, needed[ends], names)
    return Placement(order[homes.argsort(kind="stable")], np.bincount(homes))


def _in_turn(lengths: Array, length: int, most: int, passes: Passes) -> tuple[Array, bool]:
    """An order for cutting, in which a document waits for the next row if this one holds its copy.
    The last one stays last, as the next window may go on with it. Also whether one couldn't wait."""
    last = len(lengths) - 1
    queue = deque(passes.stretches[:last].argsort(kind="stable").tolist())
    order = []
    waiting = []
    held: list[Hashable] = []  # the names in the open row
    filled = 0
    while queue:
        document = queue.popleft()
        name = passes.names[document]
        if name is not None and name in held:
            waiting.append(document)
            continue
        order.append(document)
        held.append(name)
        filled += int(lengths[document])
        if filled >= length:
            filled %= length
            held = [name] if filled else []
        elif len(held) < most:
            continue
        if len(held) == most:
            filled = 0
            held = []
        queue.extendleft(reversed(waiting))
        waiting = []
    has_copies = bool(waiting) or (passes.names[last] is not None and passes.names[last] in held)
    return np.array([*order, *waiting, last]), has_copies


def _row_ends(document_ends: Array, length: int, most: int) -> Array:
    "A row ends after `length` tokens, or after its `most` segments."
    total = int(document_ends[-1])
    if most >= len(document_ends):
        return np.append(np.arange(length, total, length), total)
    ends = [0]
    while ends[-1] < total:
        first = int(document_ends.searchsorted(ends[-1], "right"))
        ends.append(min(ends[-1] + length, int(document_ends[first : first + most][-1])))
    return np.array(ends[1:])


def cut(
    lengths: Array,  # Of what the window has of each document
    offset: int,  # The tokens of the first one that earlier windows have used
    length: int,
    max_segments: int | None,
    passes: Passes | None,
) -> Placement:
    "Documents joined, and cut at the ends of rows."
    most = max_segments or len(lengths) + 1
    order, has_copies = np.arange(len(lengths)), False
    if passes:
        order, has_copies = _in_turn(lengths, length, most, passes)
    document_ends = lengths[order].cumsum()
    row_ends = _row_ends(document_ends, length, most)
    ends = np.union1d(document_ends, row_ends)
    places = document_ends.searchsorted(ends)
    documents = order[places]
    sizes = np.diff(ends, prepend=0)
    firsts = ends - sizes - (document_ends[places] - lengths[documents])
    firsts[documents == 0] += offset
    counts = np.bincount(row_ends.searchsorted(ends))
    return Placement(documents, counts, (firsts, sizes), has_copies)
