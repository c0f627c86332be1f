"""The base class of datasets, which the layers below `datasets` must recognise."""

from __future__ import annotations

from typing import Any


class Indexable:
    "`jdl.Dataset` without the methods of chains."

    batched: bool = False  # Set to True if `__getitem__` takes an array of rows and returns a batch

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")


def count_rows(column: Any) -> int:
    "The length of a column. Zarr and SciPy arrays have no `len`."
    shape: Any = getattr(column, "shape", ())
    return int(shape[0]) if len(shape) else len(column)


def common_length(lengths: dict[Any, int]) -> int:
    "The one length that all columns have."
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"A dataset needs one or more arrays of the same length, but the lengths are {lengths}."
        )
    return next(iter(lengths.values()))
