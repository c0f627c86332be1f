"""Read the rows that can be read, for `on_error="skip"`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Failure, attempt, is_damage, portable
from jax_dataloader._base.naming import name_files
from jax_dataloader._columns.columns import Column, convert, stack
from jax_dataloader._columns.joining import join_columns, take_rows
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.views import join_reads


class SkippedRow(NamedTuple):
    source: int | None  # its number in a mixture
    row: int  # -1 if it has no number
    place: tuple[int, int] | None  # its epoch and position, which tell such rows apart


Skipped: TypeAlias = dict[SkippedRow, str]  # the error of each


class Unreadable(Source):
    "Stands for the rows of a chunk that can't be decoded. Reading any of them raises the error."

    def __init__(self, error: Exception, size: int, columnar: bool) -> None:
        vars(error)["of_chunk"] = True
        self.error, self.size, self.columnar, self.origin = (
            error,
            size,
            columnar,
            error.__traceback__,
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Unreadable, (portable(self.error), self.size, self.columnar)

    def reader(self, want: Want) -> Reader:
        def reader(rows: Array, visit: Visit | None) -> NoReturn:
            raise self.error.with_traceback(self.origin)

        return reader


class OfChunk(str):
    "The error of a skipped row, where it is that of its whole chunk, and so is told only once."


def read_skipping(
    source: Source,
    want: Want,
    rows: Array,
    visit: Visit,
    refill: bool = False,  # Append copies of the rows that were read, one for each that wasn't
) -> tuple[Any, Array, dict[int, str]]:
    "The data, the places in `rows` that it comes from, and the error of each other place."
    # Rows that can't be stacked together are not unreadable, so stacking comes last.
    read = source.reader(want._replace(form="columns") if want.form == "batch" else want)
    one_by_one = not source.columnar and source.code == "row"
    pieces, kept, skipped = [], [], {}
    if not one_by_one:
        whole = attempt(lambda _: read(rows, visit), None)
        if type(whole) is not Failure:
            return stack(whole) if want.form == "batch" else whole, np.arange(len(rows)), {}
        if not is_damage(whole.error):
            whole.throw()
    for i in range(len(rows)):
        try:
            pieces.append(read(rows[i : i + 1], visit.select(slice(i, i + 1))))
            kept.append(i)
        except Exception as error:
            if not is_damage(error):
                raise
            where = name_files(visit.select(slice(i, i + 1)).rows)
            skipped[i] = OfChunk(repr(error)) if "of_chunk" in vars(error) else f"{error!r}{where}"
    picks = np.array(kept, np.int64)
    if not one_by_one and not skipped:  # no single row is to blame
        whole.throw()
    if not one_by_one and kept:
        pieces = [read(rows[picks], visit.select(picks))]
    if not (refill and skipped and kept):
        return join_reads(pieces, want) if kept else None, picks, skipped
    columns = Column(join_reads(pieces, want)) if want.form == "samples" else join_columns(pieces)
    copies = take_rows(columns, np.arange(len(rows)) % len(kept), copy=True)
    return convert(copies, want.form), picks, skipped


def identify(
    errors: Mapping[int, str], visit: Visit, index: Array, origin: Array | None
) -> Skipped:
    "From errors by their place in a batch to errors by row."
    skipped = {}
    for place, error in errors.items():
        source = None if origin is None else int(origin[place])
        row = int(index[place])
        unnumbered = (visit.epoch, int(visit.positions[place])) if row < 0 else None
        skipped[SkippedRow(source, row, unnumbered)] = error
    return skipped


class SkipLog:
    "The rows that a loader has skipped. Each gets one warning, and a chunk's rows share one."

    def __init__(self) -> None:
        self.numbers: dict[SkippedRow, int] = {}
        self.unnumbered = 0
        self.chunk_errors: set[str] = set()

    def rows(self) -> list[int | tuple[int, int]]:
        "As `loader.skipped` lists them."
        return [n if row.source is None else (row.source, n) for row, n in self.numbers.items()]

    def add(self, skipped: Skipped, refilled: bool = False) -> None:
        for row, error in skipped.items():
            if row in self.numbers:
                continue
            if row.place:
                self.unnumbered += 1
            self.numbers[row] = -self.unnumbered if row.place else row.row
            if error not in self.chunk_errors:
                self._warn(row, error, refilled)

    def _warn(self, row: SkippedRow, error: str, refilled: bool) -> None:
        what = "Skipped a row" if row.place else f"Skipped row {row.row}"
        if row.source is not None:
            what += f" of source {row.source}"
        if isinstance(error, OfChunk):
            self.chunk_errors.add(error)
            what = "Skipping the rows of a chunk"
        message = f"{what}, which raised {error}."
        if refilled:
            message += " A copy of another row takes its place; with_info=True masks that."
        warnings.warn(f"{message} See loader.skipped.", stacklevel=2)
