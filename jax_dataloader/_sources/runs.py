"""h5py reads a slice quickly, and a list of rows slowly. Windows are runs of rows, so each is read
as a slice.
"""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, is_a
from jax_dataloader._columns.tree import Path, leaves, tree_map
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Reader, Source
from jax_dataloader._sources.foreign import Stored
from jax_dataloader._sources.joined import Joined
from jax_dataloader._sources.views import Selected


def _fields(source: Source) -> dict[Path, Any] | None:
    "A source's arrays, if they all hold numbers, and are h5py's or NumPy's."
    if not isinstance(source, ArraySource):
        return None
    found = {
        path: leaf.values if isinstance(leaf, Stored) else leaf
        for leaf, path in leaves(source.tree)
    }
    known = all(type(x) is np.ndarray or is_a(x, "h5py", "Dataset") for x in found.values())
    return found if known and all(x.dtype.kind in "biufc" for x in found.values()) else None


def run_reader(source: Source) -> Reader | None:
    "A reader of columns, if the source is HDF5 data of one layout, or several such end to end, or a part of that."
    if type(source) is Selected:
        read = run_reader(source.inner)
        select = source.select
        return read and (lambda rows, visit: read(select(rows), visit))
    parts = source.parts if isinstance(source, Joined) else [source]
    if source.traits.pure or None in (found := list(map(_fields, parts))):
        return None
    each = cast("list[dict[Path, Any]]", found)
    layouts = {frozenset((path, x.dtype, x.shape[1:]) for path, x in f.items()) for f in each}
    if len(layouts) > 1:
        return None
    firsts = np.cumsum([0, *(part.size for part in parts)])
    tree = cast(ArraySource, parts[0]).tree

    def columns(rows: Array) -> Any:
        distinct, back = np.unique(rows, return_inverse=True)
        part = firsts.searchsorted(distinct, "right") - 1
        distinct -= firsts[part]
        starts = np.flatnonzero(
            (np.diff(distinct, prepend=-2) != 1) | (np.diff(part, prepend=-1) != 0)
        )
        lows = distinct[starts]
        slices = map(slice, lows.tolist(), (lows + np.diff(starts, append=len(distinct))).tolist())
        runs = list(zip([each[i] for i in part[starts].tolist()], slices))
        return tree_map(
            lambda _, path: np.concatenate([at[path][run] for at, run in runs]).take(back, 0), tree
        )

    return lambda rows, visit: visit.call(columns, rows) if visit else columns(rows)
