"""Find the episodes that windows stay within, and refuse rows that may not belong together.

With `by` giving the values a, b, a, b for the rows of one table:

    gather=True    the rows 0 2 | 1 3
    gather=False   the rows 0 | 1 | 2 | 3
    neither        an error that offers both
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jax_dataloader._base.checks import Array, check_flag
from jax_dataloader._base.runs import ranges
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.file_order import check_file_order
from jax_dataloader._sources.keys import checksum_of_keys, runs_of_keys
from jax_dataloader._sources.origins import Origins

_SAMPLE = 1024  # rows


class Division(NamedTuple):
    bounds: Array | None = None  # where each episode starts, and the end; `None` for one series
    order: Array | None = None  # the rows in the order that `bounds` counts, if that is another


def _check_one_series(origins: Origins) -> None:
    if origins.spans(origins.part_starts):
        several, each = "is joined from several datasets", "by='__part__' if each is an episode, "
    elif origins.spans(origins.table_starts):
        several, each = "lies in several files", "by='__file__' if each is an episode, "
        if origins.source.file_names(np.arange(1), True) is None:  # a save's files mean nothing
            each = ""
    else:
        return
    raise ValueError(
        f"The data {several}, and a window could run from one into the next. Pass {each}by= a column "
        "that names the episodes, or by=False if they are one series."
    )


def _check_ascending(origins: Origins, division: Division) -> None:
    if origins.in_order:
        return
    rows = np.arange(origins.source.size) if division.order is None else division.order
    back = np.flatnonzero(np.diff(origins.places(rows)) <= 0) + 1
    if division.bounds is not None:
        back = np.setdiff1d(back, division.bounds)
    if len(back):
        raise ValueError(
            f"Row {rows[back[0]]:,} of the Subset doesn't come after the row before it in the data, so "
            "a window would hold shuffled rows. Split by time, as jdl.as_dataset(data)[:n] does, or by "
            "episode, with random_split(data, lengths, by=...). If this order is the right one, save "
            "the Subset, and take windows of the save."
        )


def _rows_that_may_follow_a_gap(origins: Origins, bounds: Array | None) -> Array:
    "A list may leave one anywhere in an episode, and slices only in one that runs across parts."
    bounds = np.array([0, origins.source.size]) if bounds is None else bounds
    firsts, lasts = bounds[:-1], bounds[1:] - 1
    if not origins.has_listed_rows:
        across = origins.parts(firsts) != origins.parts(lasts)
        firsts, lasts = firsts[across], lasts[across]
    return ranges(firsts + 1, lasts - firsts)


def _check_no_gaps(origins: Origins, bounds: Array | None) -> None:
    "A gap is a step within an episode that is longer than its part's shortest. Every nth row has none."
    if not (origins.has_listed_rows or origins.leaves_out_rows):
        return
    rows = _rows_that_may_follow_a_gap(origins, bounds)
    steps = origins.steps(rows)
    parts = origins.parts(rows)
    shortest = np.full(len(origins.part_starts), origins.size)
    np.minimum.at(shortest, parts, steps)
    if len(gaps := rows[steps > shortest[parts]]):
        across = "by=False" if bounds is None else "gather=True"
        raise ValueError(
            f"A Subset or slice leaves out rows before row {gaps[0]:,}, so a window would jump the gap. "
            "Pass by= a column, or a value for each row, that changes at each gap and each episode. "
            f"If windows are meant to run across gaps, pass {across}."
        )


def _flags_advice(values: Array) -> str:
    if values.dtype.kind not in "biuf" or not np.isin(values, (0, 1)).all():
        return ""
    return (
        "If it flags the last row of each episode, number the episodes with "
        "by=np.cumsum(done) - done. If it names them: "
    )


def _numbered(values: Array) -> Array:
    "For each value, where it first stands."
    if values.dtype != object:
        _, firsts, back = np.unique(values, return_index=True, return_inverse=True)
        return firsts[back]
    seen: dict[object, int] = {}
    return np.array([seen.setdefault(value, i) for i, value in enumerate(values.tolist())])


def _gathered(bounds: Array, numbers: Array) -> Division:
    "Join the runs that have the same number."
    runs = numbers.argsort(kind="stable")
    lengths = np.diff(bounds)[runs]
    ends = lengths.cumsum()
    last_of_episode = np.append(np.diff(numbers[runs]) != 0, True)
    return Division(np.append(0, ends[last_of_episode]), ranges(bounds[runs], lengths))


def _run_that_comes_back(origins: Origins, bounds: Array, numbers: Array, length: int) -> int:
    """The first run whose value an earlier run in its file or table has, or else 0. If no run is
    long enough for a window, as with a file for each day, the earlier one may lie anywhere."""
    runs = numbers.argsort(kind="stable")
    again = np.flatnonzero(np.diff(numbers[runs]) == 0)
    earlier, later = runs[again], runs[again + 1]
    if np.diff(bounds).max() >= max(length, 2):
        later = later[origins.tables(bounds[earlier + 1] - 1) == origins.tables(bounds[later])]
    return int(later.min()) if len(later) else 0


def _by_values(origins: Origins, by: object, gather: bool | None, length: int) -> Division:
    bounds, values = runs_of_keys(origins.source, by)
    numbers = _numbered(values)
    check_file_order(origins, bounds, numbers, bool(gather))
    if gather is False or (numbers == np.arange(len(numbers))).all():
        return Division(bounds)
    if gather:
        return _gathered(bounds, numbers)
    if run := _run_that_comes_back(origins, bounds, numbers, length):
        _check_ascending(origins, _gathered(bounds, numbers))
        raise ValueError(
            f"The value {values[run]!s:.60} of by comes back at row {bounds[run]:,}, after other values. "
            f"{_flags_advice(values)}"
            "Pass gather=True if all its rows are one series, as in a table that is sorted by date, "
            "or gather=False if each run of them is an episode of its own."
        )
    return Division(bounds)


def checksum_of_ends(source: Source, by: str | int, division: Division) -> int:
    "Of the values of `by` at both ends of each episode, and in an even sample of the rows."
    if division.bounds is None:
        return 0
    sample = np.arange(0, source.size, source.size // _SAMPLE + 1)
    rows = np.concatenate([division.bounds[:-1], division.bounds[1:] - 1, sample])
    return checksum_of_keys(source, by, rows if division.order is None else division.order[rows])


def check_unchanged(before: Division, now: Division) -> None:
    if not all(np.array_equal(np.asarray(old), np.asarray(new)) for old, new in zip(before, now)):
        raise ValueError(
            "The column of by has changed since the episodes were found, and now gives others. "
            "Build the WindowDataset again."
        )


def divide(source: Source, by: object, gather: bool | None, length: int) -> Division:
    "The episodes of a source, for windows that need `length` rows."
    one_series = by is None or by is False
    if gather is not None:
        gather = check_flag("gather", gather)
        if one_series:
            raise ValueError(
                "gather has no effect unless by names the episodes. Pass by, or omit it."
            )
    if not source.size:
        return Division()
    origins = Origins(source)
    division = Division() if one_series else _by_values(origins, by, gather, length)
    _check_ascending(origins, division)
    if by is None:
        _check_one_series(origins)
    if by is not False and not gather:
        _check_no_gaps(origins, division.bounds)
    if one_series:
        check_file_order(origins, np.array([0, source.size]), np.zeros(1), False)
    return division
