"""Refuse episodes that depend on an order of files that nobody chose.

A listing has `p10` before `p2`, and the files that pandas or Spark append in the order of their
random names.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.runs import common_start
from jax_dataloader._sources.origins import Origins

_BLOCK = 2**20
# A UUID of version 4. Those of other versions may ascend with time.
_RANDOM_ID = re.compile(
    r"(?<![0-9a-f])[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}(?![0-9a-f])",
    re.IGNORECASE,
)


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


def _sorted_by_chance(a: Any, b: Any) -> bool:
    "Whether one listing has both files, and their paths first differ within a random id."
    if a is None or b is None or a.store is not b.store:
        return False
    at = common_start(a.path, b.path)
    return all(
        any(found.start() <= at < found.end() for found in _RANDOM_ID.finditer(file.path))
        for file in (a, b)
    )


def _refuse_random_names(files: list[Any], neighbours: Iterable[tuple[int, int]]) -> None:
    for a, b in sorted(neighbours):
        if _sorted_by_chance(files[a], files[b]):
            raise ValueError(
                "Windows would run from one file into the next, but random names say nothing of the "
                f"files' order: {files[a].relative} and {files[b].relative}. Sort the rows by time "
                "first, as pd.read_parquet(folder).sort_values([series, time]) does, or pass "
                "FileDataset a list of the files in the order that is meant. A list gives no columns "
                "of partitions, so by= then takes a value for each row in place of one."
            )


def check_file_order(origins: Origins, bounds: Array, episodes: Array, gather: bool) -> None:
    "The rows from each of `bounds` to the next are of one of `episodes`."
    starts, shifts = origins.numeric_shifts()
    named = {
        at: file for at, file in origins.listed_files().items() if _RANDOM_ID.search(file.path)
    }
    by_chance = any(_sorted_by_chance(a, b) for a, b in pairwise(named.values()))
    if not (shifts.any() or by_chance):
        return
    firsts = _first_rows(origins, starts)
    if gather:
        firsts = np.union1d(firsts, bounds[:-1])
    lasts = np.append(firsts[1:], bounds[-1]) - 1
    heads, tails = (episodes[bounds.searchsorted(rows, "right") - 1] for rows in (firsts, lasts))
    listed = origins.places(firsts)
    numbers = starts.searchsorted(listed, "right") - 1
    numeric = listed + shifts[numbers]
    if gather:
        as_text, as_numbers = np.lexsort((listed, heads)), np.lexsort((numeric, heads))
        differ = not np.array_equal(as_text, as_numbers)
    else:
        as_text, as_numbers = listed.argsort(), numeric.argsort()
        differ = _joins(as_text, heads, tails) != _joins(as_numbers, heads, tails)
    if by_chance:
        files = [named.get(start) for start in starts[numbers].tolist()]
        joins = _joins(as_text, heads, tails) | _joins(as_numbers, heads, tails)
        _refuse_random_names(files, joins)
    if differ:
        at = np.argmax(as_text != as_numbers)
        names = origins.source.file_names(firsts[[as_text[at], as_numbers[at]]], True)
        example = "" if names is None else f", so {names[0]} comes before {names[1]}"
        raise ValueError(
            f"Windows would run from one file into the next, but the files are sorted as text{example}. "
            "Pass FileDataset order='numeric' to sort them by their numbers, or a list of the files "
            "in the order that is meant. A folder of media takes that as metadata={'file_name': ...}."
        )
