"""The rows of a source, passed through a function.

A `Step` is a function that can be put on top of any source. On a stream it is put on each block,
and runs only when that block is read, which is on a worker.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit, current_draws
from jax_dataloader._base.tasks import Shared
from jax_dataloader._columns.columns import Column, Ragged, convert, stack, transpose, unstack
from jax_dataloader._columns.ragged import as_ragged
from jax_dataloader._columns.tree import Path, leaves, snapshot, tree_map
from jax_dataloader._sources.base import Chunks, Piece, Reader, Source, Want
from jax_dataloader._sources.samples import BatchReader, from_samples
from jax_dataloader._sources.views import Wrapper
from jax_dataloader.random import fresh_seed, get_config


class Step(Shared):
    "A user's function, and its place in a chain of datasets."

    def __init__(self, fn: Callable[[Any], Any], batched: bool, name: str, place: int) -> None:
        self.fn, self.batched, self.purpose = fn, batched, (name, place)
        self.batches = BatchReader(
            "A batched map must return as many rows as it got, {count}, but {field} {found}. "
            "To drop rows, use filter."
        )

    def __call__(self, source: Source) -> Source:
        return (MappedBatches if self.batched else MappedRows)(source, self)

    def columnar(self, before: bool) -> bool:
        "Whether data is columnar after this step, given whether it was before."
        return self.batched

    def run(self, fn: Callable[[Any], Any], data: Any, rows: Array, visit: Visit | None) -> Any:
        "`fn` of a batch, or of each of a list of samples."
        if visit is None:
            if current_draws.get():  # another dataset's __getitem__ is asking
                return fn(data) if self.batched else [fn(sample) for sample in data]
            visit = fresh_visit(rows)
        return (visit.call if self.batched else visit.call_each)(fn, data, *self.purpose)


def first_visit(rows: Array) -> Visit:
    "For measuring rows outside a loader, which must give the same result on every host."
    return Visit(get_config().global_seed, 0, rows, rows)


def fresh_visit(rows: Array) -> Visit:
    "For the user's own reads outside a loader, each of which draws anew."
    return Visit(fresh_seed(), 0, rows, rows)


class Mapped(Wrapper):
    "The view that a step makes. Merging and extracting pass through it."

    rereadable = False

    def __init__(self, inner: Source, step: Any) -> None:
        super().__init__(inner)
        self.step, self.pure, self.lists = step, False, "structure"

    def layouts(self) -> list[Any]:
        return []

    @property
    def kind(self) -> Hashable:
        return id(self.step), self.inner.kind

    def merge(self, alike: list[Any]) -> tuple[Source, list[int]]:
        inner, starts = self.inner.merge([source.inner for source in alike])
        return self.step(inner), starts

    def extract(self, rows: Array) -> Piece:
        inner, rows = self.inner.extract(rows)
        return self if inner is self.inner else self.step(inner), rows

    def chunks(self) -> Chunks | None:
        if (inner := self.inner.chunks()) is None:
            return None
        return inner._replace(
            scan=lambda *at: ((self.step(s), rows) for s, rows in inner.scan(*at)), conform=list
        )


class MappedRows(Mapped):
    "A function of each sample."

    def __init__(self, inner: Source, step: Step) -> None:
        super().__init__(inner, step)
        self.columnar, self.code = False, "row" if inner.code in (None, "row") else "steps"

    def reader(self, want: Want) -> Reader:
        read, step = self.inner.reader(Want("samples", private=True)), self.step
        exact = want.as_given

        def mapped(sample: Any) -> Any:
            if (result := step.fn(sample)) is None:
                raise TypeError(
                    "map's function returned None. Return the sample; to drop rows, use filter."
                )
            return snapshot(result, not exact, want.private)

        def reader(rows: Array, visit: Visit | None) -> Any:
            samples = step.run(mapped, read(rows, visit), rows, visit)
            return from_samples(samples, rows if visit is None else visit.rows, want)

        return reader


def _own_arrays(batch: Any, given: object, count: int) -> Any:
    """A flat batch of numeric arrays, with a copy of each that the function may keep. `None` for
    any other batch."""
    kind = type(batch)
    flat = kind is tuple or kind is dict
    arrays = batch.values() if kind is dict else batch if flat else (batch,)
    inputs = given.values() if type(given) is dict else given if type(given) is tuple else (given,)
    owned = []
    for array in arrays:
        if (
            type(array) is not np.ndarray
            or array.shape[:1] != (count,)
            or array.dtype.kind in "OSUT"
        ):
            return None
        for each in inputs:
            if each is array:
                break
        else:
            array = array.copy()
        owned.append(array)
    return (tuple(owned) if kind is tuple else dict(zip(batch, owned))) if flat else owned[0]


def _keep_lists(columns: Any, given: object) -> Any:
    "A field that was a list in every batch before the function stays one after it."
    before = {path: leaf for leaf, path in leaves(given)}

    def keep(leaf: Any, path: Path) -> Any:
        was = before.get(path)
        if isinstance(leaf, Column) and isinstance(was, Ragged):
            return as_ragged(leaf, path) or leaf
        if isinstance(leaf, Column) and isinstance(was, Column):
            same = was.as_list and set(map(type, leaf.values)) == set(map(type, was.values))
            return Column(
                leaf.values, leaf.rows, same, "values" if was.lists == "structure" else was.lists
            )
        return leaf

    return tree_map(keep, columns)


class MappedBatches(Mapped):
    "A function of the stacked batch."

    def __init__(self, inner: Source, step: Step) -> None:
        super().__init__(inner, step)
        self.columnar, self.code = True, "steps"

    def reader(self, want: Want) -> Reader:
        read = self.inner.reader(Want("columns", batch_size=want.batch_size, private=True))
        step, fn, form = self.step, self.step.fn, want.form
        stacked = self.inner.arrays is not None  # its columns are the batch

        def longer(rows: Array, visit: Visit | None) -> Any:
            picks = np.append(np.arange(len(rows)), 0)
            visit = visit and visit.select(picks)
            return step.run(fn, stack(read(rows[picks], visit)), rows[picks], visit)

        def reader(rows: Array, visit: Visit | None) -> Any:
            columns = read(rows, visit)
            given = columns if stacked else stack(columns)
            # The function may put other arrays into the dict that it gets.
            batch = step.run(fn, given.copy() if type(given) is dict else given, rows, visit)
            if (arrays := _own_arrays(batch, given, len(rows))) is not None:
                return unstack(arrays) if form == "samples" else arrays
            batch = snapshot(batch, True, want.private)
            mapped = step.batches.columns(batch, rows, partial(longer, rows, visit))
            return convert(mapped if stacked else _keep_lists(mapped, transpose(columns)), form)

        return reader
