"""Find each row's bucket, on the workers, reading no more than that takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Misuse
from jax_dataloader._base.naming import name_rows
from jax_dataloader._columns.columns import Ragged, find_field, unstack, with_root
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import whole
from jax_dataloader._steps.filter import BlockWork, Kept
from jax_dataloader._steps.map import Mapped, Step


def _length(value: Any) -> Any:
    return len(value) if getattr(value, "ndim", hasattr(value, "__len__")) else value


def _field_lengths(columns: object, name: str) -> Any:
    field = find_field(columns, name)
    if isinstance(field, Ragged):
        return field.lengths
    if isinstance(field, np.ndarray):
        return field if field.ndim == 1 else np.full(len(field), field.shape[1])
    return list(map(_length, unstack(field)))


class Measure(BlockWork):
    "`by` is a field's name, or the step of a function of the row."

    def __init__(self, by: str | Step, boundaries: Sequence[float]) -> None:
        self.by = by
        self.boundaries = boundaries

    def _split(self, source: Source) -> tuple[Source, list[Step]]:
        "The source under the maps of other fields, and those maps, which can wait for the batch."
        later: list[Step] = []
        while isinstance(self.by, str) and isinstance(source, Mapped) and source.step.field:
            if with_root(source.step.field) & with_root(self.by):
                break
            later.insert(0, source.step)
            source = source.inner
        return source, later

    def _lengths(
        self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]
    ) -> tuple[Any, Array]:
        if isinstance(self.by, Step):
            samples, read = self.read(source, Want("samples", private=True), rows, visit, skipped)
            return self.by.run(self.by.fn, samples or [], rows[read], visit.select(read)), read
        want = Want("columns", only=with_root(self.by))
        columns, read = self.read(source, want, rows, visit, skipped)
        try:
            return _field_lengths(columns, self.by) if len(read) else [], read
        except ValueError:  # the error should list all the fields
            find_field(source.reader(Want("columns"))(rows[read], visit.select(read)), self.by)
            raise

    def _buckets(self, lengths: Any, places: Array, visit: Visit, skipped: dict[int, str]) -> Array:
        "The number of each row's bucket, or of none for a row that is skipped."
        numbers = np.asarray(lengths)
        if numbers.ndim != 1 or numbers.dtype.kind not in "iuf":
            raise Misuse(f"lengths must give one number for each row, but gave {lengths[0]!r:.60}.")
        buckets = np.searchsorted(self.boundaries, numbers)
        for i in np.flatnonzero(buckets == len(self.boundaries)).tolist():
            error = ValueError(
                f"The length of {name_rows(visit.select(places[[i]]).rows)} is {numbers[i]}, but "
                f"boundaries end at {self.boundaries[-1]}. Add a boundary, or filter or cut long rows."
            )
            if not self.skip:
                raise error
            skipped[int(places[i])] = repr(error)
        return buckets

    def process(self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]) -> Kept:
        source, later = self._split(source)
        runs_code = source.traits.code or (isinstance(source, Mapped) and source.step.transform)
        held = None
        if runs_code:  # its results are kept, so that it runs once
            held, read = self.hold(source, rows, visit, skipped)
            if held is None:
                return Kept(read)
            lengths, _ = self._lengths(*whole(held), visit.select(read), {})
        else:
            lengths, read = self._lengths(source, rows, visit, skipped)
        buckets = self._buckets(lengths, read, visit, skipped)
        fits = np.flatnonzero(buckets < len(self.boundaries))
        if held is not None:
            held = held.extract(fits)[0]
            for step in later:
                held = step(held)
        return Kept(read[fits], held, buckets[fits])
