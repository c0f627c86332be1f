"""Read through a dataset's `__getitem__` or `__getitems__`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array, is_a, reads_like
from jax_dataloader._base.dataset import Indexable
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Misuse, add_note
from jax_dataloader._base.naming import Rows
from jax_dataloader._columns.columns import Column, convert
from jax_dataloader._columns.tree import (
    Path,
    children,
    field_name,
    is_array,
    is_list,
    rebuild,
    snapshot,
)
from jax_dataloader._sources.base import ColumnSource, Reader, Source, Want
from jax_dataloader._sources.foreign import array_column, refuse_unknown_frame
from jax_dataloader._sources.traits import Traits


def from_samples(samples: list[Any], rows: Rows | None, want: Want) -> Any:
    "A list of samples in the form that is wanted."
    return samples if want.form == "samples" else convert(Column(samples, rows), want.form)


class OwnMethods(Source):
    "A dataset that is asked for its rows at every read, so that only its length can go stale."

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.size = len(dataset)

    def resized(self) -> bool:
        return len(self.dataset) != self.size


class SampleSource(OwnMethods):
    "Anything with `__len__` and `__getitem__`."

    traits = Traits(stacked=False, columnar=False, code="row")
    takes_ints = False  # it is known to, as a row has been read

    def _row(self, index: int, convert: bool, private: bool) -> Any:
        try:
            sample = self.dataset[index]
        except (TypeError, AttributeError, IndexError, ValueError, AssertionError) as error:
            if self.takes_ints:
                raise
            if isinstance(self.dataset, Indexable):
                note = "__getitem__ got one int. If it needs an array of rows, set batched = True"
                add_note(error, f"{note} on the class.")
            elif not isinstance(error, ValueError):
                note = "If __getitem__ needs an array of rows, subclass jdl.Dataset and set"
                add_note(error, f"{note} batched = True.")
            raise
        self.takes_ints = True
        return snapshot(sample, convert, private)

    def reader(self, want: Want) -> Reader:
        read = partial(self._row, convert=not want.as_given, private=want.private)

        def reader(rows: Array, visit: Visit | None) -> Any:
            if visit is None:
                return from_samples([read(row) for row in rows.tolist()], rows, want)
            return from_samples(visit.call_each(read, rows.tolist()), visit.rows, want)

        return reader


class _GrainSource(SampleSource):
    "Grain's `MapDataset` has `None` in place of a row that its filter has dropped."

    def _row(self, index: int, convert: bool, private: bool) -> Any:
        sample = super()._row(index, convert, private)
        if sample is None:
            raise Misuse(
                f"The Grain dataset has no row {index}, as a filter has dropped it. Pass "
                "dataset.to_iter_dataset(), which passes over such rows."
            )
        return sample


class GetitemsSource(OwnMethods, ColumnSource):
    "A dataset with torch's `__getitems__`."

    traits = Traits(stacked=False, code="rows")

    def columns(self, rows: Array, want: Want) -> Column:
        samples = self.dataset.__getitems__(rows.tolist())
        if not is_list(samples) or len(samples) != len(rows):
            raise TypeError(
                f"__getitems__ must return a list of {len(rows)} samples, but gave "
                f"{samples!r:.60}. "
                "To return a whole batch, subclass jdl.Dataset and set batched = True."
            )
        return Column([snapshot(s, deep=True) for s in samples] if want.private else samples, rows)


class BatchReader:
    "Turns the batches that the user's code returns into columns."

    def __init__(self, complaint: str) -> None:
        self.complaint = complaint  # for a field with another number of rows
        self.holds_rows: dict[Path, bool] = {}

    def _is_column(self, values: list[Any], count: int, path: Path, longer: Any) -> bool:
        if len(values) != count:
            return not any(children(value) or is_array(value) for value in values)
        if not all(is_array(value) and value.shape[:1] == (count,) for value in values):
            return True
        if path not in self.holds_rows:  # `[x, y]` for two rows could be either; one more row tells
            node = longer()
            for key in path:
                node = (children(node) or {})[key]
            self.holds_rows[path] = len(node) != len(values)
        return self.holds_rows[path]

    def columns(
        self,
        node: Any,
        rows: Array,
        longer: Callable[[], Any],  # Gives the batch of these rows and one more
        path: Path = (),
    ) -> Any:
        count = len(rows)
        is_column = is_list(node) and self._is_column(node, count, path, longer)
        if (fields := None if is_column else children(node)) is not None:
            return rebuild(
                node, {k: self.columns(v, rows, longer, (*path, k)) for k, v in fields.items()}
            )
        shape: Any = (len(node),) if is_list(node) else getattr(node, "shape", ())
        if tuple(shape[:1]) != (count,):
            found = f"has {shape[0]}" if len(shape) else f"is {node!r:.60}"
            raise ValueError(
                self.complaint.format(count=count, field=field_name(path), found=found)
            )
        if isinstance(node, np.ndarray):
            return array_column(node, rows)
        return Column(node, rows, lists="values") if is_list(node) else node


class BatchedSource(OwnMethods, ColumnSource):
    "A `Dataset` with `batched = True`."

    traits = Traits(code="batch")

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.batches = BatchReader(
            "With batched = True, __getitem__ must return {count} rows for {count} indices, "
            "but {field} {found}."
        )

    def columns(self, rows: Array, want: Want) -> Any:
        batch = snapshot(self.dataset[rows.copy()], want.form != "samples", want.private)
        return self.batches.columns(batch, rows, lambda: self.dataset[np.append(rows, rows[0])])


_PLAIN_LIBRARIES = {"builtins", "collections", "array", "numpy", "pandas", "polars", "datasets"}


def indexes_plainly(dataset: object) -> bool:
    "Whether its way of indexing is that of a list, an array or a table."
    methods = {"__getitem__", "__getitems__"}
    owner = next(cls for cls in type(dataset).__mro__ if methods & vars(cls).keys())
    return owner.__module__.partition(".")[0] in _PLAIN_LIBRARIES


def uses_getitems(dataset: Any) -> bool:
    "An inherited `__getitems__` knows nothing of a subclass's `__getitem__`."
    for cls in type(dataset).__mro__:
        if "__getitems__" in vars(cls):
            return callable(cls.__dict__["__getitems__"])
        if "__getitem__" in vars(cls):
            break
    return False


def open_batched(dataset: object, opener: object) -> Source | None:
    batched = isinstance(dataset, Indexable) and dataset.batched
    arrays = reads_like(dataset, "jax_dataloader.datasets", "ArrayDataset")
    return BatchedSource(dataset) if batched and not arrays else None


def open_samples(dataset: object, opener: object) -> Source | None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        return None
    refuse_unknown_frame(dataset)
    if is_a(dataset, "grain", "MapDataset"):
        return _GrainSource(dataset)
    return GetitemsSource(dataset) if uses_getitems(dataset) else SampleSource(dataset)
