"""Read the rows that can be read, for `on_error="skip"`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Failure, attempt, is_damage, portable
from jax_dataloader._base.naming import Rows, name_files
from jax_dataloader._columns.columns import Column, convert, stack
from jax_dataloader._columns.joining import join_columns, take_rows
from jax_dataloader._columns.tree import leaves
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.traits import Files, Traits
from jax_dataloader._sources.views import join_reads


class SkippedRow(NamedTuple):
    source: int | None  # its number in a mixture
    row: int  # -1 if it has no number
    place: tuple[int, int] | None  # its epoch and position, which tell such rows apart


Skipped: TypeAlias = dict[SkippedRow, str]  # the error of each


class Unreadable(Source):
    "Stands for the rows of a chunk that can't be decoded. Reading any of them raises the error."

    def __init__(self, error: Exception, size: int, traits: Traits) -> None:
        vars(error)["of_chunk"] = True
        self.error = error
        self.origin = error.__traceback__
        self.size = size
        self.traits = replace(traits, pure=False, files=Files())

    def __reduce__(self) -> tuple[object, ...]:
        return Unreadable, (portable(self.error), self.size, self.traits)

    def reader(self, want: Want) -> Reader:
        def reader(rows: Array, visit: Visit | None) -> NoReturn:
            raise self.error.with_traceback(self.origin)

        return reader


class OfChunk(str):
    "The error of a skipped row, where it is that of its whole chunk, and so is told only once."


def one_by_one(fn: Callable[[Array], object], count: int) -> Iterator[tuple[Array, Any]]:
    "To find the rows that are to blame: each row's place, and `fn` of it or its `Failure`."
    for place in np.arange(count)[:, None]:
        yield place, attempt(fn, place)


def _describe_failure(failure: Failure, rows: Rows | None) -> str:
    if not is_damage(failure.error):
        failure.throw()
    if "of_chunk" in vars(failure.error):
        return OfChunk(repr(failure.error))
    return f"{failure.error!r}{name_files(rows)}"


def _read_singly(
    read: Callable[[Array], Any], visit: Visit, count: int
) -> tuple[list[Any], dict[int, str]]:
    pieces = []
    skipped = {}
    for place, outcome in one_by_one(read, count):
        if type(outcome) is Failure:
            skipped[int(place[0])] = _describe_failure(outcome, visit.select(place).rows)
        else:
            pieces.append(outcome)
    return pieces, skipped


def read_skipping(
    source: Source,
    want: Want,
    rows: Array,
    visit: Visit,
    refill: bool = False,  # Append copies of the rows that were read, one for each that wasn't
) -> tuple[Any, Array, dict[int, str]]:
    "The data, the places in `rows` that it comes from, and the error of each other place."
    # Rows that can't be stacked together are not unreadable, so stacking comes last.
    read = source.reader(want.unstacked())
    together = source.traits.columnar or source.traits.code != "row"
    if together:
        whole = attempt(lambda _: read(rows, visit), None)
        if type(whole) is not Failure:
            return stack(whole) if want.form == "batch" else whole, np.arange(len(rows)), {}
        if not is_damage(whole.error):
            whole.throw()

    def read_some(places: Array) -> Any:
        return read(rows[places], visit.select(places))

    pieces, skipped = _read_singly(read_some, visit, len(rows))
    kept = np.delete(np.arange(len(rows)), list(skipped))
    if together and not skipped:  # no single row is to blame
        whole.throw()
    if not len(kept):
        return None, kept, skipped
    if together:
        pieces = [read_some(kept)]
    columns = Column(join_reads(pieces, want)) if want.form == "samples" else join_columns(pieces)
    set_rows(columns, visit.select(kept).rows)
    if refill and skipped:
        columns = take_rows(columns, np.arange(len(rows)) % len(kept), copy=True)
    return convert(columns, want.form), kept, skipped


def set_rows(columns: object, rows: Rows | None) -> None:
    "Say which rows some joined columns hold, so that a failure to stack them names the right ones."
    for leaf, _ in leaves(columns):
        if isinstance(leaf, Column):
            leaf.rows = rows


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
