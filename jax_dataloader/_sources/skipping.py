"""Read the rows that can be read, for `on_error="skip"`."""

from __future__ import annotations

from typing import Any, NoReturn, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.columns import Column, convert, stack
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Failure, Unskippable, attempt, portable
from jax_dataloader._base.joining import join_columns, take_rows
from jax_dataloader._base.naming import name_files
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.views import join_reads

Skipped: TypeAlias = dict[int | tuple[int, int], str]  # errors by row, or by source and row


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
    one_by_one = not source.columnar and source.code != "rows"
    pieces, kept, skipped = [], [], {}
    if not one_by_one:
        whole = attempt(lambda _: read(rows, visit), None)
        if type(whole) is not Failure:
            return stack(whole) if want.form == "batch" else whole, np.arange(len(rows)), {}
        if not isinstance(whole.error, Exception) or isinstance(whole.error, Unskippable):
            whole.throw()
    for i in range(len(rows)):
        try:
            pieces.append(read(rows[i : i + 1], visit.select(slice(i, i + 1))))
            kept.append(i)
        except Unskippable:
            raise
        except Exception as error:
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


def identify(skipped: dict[int, str], index: Array, origin: Array | None) -> Skipped:
    "Errors by the user's number of their row, with that of its source in a mixture."
    if origin is None:
        return {int(index[place]): error for place, error in skipped.items()}
    return {(int(origin[place]), int(index[place])): error for place, error in skipped.items()}
