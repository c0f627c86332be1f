"""Refuse episodes that depend on whether `p10` comes before `p2`, as it does in a listing."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._sources.origins import Origins

_BLOCK = 2**20


def _first_rows(origins: Origins, starts: Array) -> Array:
    "Of each run of rows that lie in one file."
    size = origins.source.size
    firsts = [np.zeros(1, np.int64)]
    for start in range(0, size, _BLOCK):
        rows = np.arange(start, min(start + _BLOCK + 1, size))
        files = starts.searchsorted(origins.places(rows), "right")
        firsts.append(rows[1:][np.diff(files) != 0])
    return np.concatenate(firsts)


def _joins(order: Array, heads: Array, tails: Array) -> set[tuple[int, int]]:
    "The neighbours in `order` of which the second goes on with the episode of the first."
    return {(a, b) for a, b in pairwise(order.tolist()) if tails[a] == heads[b]}


def check_file_order(origins: Origins, bounds: Array, episodes: Array, gather: bool) -> None:
    "The rows from each of `bounds` to the next are of one of `episodes`."
    starts, shifts = origins.numeric_shifts()
    if not shifts.any():
        return
    firsts = _first_rows(origins, starts)
    if gather:
        firsts = np.union1d(firsts, bounds[:-1])
    lasts = np.append(firsts[1:], bounds[-1]) - 1
    heads, tails = (episodes[bounds.searchsorted(rows, "right") - 1] for rows in (firsts, lasts))
    listed = origins.places(firsts)
    numeric = listed + shifts[starts.searchsorted(listed, "right") - 1]
    if gather:
        as_text, as_numbers = np.lexsort((listed, heads)), np.lexsort((numeric, heads))
        differ = not np.array_equal(as_text, as_numbers)
    else:
        as_text, as_numbers = listed.argsort(), numeric.argsort()
        differ = _joins(as_text, heads, tails) != _joins(as_numbers, heads, tails)
    if differ:
        at = np.argmax(as_text != as_numbers)
        names = origins.source.file_names(firsts[[as_text[at], as_numbers[at]]], True)
        example = "" if names is None else f", so {names[0]} comes before {names[1]}"
        raise ValueError(
            f"Windows would run from one file into the next, but the files are sorted as text{example}. "
            "Pass FileDataset order='numeric' to sort them by their numbers, or a list of the files "
            "in the order that is meant. A folder of media takes that as metadata={'file_name': ...}."
        )
