"""A function of one field, or a built-in transform. The other fields are passed on as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit, current_draws
from jax_dataloader._base.failures import Failure, annotate, attempt, is_damage, unwrap
from jax_dataloader._base.naming import FileRows, Rows, name_keys, name_rows
from jax_dataloader._base.permute import hash_key, uniform
from jax_dataloader._base.transform import Transform
from jax_dataloader._columns.columns import Column, Form, convert, focus, unstack
from jax_dataloader._columns.joining import take_rows
from jax_dataloader._columns.tree import is_list, snapshot
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.held import Columns
from jax_dataloader._steps.map import Mapped, MappedBatches, Step, fresh_visit
from jax_dataloader.random import get_rng


class FieldStep(Step):
    "Without a `field`, the function is a transform of the whole row."

    def __init__(
        self, fn: Callable[[Any], Any], batched: bool, name: str, place: int, field: str | None
    ) -> None:
        super().__init__(fn, batched, name, place)
        self.field, self.transform = field, fn if isinstance(fn, Transform) else None
        self.by_sample = not (batched or self.transform)

    def __call__(self, source: Source) -> Source:
        return MappedField(source, self)

    def columnar(self, before: bool) -> bool:
        return before

    def draw(self, count: int, rows: Array, visit: Visit | None) -> Array:
        "`count` uniform numbers for each row, hashed from its position in one call."
        if not count:
            return np.empty((len(rows), 0))
        if visit is None:  # another dataset's __getitem__ is asking
            return get_rng().random((len(rows), count))
        firsts = visit.select(slice(None)).positions.astype(np.uint64) * np.uint64(count)
        key = hash_key(visit.seed, visit.epoch, *self.purpose)
        return uniform(key, firsts[:, None] + np.arange(count, dtype=np.uint64))


class MappedField(Mapped):
    "The view that a `FieldStep` makes."

    step: FieldStep

    def __init__(self, inner: Source, step: FieldStep) -> None:
        super().__init__(inner, step)
        self.lists = inner.lists
        if not step.transform:
            self.code = "row" if step.by_sample and inner.code in (None, "row") else "steps"

    def _inner_want(self, want: Want) -> Want:
        field = self.step.field or ""
        names = {field, field.partition(".")[0]}
        exact = frozenset(name for name in want.exact if not f"{name}.".startswith(f"{field}."))
        only = want.only and want.only | names if field else frozenset()
        want = want._replace(exact=exact, raw=want.raw - {field}, only=only)
        if self.step.by_sample:
            form: Form = "samples" if want.form == "samples" else "columns"
            return want._replace(form=form, exact=exact | {field})
        if self.step.transform:
            return want._replace(form="columns", raw=want.raw | {field})
        # Any name in `raw` keeps the tensors in whole samples as they are.
        raw = want.raw | {""} if want.form == "samples" else want.raw
        return want._replace(form="columns", raw=raw)

    def reader(self, want: Want) -> Reader:
        read, field = self.inner.reader(self._inner_want(want)), self.step.field
        if field and want.only and not want.only & {field, field.partition(".")[0]}:
            return self._passing_on(field, read, want)

        def reader(rows: Array, visit: Visit | None) -> Any:
            data = read(rows, visit)
            data = Column(data, rows) if self.step.by_sample and want.form == "samples" else data
            if visit is None and not current_draws.get():
                visit = fresh_visit(rows)
            visit = visit and visit._replace(rows=self._named(rows, visit.rows, data))
            if want.form == "samples" and isinstance(data, Column):  # their structures may differ
                found = [focus(sample, field) for sample in data.values]
                values = Column([value for value, _ in found], rows, lists="values")
                results = unstack(self._apply(values, rows, visit, want))
                return [put(result) for (_, put), result in zip(found, results)]
            values, put = focus(data, field)
            return convert(put(self._apply(values, rows, visit, want)), want.form)

        return reader

    def _passing_on(self, field: str, read: Reader, want: Want) -> Reader:
        "For a reader that doesn't look at the field. One row is read with it, so that a mistyped name shows."
        unchecked, without = [True], self.inner.reader(want)

        def reader(rows: Array, visit: Visit | None) -> Any:
            if unchecked and len(rows):
                first = read(rows[:1], visit and visit.select(slice(1)))
                focus(Column(first) if is_list(first) else first, field)
                unchecked.clear()
            return without(rows, visit)

        return reader

    def _named(self, rows: Array, given: Rows | None, data: object) -> Rows:
        "The rows for an error, with their files and the keys that a tar file's samples have."
        if not isinstance(given, FileRows):
            given = FileRows(rows if given is None else given, rows, self.inner.where)
        named = given

        def where(place: int) -> tuple[str, str] | None:
            found = named.where(int(named.addresses[place]))
            key = name_keys(unstack(take_rows(data, np.array([place]))))
            return found and (found[0], found[1] + key)

        return FileRows(named.index, np.arange(len(rows)), where)

    def _apply(self, values: Any, rows: Array, visit: Visit | None, want: Want) -> Any:
        step = self.step
        if step.transform:
            return self._transform(step.transform, values, rows, visit)
        if step.batched:
            batches = MappedBatches(Columns(values, len(rows)), step)
            return batches.reader(want._replace(form="columns"))(np.arange(len(rows)), visit)

        def mapped(value: Any) -> Any:
            if (result := step.fn(snapshot(value, deep=True))) is None and value is not None:
                raise TypeError("map's function returned None. Return the field's new value.")
            return snapshot(result, not want.as_given, want.private)

        return Column(step.run(mapped, unstack(values), rows, visit), rows, lists="values")

    def _transform(
        self, transform: Transform, values: object, rows: Array, visit: Visit | None
    ) -> Any:
        draws = self.step.draw(transform.draws, rows, visit)
        outcome = attempt(lambda values: transform.column(values, draws), values)
        if isinstance(outcome, Column):  # so that a failure to stack it names the right rows
            outcome.rows = cast(FileRows, visit.rows).index if visit else rows
        if type(outcome) is not Failure or not (
            is_damage(outcome.error) or isinstance(outcome.error, OSError)
        ):
            return unwrap(outcome)
        for picks in np.arange(len(rows))[:, None]:  # to find the row that is to blame
            try:
                transform.column(take_rows(values, picks), draws[picks])
            except Exception as error:
                row = name_rows(visit.select(picks).rows if visit else rows[picks])
                if type(error) is ValueError:
                    raise ValueError(f"{transform!r} failed on {row}: {error}") from error.__cause__
                raise annotate(error, f"Raised by {transform!r} on {row}.")  # noqa: B904
        outcome.throw()
