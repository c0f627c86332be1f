"""Which source reads a dataset?

Each kind has a function that returns its source, or `None` for other data. The first that answers
is used.

A source keeps what it has taken from its dataset: the columns, a table, a list of indices. It reads
their values afresh each time, so it goes stale only if one of them is replaced.
"""

from __future__ import annotations

import operator
from collections import UserDict
from collections.abc import Callable
from itertools import compress
from typing import Any

from jax_dataloader._base.checks import is_a
from jax_dataloader._columns.tree import children, is_array, to_numpy
from jax_dataloader._sources.arrays import open_arrays
from jax_dataloader._sources.arrow import open_arrow
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.foreign import is_sparse
from jax_dataloader._sources.huggingface import open_hugging_face
from jax_dataloader._sources.samples import OwnMethods, open_batched, open_samples
from jax_dataloader._sources.views import Wrapper, open_torch_subset

OPENERS: list[Callable[[Any, Any], Source | None]] = [
    open_batched,
    open_torch_subset,
    open_hugging_face,
    open_arrow,
    open_arrays,
    open_samples,
]


def open_source(dataset: Any, opener: object) -> Source | None:
    "The source of a dataset. `opener` opens the datasets inside it."
    for open_kind in OPENERS:
        if (source := open_kind(dataset, opener)) is not None:
            if not isinstance(source, Wrapper):  # a worker then gets the data only once
                source.reopen = open_source, (dataset, None)
            return source
    return None


# These replace the arrays inside them, or hand out new objects for their columns.
_NOT_COMPARABLE = (
    ("pandas", "DataFrame"),
    ("pandas", "Series"),
    ("polars", "DataFrame"),
    ("polars", "Series"),
    ("xarray", "Dataset"),
)


class _Content(bytes):
    "Of an array that a source has copied, so that it is compared by value."


def _held(value: object) -> list[object]:
    if not hasattr(value, "__class__"):  # `NpzFile.f` has none, which `isinstance` can trip over
        return [value]
    if isinstance(value, list):
        return [*value]
    if any(is_a(value, *kind) for kind in _NOT_COMPARABLE):
        return [object()]
    # Another mapping's items may have to be read from a file.
    if issubclass(type(value), tuple | dict | UserDict) and not is_sparse(value):
        fields = children(value)
    else:
        fields = None
    return [value] if fields is None else [part for each in fields.values() for part in _held(each)]


def parts_of(dataset: object, source: Source) -> list[object]:
    "The objects that a dataset's source is made from."
    if isinstance(source, OwnMethods):
        return []
    parts = _held(dataset) + _held(dict(getattr(dataset, "__dict__", {})))
    subset: Any = dataset
    if is_a(subset, "torch.utils.data", "Subset") and is_array(subset.indices):
        parts.append(_Content(to_numpy(subset.indices).tobytes()))
    return parts


def same_parts(old: list[object], new: list[object]) -> bool:
    if len(old) != len(new):
        return False
    others = compress(zip(old, new), map(operator.is_not, old, new))  # there may be a million files
    return all(type(a) is type(b) is _Content and a == b for a, b in others)
