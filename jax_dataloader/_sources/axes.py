"""xarray data is joined by position. Its labels can show that the parts are laid out differently."""

from __future__ import annotations

from typing import Any

from jax_dataloader._base.checks import is_a
from jax_dataloader._columns.tree import Path, field_name, leaves
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.foreign import Stored
from jax_dataloader._sources.joined import Joined


def _labelled(source: Source) -> dict[Path, Any]:
    "A source's `DataArray`s, by field, unless a function of the user's may have aligned them."
    while source.traits.code is None and hasattr(source, "inner"):
        source = source.inner
    if isinstance(source, Joined) and source.parts:  # its own parts have been compared
        return _labelled(source.parts[0])
    if not isinstance(source, ArraySource):
        return {}
    stored = {path: leaf.values for leaf, path in leaves(source.given) if isinstance(leaf, Stored)}
    return {path: array for path, array in stored.items() if is_a(array, "xarray", "DataArray")}


def _reordering(first: Any, other: Any) -> str | None:
    "How two arrays order the same labels differently. Other labels, as of another region, pass."
    if first.dims != other.dims:
        if set(first.dims) != set(other.dims):
            return None
        return (
            f"has the dimensions {first.dims} in one dataset and {other.dims} in another. "
            f"To align them, call transpose{first.dims} on each"
        )
    for dim in first.dims[1:]:
        if dim in first.coords and dim in other.coords:
            ours = first[dim].values.ravel().tolist()
            theirs = other[dim].values.ravel().tolist()
            if ours != theirs and set(ours) == set(theirs):
                return (
                    f"has its {dim!r} coordinates in another order in one of the datasets. "
                    f"To align them, call sortby({dim!r}) on each"
                )
    return None


def check_same_axes(parts: list[Source]) -> None:
    firsts: dict[Path, Any] = {}
    for part in parts:
        for path, array in _labelled(part).items():
            first = firsts.setdefault(path, array)
            if first is not array and (found := _reordering(first, array)):
                raise ValueError(
                    f"xarray data is joined by position, but {field_name(path)} {found}. To join "
                    "them as they lie, pass each as {name: data[name].variable for name in data}."
                )
