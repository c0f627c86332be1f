"""Read arrays, and tuples, dicts and frames of columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array, is_a, reads_like
from jax_dataloader._base.dataset import Indexable, common_length, count_rows
from jax_dataloader._columns.columns import Column, unstack
from jax_dataloader._columns.gather import gatherer, mapped_file
from jax_dataloader._columns.joining import keep_fields, take_rows
from jax_dataloader._columns.tree import (
    Path,
    children,
    dotted,
    field_name,
    is_array,
    is_list,
    leaves,
    to_numpy,
    tree_map,
)
from jax_dataloader._sources.base import (
    Chunks,
    ColumnSource,
    Piece,
    Reader,
    Source,
    Want,
    chunk_length,
    even_chunks,
)
from jax_dataloader._sources.foreign import (
    ForeignColumn,
    Stored,
    array_column,
    frame_columns,
    is_arrow_column,
    is_sparse,
    known_column,
    refuse_unknown_frame,
)
from jax_dataloader._sources.held import Columns, whole
from jax_dataloader._sources.traits import Traits


def _is_plain(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and leaf.dtype.kind not in "OSUT"


def _is_column(value: Any) -> bool:
    "Whether `value` can hold one entry for each row."
    if isinstance(value, str | bytes | tuple):
        return False
    return (
        isinstance(value, Sequence)
        or is_arrow_column(value)
        or len(getattr(value, "shape", ())) > 0
    )


def _is_part(node: object) -> bool:
    "Some columns and tables are mappings or dataclasses too, and must not be walked as such."
    groups = (("xarray", "Dataset"), ("xarray", "DataTree"), ("zarr", "Group"), ("zarr", "Array"))
    return is_list(node) or is_sparse(node) or any(is_a(node, *group) for group in groups)


def _has_own_indexing(array: object) -> bool:
    "Whether a subclass of NumPy's or torch's array, from outside them, overrides `__getitem__`."
    if not (isinstance(array, np.ndarray) or is_a(array, "torch", "Tensor")):
        return False
    owner = next(cls for cls in type(array).__mro__ if "__getitem__" in vars(cls))
    return owner.__module__.partition(".")[0] not in ("numpy", "torch")


def _open_leaf(leaf: Any, path: Path) -> Any:
    if (columns := frame_columns(leaf)) is not None:
        return tree_map(_open_leaf, columns, path, _is_part)
    refuse_unknown_frame(leaf)
    if not (is_array(leaf) and leaf.ndim) and (known := known_column(leaf)) is not None:
        return known
    if not _is_column(leaf):
        raise TypeError(
            f"In the dataset, {field_name(path)} must be an array or a list with one entry for "
            f"each row, but it is a {type(leaf).__name__}: {leaf!r:.60}. Leave it out: pass a dict "
            "of only the fields that you need, such as {name: data[name] for name in names}."
        )
    return leaf if is_array(leaf) and not _has_own_indexing(leaf) else ForeignColumn(leaf)


def _length(leaf: object) -> int:
    return count_rows(leaf.values if isinstance(leaf, ForeignColumn) else leaf)


def _take(leaf: Any, rows: Array, private: bool = False) -> Any:
    if isinstance(leaf, ForeignColumn):
        return leaf.take(rows, private)
    if leaf.dtype.kind == "O":
        return ForeignColumn(leaf).take(rows, private)
    return gatherer(leaf, 0)(rows, 0) if _is_plain(leaf) else array_column(leaf[rows], rows)


def tree_reader(tree: object, take: Callable[[Any], Callable[[Array, int], Array]]) -> Reader:
    """Reads each leaf of a tree with `take(leaf)`. A small batch takes microseconds, so the usual
    layouts skip the tree walk."""
    found = [leaf for leaf, _ in leaves(tree)]
    takes = list(map(take, found))
    fields = children(tree)
    flat = fields is not None and all(children(field) is None for field in fields.values())
    if fields is None:
        return lambda rows, _: takes[0](rows, 0)
    if flat and type(tree) is tuple:
        if len(tree) == 2:
            first, second = takes
            return lambda rows, _: (first(rows, 0), second(rows, 0))
        return lambda rows, _: tuple([each(rows, 0) for each in takes])
    if flat and type(tree) is dict:
        named = list(zip(tree, takes))
        return lambda rows, _: {name: each(rows, 0) for name, each in named}
    by_leaf = dict(zip(map(id, found), takes))
    return lambda rows, _: tree_map(lambda leaf, _: by_leaf[id(leaf)](rows, 0), tree)


class ArraySource(ColumnSource):
    "A tree whose leaves each have one entry for each row."

    def __init__(self, tree: Any, stacked: bool = True) -> None:
        self.given = tree_map(_open_leaf, tree, is_leaf=_is_part)
        self.leaves = [leaf for leaf, _ in leaves(self.given)]
        lengths = {dotted(path): _length(leaf) for leaf, path in leaves(self.given)}
        self.size = common_length(lengths)
        if any(is_a(leaf, "jax", "Array") for leaf in self.leaves):
            # These may never need to leave their device, so they aren't converted yet.
            pure = all(_is_plain(leaf) or is_a(leaf, "jax", "Array") for leaf in self.leaves)
        else:
            pure = all(_is_plain(leaf) for leaf, _ in leaves(self.tree))
        self.traits = Traits(stacked=stacked, pure=pure)

    @cached_property
    def row_bytes(self) -> int:
        if not self.traits.pure:
            return 0
        arrays = [leaf if is_a(leaf, "jax", "Array") else to_numpy(leaf) for leaf in self.leaves]
        return int(sum(array.nbytes for array in arrays)) // max(self.size, 1)

    @cached_property
    def tree(self) -> Any:
        "The columns, with NumPy arrays in place of other libraries' tensors."
        return tree_map(lambda leaf, _: to_numpy(leaf) if is_array(leaf) else leaf, self.given)

    @property
    def arrays(self) -> Any:
        return self.tree if self.traits.pure else None

    def resized(self) -> bool:
        return any(_length(leaf) != self.size for leaf in self.leaves)

    def columns(self, rows: Array, want: Want) -> Any:
        tree = keep_fields(self.tree, want.only)
        return tree_map(lambda leaf, _: _take(leaf, rows, want.private), tree)

    def samples(self, rows: Array, want: Want) -> list[Any]:
        def take(leaf: Any, _: Path) -> Any:
            if isinstance(leaf, ForeignColumn):
                return leaf.exact(rows, want.private)
            if is_a(leaf, "tensorflow", "Tensor"):
                return Column([leaf[i] for i in rows.tolist()])
            is_numpy = isinstance(leaf, np.ndarray)
            return _take(to_numpy(leaf), rows, want.private) if is_numpy else leaf[rows]

        return unstack(tree_map(take, self.given))

    def reader(self, want: Want) -> Reader:
        if not self.traits.pure or want.form == "samples":
            return super().reader(want)
        return tree_reader(
            keep_fields(self.tree, want.only), partial(gatherer, batch_size=want.batch_size)
        )

    def layouts(self) -> list[Any]:
        if (
            self.traits.pure
            or not self.size
            or not all(isinstance(x, np.ndarray | Stored) for x in self.leaves)
        ):
            return super().layouts()
        return [take_rows(self.columns(np.arange(1), Want()), np.arange(0))]

    def chunks(self) -> Chunks | None:
        stored = [leaf for leaf in self.leaves if isinstance(leaf, Stored)]
        arrays = [leaf for leaf in self.leaves if isinstance(leaf, np.ndarray)]
        if stored:  # the widest column's chunks matter most
            widest = max(stored, key=lambda leaf: math.prod(leaf.values.shape))
            length = widest.chunk_rows() or self._rows_in_megabyte([x.values for x in stored])
            return even_chunks(self, length, self._scan)
        if any(mapped_file(array) is not None for array in arrays):
            return even_chunks(self, self._rows_in_megabyte(arrays))
        return None

    def _rows_in_megabyte(self, arrays: list[Any]) -> int:
        row_bytes = sum(array.dtype.itemsize * math.prod(array.shape[1:]) for array in arrays)
        return chunk_length(self.size, (1 << 20) // max(row_bytes, 1))

    def _scan(self, start: int, stop: int, size: int) -> Iterator[Piece]:
        "A stored chunk is decoded whole, so it is read whole."

        def read(leaf: Any, _: Path) -> Any:
            if isinstance(leaf, Stored):
                return array_column(leaf.read(slice(start, stop)))
            return _take(leaf, np.arange(start, stop))

        yield whole(Columns(tree_map(read, self.tree), stop - start))


def _refuse_unclear_tuple(dataset: tuple[Any, ...]) -> None:
    if len(dataset) > 1 and all(is_list(part) and len(part) == len(dataset[0]) for part in dataset):
        raise TypeError(
            "A tuple of lists could hold columns or samples. "
            "Pass jdl.ArrayDataset(*dataset) for columns, or list(dataset) for samples."
        )
    for part in dataset:
        if isinstance(part, Indexable) or is_a(part, "torch.utils.data", "Dataset"):
            raise TypeError(
                f"The dataset is a tuple that holds a {type(part).__name__}. To read datasets one "
                "after another, pass jdl.ConcatDataset(dataset)."
            )


def _holds_columns(dataset: tuple[Any, ...]) -> bool:
    "A tuple of columns, as opposed to a tuple of samples."
    _refuse_unclear_tuple(dataset)
    if any(_is_column(part) and not is_list(part) for part in dataset):
        return True  # a part that is no column is then refused by name
    parts = [leaf for leaf, _ in leaves(dataset, is_leaf=_is_part)]
    columns = all(_is_column(part) or frame_columns(part) is not None for part in parts)
    return columns and not all(map(is_list, parts))


def open_arrays(dataset: Any, opener: object) -> Source | None:
    if reads_like(dataset, "jax_dataloader.datasets", "ArrayDataset"):
        return ArraySource(dataset.arrays)
    if reads_like(dataset, "torch.utils.data", "TensorDataset"):
        return ArraySource(tuple(dataset.tensors))
    if isinstance(dataset, tuple):
        return ArraySource(dataset) if _holds_columns(dataset) else None
    if is_array(dataset) or isinstance(dataset, Mapping) or frame_columns(dataset) is not None:
        return ArraySource(dataset)
    if known_column(dataset) is None:
        return None
    # On its own, a column that can be indexed is a dataset of samples, as any such object is.
    sparse = hasattr(dataset, "nnz")
    return ArraySource(dataset, stacked=sparse or is_a(dataset, "pandas", "Series"))
