"""The rows of a source, passed through a function.

A `Step` is a function that can be put on top of any source. On a stream it is put on each block,
and runs only when that block is read, which is on a worker. The step says which field the function
gets, if not the whole row, and `calls.py` has the three ways in which it is called.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit, current_draws
from jax_dataloader._base.naming import FileRows, Rows, name_keys
from jax_dataloader._base.tasks import Shared
from jax_dataloader._base.transform import Transform
from jax_dataloader._columns.columns import Column, convert, focus, unstack, with_root
from jax_dataloader._columns.joining import take_rows
from jax_dataloader._columns.tree import is_array, is_list
from jax_dataloader._sources.base import Chunks, Piece, Reader, Source, Want
from jax_dataloader._sources.held import Columns
from jax_dataloader._sources.joined import without_types
from jax_dataloader._sources.samples import BatchReader
from jax_dataloader._sources.traits import Code, Traits
from jax_dataloader._sources.views import Wrapper
from jax_dataloader._sources.visits import fresh_visit
from jax_dataloader._steps.calls import batch_reader, call_on_samples, call_transform


class Step(Shared):
    "A function, and its place in a chain of datasets, on which its draws depend."

    runs_code = True

    def __init__(
        self,
        fn: Callable[[Any], Any],
        batched: bool,
        name: str,
        place: int,
        field: str | None = None,
    ) -> None:
        self.fn = fn
        self.batched = batched
        self.field = field
        self.purpose = (name, place)
        self.transform = fn if isinstance(fn, Transform) else None
        self.by_sample = not (batched or self.transform)
        self.replaces_rows = field is None and not self.transform  # no column is passed on
        self.batches = BatchReader(
            "A batched map must return as many rows as it got, {count}, but {field} {found}. "
            "To drop rows, use filter."
        )

    def __call__(self, source: Source) -> Source:
        return Mapped(source, self)

    def stacked(self, before: bool) -> bool:
        "The trait of that name after this step."
        return self.batched if self.replaces_rows else before

    def layouts(self, before: list[Any]) -> list[Any]:
        "From the layouts that a mixture's batches conform to, those of the fields that it passes on."
        return [] if self.field is None else without_types(before, [self.field])

    def traits(self, before: Traits) -> Traits:
        after = replace(before, pure=False, rereadable=False, stacked=self.stacked(before.stacked))
        if self.transform:
            return after
        code: Code = "row" if self.by_sample and before.code in (None, "row") else "steps"
        if self.replaces_rows:
            lists = before.lists_after_a_function
            return replace(after, code=code, columnar=self.batched, lists=lists)
        return replace(after, code=code)

    def run(self, fn: Callable[[Any], Any], data: Any, rows: Array, visit: Visit | None) -> Any:
        "`fn` of a batch, or of each of a list of samples."
        if visit is None:
            if current_draws.get():  # another dataset's __getitem__ is asking
                return fn(data) if self.batched else [fn(sample) for sample in data]
            visit = fresh_visit(rows)
        if self.batched:
            return visit.call(fn, data, *self.purpose)
        return visit.call_each(fn, data, *self.purpose)


def _is_arrays(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(is_array(x) and x.ndim for x in value)


class Mapped(Wrapper):
    "The view that a step makes. Merging and extracting pass through it."

    def __init__(self, inner: Source, step: Step) -> None:
        super().__init__(inner)
        self.step = step
        self.traits = step.traits(inner.traits)
        if inner.traits.filler:
            self.traits = replace(self.traits, filler=step(inner.traits.filler))

    def layouts(self) -> list[Any]:
        return []

    def lengths(self, field: str, rows: Array) -> Array | None:
        return None

    def narrowed(self, names: frozenset[str]) -> Source:
        field = self.step.field
        if field is None:
            return self
        inner = self.inner.narrowed(names | with_root(field))
        return self if inner is self.inner else self.step(inner)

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

        def scan(chunk: int, skip: int, size: int) -> Iterator[Piece]:
            return ((self.step(source), rows) for source, rows in inner.scan(chunk, skip, size))

        return inner._replace(scan=scan, conform=list)

    def reader(self, want: Want) -> Reader:
        step = self.step
        if step.replaces_rows and step.batched:
            return batch_reader(step, self.inner, want)
        if step.replaces_rows:
            return self._row_reader(want)
        if step.field and want.only and not want.only & with_root(step.field):
            return self._reader_without_field(step.field, want)
        return self._field_reader(want)

    def _row_reader(self, want: Want) -> Reader:
        read = self.inner.reader(Want("samples", private=True))

        def reader(rows: Array, visit: Visit | None) -> Any:
            samples = call_on_samples(self.step, read(rows, visit), rows, visit, want)
            if want.form == "samples":
                return samples
            named = rows if visit is None else visit.rows
            return convert(Column(samples, named, lists=self.traits.lists), want.form)

        return reader

    def _inner_want(self, want: Want) -> Want:
        "What to read, so that the function gets its field and the other fields are as wanted."
        field = self.step.field or ""
        # What is wanted of the field itself, the function's result decides.
        exact = frozenset(name for name in want.exact if not f"{name}.".startswith(f"{field}."))
        only = want.only | with_root(field) if want.only and field else frozenset()
        want = want._replace(exact=exact, raw=want.raw - {field}, only=only)
        if self.step.by_sample:
            return want.unstacked()._replace(exact=exact | {field})
        if self.step.transform:
            return want._replace(
                form="columns", raw=want.raw | {field, *self.step.transform.fields}
            )
        return want._replace(form="columns", unconverted=want.as_given)

    def _field_reader(self, want: Want) -> Reader:
        read = self.inner.reader(self._inner_want(want))
        field = self.step.field

        def reader(rows: Array, visit: Visit | None) -> Any:
            data = read(rows, visit)
            if self.step.by_sample and want.form == "samples":
                data = Column(data, rows)
            if visit is None and not current_draws.get():
                visit = fresh_visit(rows)
            if visit is not None:
                visit = visit._replace(rows=self._named(rows, visit.rows, data))
            if want.form == "samples" and isinstance(data, Column):  # their structures may differ
                found = [focus(sample, field) for sample in data.values]
                values = Column([value for value, _ in found], rows, lists="values")
                results = unstack(self._call(values, rows, visit, want))
                return [put(result) for (_, put), result in zip(found, results)]
            values, put = focus(data, field)
            return convert(put(self._call(values, rows, visit, want)), want.form)

        return reader

    def _reader_without_field(self, field: str, want: Want) -> Reader:
        "The function isn't called. One row is read with its field, so that a mistyped name shows."
        with_field = self.inner.reader(self._inner_want(want))
        without = self.inner.reader(want)
        checked = False

        def reader(rows: Array, visit: Visit | None) -> Any:
            nonlocal checked
            if not checked and len(rows):
                first = with_field(rows[:1], visit and visit.select(slice(1)))
                focus(Column(first) if is_list(first) else first, field)
                checked = True
            return without(rows, visit)

        return reader

    def _named(self, rows: Array, given: Rows | None, data: object) -> Rows:
        "The rows for an error, with their files and the keys that a tar file's samples have."
        if isinstance(given, FileRows):
            named = given
        else:
            named = FileRows(rows if given is None else given, rows, self.inner.where)

        def where(place: int) -> tuple[str, str] | None:
            found = named.where(int(named.addresses[place]))
            key = name_keys(unstack(take_rows(data, np.array([place]))))
            return found and (found[0], found[1] + key)

        return FileRows(named.index, np.arange(len(rows)), where)

    def _call(self, values: Any, rows: Array, visit: Visit | None, want: Want) -> Any:
        "From the field's columns to the result's."
        step = self.step
        if step.transform:
            return call_transform(step.transform, step.purpose, values, rows, visit)
        if step.batched:
            read = batch_reader(step, Columns(values, len(rows)), want._replace(form="columns"))
            return read(np.arange(len(rows)), visit)
        given = unstack(values)
        results = call_on_samples(step, given, rows, visit, want)
        # Several arrays that are made of one value, such as views of an image, are like a tuple.
        views = all(map(_is_arrays, results)) and not any(map(is_list, given))
        return Column(results, rows, lists="structure" if views else "values")
