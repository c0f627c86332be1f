"""Read pandas, polars, Arrow, h5py, Zarr, xarray and SciPy columns a batch at a time.

Each is known by its exact way of indexing. A subclass that overrides `__getitem__`, like any other
column, is read one `int` at a time.
"""

from __future__ import annotations

import math
import sys
import zlib
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array, is_a, reads_like
from jax_dataloader._base.dataset import Indexable
from jax_dataloader._columns.columns import Column
from jax_dataloader._columns.dtypes import native_dtype
from jax_dataloader._columns.tree import snapshot
from jax_dataloader._sources.arrow import ArrowSource, holds_objects, null_paths, polars_to_arrow
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.huggingface import open_column


def array_column(values: Array, rows: Array | None = None) -> Any:
    "A NumPy array as a leaf of columns: itself, unless it holds strings or objects."
    if values.dtype.kind not in "OSUT":
        return values
    if values.dtype.kind == "O":
        return Column([snapshot(value) for value in values], rows, lists="values")
    return Column(values.tolist(), rows, as_list=True)


class ForeignColumn:
    "A column that is not a NumPy array."

    def __init__(self, values: Any) -> None:
        self.values = values

    def take(self, rows: Array, private: bool = False) -> Any:
        "The rows as a leaf of columns."
        values = [snapshot(self.values[i], deep=private) for i in rows.tolist()]
        return Column(values, rows, lists="values")

    def exact(self, rows: Array, private: bool) -> Any:
        "The same, holding what `column[i]` gives."
        return self.take(rows, private)


class _Nullable(ForeignColumn):
    "A pandas column that NumPy has no dtype for."

    def __init__(self, series: Any) -> None:
        self.values = series.array
        self.has_nulls = series.hasnans
        in_arrow = is_a(self.values, "pandas", "arrays.ArrowExtensionArray")
        self.chunks = self.values.__arrow_array__() if in_arrow else None

    def _pick(self, rows: Array) -> Any:
        "pandas' own `take` would first join all the chunks of an Arrow column."
        if self.chunks is None or self.chunks.num_chunks == 1:
            return self.values.take(rows)
        picked = [self.chunks[i] for i in rows.tolist()]
        return self.values.dtype.__from_arrow__(
            sys.modules["pyarrow"].array(picked, self.chunks.type)
        )

    def take(self, rows: Array, private: bool = False) -> Column:
        values = self._pick(rows).to_numpy(dtype=object, na_value=None).tolist()
        return Column(values, rows, self.has_nulls, "values")


class _Categorical(ForeignColumn):
    "pandas' own conversion would take whole numbers beside a null through float64."

    def __init__(self, series: Any) -> None:
        self.values = series.array
        self.has_nulls = series.hasnans
        self.by_code = [*self.values.categories.to_numpy(dtype=object), None]  # a null's code is -1

    def take(self, rows: Array, private: bool = False) -> Column:
        values = [self.by_code[code] for code in self.values.codes[rows].tolist()]
        return Column(values, rows, self.has_nulls, "values")


class _SparseSeries(ForeignColumn):
    "A sparse pandas column of numbers, with no nulls."

    def take(self, rows: Array, private: bool = False) -> Array:
        return np.asarray(self.values.take(rows), self.values.dtype.subtype)


class _OneColumn(ForeignColumn):
    "A column that is read as a table of its own."

    def __init__(self, values: Any, source: Source) -> None:
        self.values = values
        self.source = source

    def take(self, rows: Array, private: bool = False) -> Any:
        (leaf,) = self.source.reader(Want("columns"))(rows, None).values()
        return leaf

    def exact(self, rows: Array, private: bool) -> Any:
        samples = self.source.reader(Want("samples"))(rows, None)
        return Column([value for sample in samples for value in sample.values()])


class Stored(ForeignColumn):
    "An array that is read on demand, best in increasing order."

    def __init__(self, values: Any) -> None:
        self.values = values
        dtype = values.dtype
        self.swapped = isinstance(dtype, np.dtype) and native_dtype(dtype) != dtype

    def read(self, rows: Array | slice) -> Array:
        "The rows, with numbers in the machine's byte order."
        values = self._read(rows)
        return values.astype(native_dtype(values.dtype)) if self.swapped else values

    def _read(self, rows: Array | slice) -> Array:
        return np.asarray(self.values[rows])

    def take(self, rows: Array, private: bool = False) -> Any:
        distinct, places = np.unique(rows, return_inverse=True)
        first = int(distinct[0])
        last = int(distinct[-1])
        run = last - first + 1 == len(distinct)
        return array_column(self.read(slice(first, last + 1) if run else distinct)[places], rows)

    def chunk_rows(self) -> int | None:
        "The rows in a chunk of its storage, if it has chunks."
        return int(self.values.chunks[0]) if self.values.chunks else None


class _Hdf5(Stored):
    "h5py decodes under one lock. So chunks of whole rows with plain gzip are decoded here, in threads."

    @cached_property
    def _plain_gzip(self) -> bool:
        data = self.values
        filters = data.id.get_create_plist().get_nfilters()
        whole_rows = data.chunks and data.chunks[1:] == data.shape[1:]
        exact = data.dtype.kind in "iuf" and data.id.get_type() == sys.modules[
            "h5py"
        ].h5t.py_create(data.dtype)
        plain = data.compression == "gzip" and filters == 1 + data.shuffle and whole_rows and exact
        # Asking h5py for a chunk that was never written corrupts its memory.
        with sys.modules["h5py"]._objects.phil:
            return bool(plain and data.id.get_num_chunks() == -(-len(data) // data.chunks[0]))

    def _read(self, rows: Array | slice) -> Array:
        data = self.values
        if isinstance(rows, slice) and data.file.mode == "r" and self._plain_gzip:
            first = rows.start - rows.start % data.chunks[0]
            with sys.modules["h5py"]._objects.phil:  # the lock that h5py's other calls take
                skipped, packed = data.id.read_direct_chunk((first, *[0] * (data.ndim - 1)))
            with suppress(zlib.error):  # h5py has the better message
                if rows.stop <= first + data.chunks[0] and not skipped:
                    size = math.prod(data.chunks) * data.dtype.itemsize
                    raw = np.frombuffer(zlib.decompress(packed, bufsize=size), np.uint8)
                    raw = raw.reshape(data.dtype.itemsize, -1).T.ravel() if data.shuffle else raw
                    chunk: Array = raw.view(data.dtype).reshape(data.chunks)
                    return chunk[rows.start - first : rows.stop - first]
        return super()._read(rows)


class _Zarr(Stored):
    def _read(self, rows: Array | slice) -> Array:
        return np.asarray(self.values.oindex[rows])


class _Xarray(Stored):
    def _read(self, rows: Array | slice) -> Array:
        return np.array(self.values.variable[rows].values)

    def exact(self, rows: Array, private: bool) -> Any:
        return Column([self.values[i].copy() for i in rows.tolist()])

    def chunk_rows(self) -> int | None:
        encoding = self.values.encoding
        if size := encoding.get("preferred_chunks", {}).get(self.values.dims[0]):
            return int(np.max(size))  # by name, which still holds after a transpose
        sizes = encoding.get("chunks") or encoding.get("chunksizes")
        return int(sizes[0]) if sizes else None


class _Sparse(ForeignColumn):
    def __init__(self, matrix: Any) -> None:
        self.values = matrix.tocsr()  # the other formats can't pick rows, or only slowly

    def take(self, rows: Array, private: bool = False) -> Any:
        return self.values[rows].toarray()


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    if sparse is None or not sparse.issparse(value):
        return False
    library = next(c for c in type(value).__mro__ if c.__module__.startswith("scipy."))
    return getattr(type(value), "__getitem__", None) is getattr(library, "__getitem__", None)


def _from_pandas(series: Any) -> Any:
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy()
    dtype = getattr(series.dtype, "numpy_dtype", None)
    if dtype is not None and dtype.kind in "biuf" and not series.hasnans:
        return series.to_numpy(dtype)
    values = series.array
    if is_a(values, "pandas", "Categorical"):
        if values.categories.dtype.kind in "biuf" and not series.hasnans:
            return values.categories.to_numpy()[values.codes]
        return _Categorical(series)
    sparse = is_a(values, "pandas", "arrays.SparseArray")
    if sparse and values.dtype.kind in "biuf" and not series.hasnans:
        return _SparseSeries(values)
    if is_a(values, "pandas", "arrays.ArrowExtensionArray"):
        chunks = values.__arrow_array__()
        if chunks.type.num_fields and any(map(_has_inner_nulls, chunks.chunks)):
            return _arrow_column(values, chunks)
    return _Nullable(series)


def _has_inner_nulls(chunk: Any) -> bool:
    "pandas would turn the whole numbers beside them into floats."
    is_struct = sys.modules["pyarrow"].types.is_struct(chunk.type)
    return bool(null_paths(chunk if is_struct else chunk.drop_null()))


def _arrow_column(value: Any, arrow: Any) -> ForeignColumn:
    return _OneColumn(value, ArrowSource(sys.modules["pyarrow"].table({"values": arrow})))


_STORED = {("h5py", "Dataset"): _Hdf5, ("zarr", "Array"): _Zarr, ("xarray", "DataArray"): _Xarray}


def is_arrow_column(value: object) -> bool:
    return is_a(value, "pyarrow", "Array") or is_a(value, "pyarrow", "ChunkedArray")


def known_column(value: Any) -> Any:
    "A NumPy array or a `ForeignColumn`, if the type of `value` says how to read many rows at once."
    if is_a(value, "pandas", "Series"):
        return _from_pandas(value)
    if is_a(value, "polars", "Series") and holds_objects(value):
        return ForeignColumn(value)
    if is_sparse(value):
        return _Sparse(value)
    for (module, name), kind in _STORED.items():
        if reads_like(value, module, name) and value.shape:
            return kind(value)
    arrow = polars_to_arrow(value) if is_a(value, "polars", "Series") else value
    if is_arrow_column(arrow):
        return _arrow_column(value, arrow)
    source = open_column(value)
    return None if source is None else _OneColumn(value, source)


def frame_columns(value: Any) -> dict[Any, Any] | None:
    "The columns by name, if `value` is a table or group that can't be walked as a plain mapping."
    if is_a(value, "pandas", "DataFrame"):
        if value.columns.has_duplicates:
            repeated = list(value.columns[value.columns.duplicated()])
            raise ValueError(f"The DataFrame has several columns named {repeated}. Rename them.")
        return dict(value.items())
    if is_a(value, "polars", "DataFrame"):
        return dict(value.to_dict())
    if is_a(value, "pyarrow", "Table") or is_a(value, "pyarrow", "RecordBatch"):
        return dict(zip(value.column_names, value.columns))
    if is_a(value, "zarr", "Group"):
        return {name: value[name] for name in sorted(value.keys())}
    if is_a(value, "xarray", "Dataset"):
        firsts = {name: variable.dims[:1] for name, variable in value.items()}
        if len(set(firsts.values())) > 1:
            raise ValueError(
                "The variables of the xarray.Dataset must share their first dimension, but they "
                f"start with {firsts}. Select those that have it, and call transpose(dim, ...)."
            )
        return dict(value.items())
    return None


def refuse_unknown_frame(value: object) -> None:
    "A table's `[i]` is seldom its row `i`, so one of an unknown type is not indexed."
    kind = type(value)
    table = hasattr(kind, "columns") and (hasattr(kind, "dtypes") or hasattr(kind, "__dataframe__"))
    own = isinstance(value, Indexable) or is_a(value, "torch.utils.data", "Dataset")
    if (table and not own) or is_a(value, "xarray", "DataTree"):
        raise TypeError(
            f"A {kind.__module__}.{kind.__qualname__} can't be read by rows. Convert it to a dict "
            "of arrays, a pandas or polars DataFrame, or an Arrow table."
        )
