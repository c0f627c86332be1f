"""Place documents in rows of one capacity, longest first."""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

from jax_dataloader._base.checks import Array


def best_fit(lengths: Array, capacity: int) -> tuple[Array, Array]:
    "Document numbers grouped by packed row, and where each row's group starts."
    documents = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    gaps: list[int] = []  # the distinct amounts of room left, in order
    rows_with: dict[int, list[int]] = {}
    homes = []
    count = 0
    for length in lengths[documents].tolist():
        i = bisect_left(gaps, length)
        if i == len(gaps):
            gap = capacity
            row = count
            count = count + 1
        else:
            gap = gaps[i]
            row = rows_with[gap].pop()
            if not rows_with[gap]:
                del gaps[i], rows_with[gap]
        homes.append(row)
        if gap - length not in rows_with:
            insort(gaps, gap - length)
        rows_with.setdefault(gap - length, []).append(row)
    home = np.array(homes, np.int64)
    return documents[home.argsort(kind="stable")], np.cumsum([0, *np.bincount(home)])
