"""Runs of consecutive numbers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from jax_dataloader._base.checks import Array


def ranges(starts: Array, lengths: Array) -> Array:
    "The concatenation of `arange(start, start + length)`."
    ends = lengths.cumsum()
    out: Array = (starts - ends + lengths).repeat(lengths)
    out += np.arange(len(out))
    return out


def consecutive(rows: Array) -> list[tuple[int, int]]:
    "Sorted numbers as runs, each with its first number and the one after its last."
    if not len(rows):
        return []
    ends = np.flatnonzero(np.diff(rows) != 1)
    firsts = rows[np.append(0, ends + 1)]
    lasts = rows[np.append(ends, -1)]
    return list(zip(firsts.tolist(), (lasts + 1).tolist()))


def group_by(numbers: Array) -> list[tuple[int, Array]]:
    "Each number that occurs, with the places where it does."
    order = numbers.argsort(kind="stable")
    ordered = numbers[order]
    changes = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    bounds = [0, *changes.tolist(), len(order)]
    return [(int(ordered[a]), order[a:b]) for a, b in pairwise(bounds) if b > a]


def common_start(a: Sequence[object], b: Sequence[object]) -> int:
    "How many of their first items are equal."
    differing = (place for place, (x, y) in enumerate(zip(a, b)) if x != y)
    return next(differing, min(len(a), len(b)))
