"""Pad rows to sizes that are fixed ahead."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np

from jax_dataloader._base.batch_facts import batch_facts
from jax_dataloader._base.checks import Array, check_widths
from jax_dataloader._base.failures import Misuse
from jax_dataloader._columns.columns import Ragged
from jax_dataloader._columns.ragged import pad, select, truncate
from jax_dataloader._columns.tree import Path, field_name

# For each axis of a row: the sizes that it may have, or `None` for the longest in the batch.
Axes: TypeAlias = tuple[tuple[int, ...] | None, ...]


class DoesNotFit(ValueError):
    "The loader names the row as its dataset does."

    def __init__(self, before: str, place: int, after: str) -> None:
        self.parts = before, after
        self.place = place
        super().__init__(self.naming(f"row {place} of the batch"))

    def naming(self, row: str) -> str:
        return row.join(self.parts)


def check_axes(name: str, axes: object) -> Axes:
    if not isinstance(axes, tuple | list) or not axes:
        raise TypeError(
            f"{name} must be a tuple with an entry for each axis, such as (100, 4), but got {axes!r}."
        )
    sizes = [[axis] if isinstance(axis, int | np.integer) else axis for axis in axes]
    return tuple(None if each is None else check_widths(name, each) for each in sizes)


def bucket_size(sizes: tuple[int, ...]) -> int | None:
    "Of a list of sizes, the one that belongs to the batch's bucket, if the list follows the buckets."
    facts = batch_facts.get()
    if facts.bucket is None:
        return None
    if len(sizes) == len(facts.boundaries):
        return sizes[facts.boundaries.index(facts.bucket)]
    return int(facts.bucket) if facts.bucket in sizes else None


def smallest_fitting(sizes: tuple[int, ...], longest: int, path: Path) -> int:
    "It is no smaller than the batch's bucket. `longest` must fit into the last."
    facts = batch_facts.get()
    least = bucket_size(sizes)
    if least and facts.all_filler:  # copies of any row, which may be cut
        return least
    size = next(size for size in sizes if size >= max(longest, least or 0))
    if facts.sharded and least and size != least:
        raise Misuse(
            f"A row of {field_name(path)} has length {longest}, but its bucket, {facts.bucket}, is "
            f"padded to {least} on every shard. Cut the rows to their listed lengths in a map, or "
            "give the buckets larger sizes."
        )
    if facts.sizes_so_far is not None and len(sizes) > 1 and size != least:
        raise _hosts_would_differ(path, f"its sizes {list(sizes)} don't follow the step's bucket")
    return size


def _hosts_would_differ(path: Path, cause: str) -> Misuse:
    return Misuse(
        f"With a device= that spans processes, every host must pad {field_name(path)} to the same "
        f"shape, but {cause}. Fix each axis with PadCollate(shapes=...), or drop the field with "
        "select_columns."
    )


def axis_lengths(ragged: Ragged) -> list[Array]:
    "For each axis of the rows, all the lengths that it has."
    levels = [ragged.lengths]
    values = ragged.values
    while isinstance(values, Ragged):
        levels.append(values.lengths)
        values = values.values
    return levels + [np.array([size]) for size in values.shape[1:]]


def check_steady(lengths: Array, axis: int, path: Path) -> None:
    "With global arrays, an axis that no rule fixes must always have one length."
    facts = batch_facts.get()
    if facts.sizes_so_far is None or facts.all_filler:
        return
    longest = int(lengths.max(initial=0))
    usual = facts.sizes_so_far.setdefault((path, axis), longest)
    if longest != usual or (lengths != usual).any():
        raise _hosts_would_differ(path, f"its axis {axis} varies")


def _refuse(ragged: Ragged, shape: Axes, path: Path) -> NoReturn:
    for place in range(len(ragged)):
        row = cast(Ragged, select(ragged, np.array([place])))
        found = tuple(int(lengths.max(initial=0)) for lengths in axis_lengths(row))
        if any(sizes and length > sizes[-1] for sizes, length in zip(shape, found)):
            break
    most = tuple(sizes and sizes[-1] for sizes in shape)
    raise DoesNotFit(
        f"Cannot pad {field_name(path)}: ",
        place,
        f" has shape {found}, but shapes allows {most}. Raise that, or crop or filter the row.",
    )


def fitted(ragged: Ragged, shape: Axes, path: Path) -> tuple[int, ...]:
    "The shape of each padded row."
    levels = axis_lengths(ragged)
    if len(levels) < len(shape):
        if levels[-1].any():
            raise Misuse(
                f"shapes gives {field_name(path)} {len(shape)} axes, but its rows have {len(levels)}."
            )
        levels += [np.zeros(1, np.int64)] * (len(shape) - len(levels))  # empty lists show no rank
    padded = []
    for axis, (lengths, sizes) in enumerate(zip_longest(levels, shape)):
        longest = int(lengths.max(initial=0))
        if sizes is None:
            check_steady(lengths, axis, path)
        elif longest > sizes[-1]:
            _refuse(ragged, shape, path)
        padded.append(longest if sizes is None else smallest_fitting(sizes, longest, path))
    return tuple(padded)


def pad_to(ragged: Ragged, value: Any, shape: tuple[int, ...], left: bool) -> Array:
    "As `pad`, to a `shape` on every axis."
    if batch_facts.get().all_filler:  # only its rows can be longer than their size
        ragged = truncate(ragged, shape[0])
    tight = pad(ragged, value, shape[0], left)
    if tight.shape[1:] == shape:
        return tight
    out = np.full((len(tight), *shape), value, tight.dtype)
    if tight.ndim == out.ndim:
        sizes = list(map(min, tight.shape, out.shape))
        kept = tuple(slice(-size or None, None) if left else slice(size) for size in sizes)
        if all(sizes):
            out[kept] = tight[kept]
    return out
