"""Place documents in rows, the largest first.

Rows with one limit are filled one after another, by best fit. Where rows have several limits, such
as a source's length and a target's, that would leave rows that are full by one and empty by the
other. So the rows that are needed are all opened at once, and kept level.

Two documents with one *name*, other than `None`, never share a row.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import repeat

import numpy as np

from jax_dataloader._base.checks import Array


def _without(
    taken: list[int], gaps: list[int], rows_with: dict[int, list[int]], first: int
) -> tuple[int, int]:
    "From the gap `first` on, the first row that isn't `taken`: its gap's place, and its own."
    for i in range(first, len(gaps)):
        rows = rows_with[gaps[i]]
        for place in reversed(range(len(rows))):
            if rows[place] not in taken:
                return i, place
    return len(gaps), -1


def fullest_rows(lengths: Array, capacity: int, names: Iterable[Hashable]) -> Array:
    "For each document in turn, the fullest row that has room for it."
    gaps: list[int] = []  # the distinct amounts of room left, in order
    rows_with: dict[int, list[int]] = {}
    rows_of: dict[Hashable, list[int]] = defaultdict(list)
    homes = []
    count = 0
    for length, name in zip(lengths.tolist(), names):
        i = bisect_left(gaps, length)
        place = -1
        if name is not None:
            i, place = _without(rows_of[name], gaps, rows_with, i)
        if i == len(gaps):
            gap = capacity
            row = count
            count = count + 1
        else:
            gap = gaps[i]
            row = rows_with[gap].pop(place)
            if not rows_with[gap]:
                del gaps[i], rows_with[gap]
        homes.append(row)
        if name is not None:
            rows_of[name].append(row)
        if gap - length not in rows_with:
            insort(gaps, gap - length)
        rows_with.setdefault(gap - length, []).append(row)
    return np.array(homes, np.int64)


def emptiest_rows(sizes: Array, capacity: Array, opened: Array, names: Iterable[Hashable]) -> Array:
    """For each document in turn, the row with the most room of the kind that it needs. `sizes` has a
    column for each limit. At least `opened` rows are open for each document."""
    room = np.tile(capacity[:, None].astype(float), len(sizes) + int(opened.max()))
    needs = sizes[:, :, None].astype(float)
    weights = sizes / capacity.astype(float) ** 2
    # Whole numbers, whose sums are exact, so that every machine breaks a tie in the same way.
    weights = np.ceil(weights * (2.0**40 / len(capacity)))
    rows_of: dict[Hashable, list[int]] = defaultdict(list)
    homes = []
    count = 1
    for need, weight, least, name in zip(needs, weights, opened.tolist(), names):
        count = max(count, least)
        rows = room[:, :count]
        scores = weight @ rows
        scores *= np.logical_and.reduce(rows >= need)
        if name is not None:
            scores[rows_of[name]] = 0
        row = int(scores.argmax())
        if not scores[row]:
            row = count
            count += 1
        if name is not None:
            rows_of[name].append(row)
        room[:, row : row + 1] -= need
        homes.append(row)
    return np.array(homes, np.int64)


def best_fit(lengths: Array, capacity: int) -> tuple[Array, Array]:
    "Document numbers grouped by packed row, and where each row's group starts."
    documents = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    homes = fullest_rows(lengths[documents], capacity, repeat(None))
    return documents[homes.argsort(kind="stable")], np.cumsum([0, *np.bincount(homes)])
