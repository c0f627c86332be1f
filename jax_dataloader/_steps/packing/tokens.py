"""Rows of `inputs`, `targets`, `segment_ids` and `positions`, from documents of tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Misuse
from jax_dataloader._base.naming import name_rows
from jax_dataloader._base.runs import ranges
from jax_dataloader._codecs.text.shifting import Shift, TargetCheck
from jax_dataloader._columns.columns import Ragged, find_field, split, stack, unstack, with_root
from jax_dataloader._columns.joining import keep_fields
from jax_dataloader._columns.ragged import select
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import Columns
from jax_dataloader._steps.filter import BlockWork, Kept
from jax_dataloader._steps.packing.blame import first_gap
from jax_dataloader._steps.packing.nulls import as_without_nulls
from jax_dataloader._steps.packing.placing import Placement
from jax_dataloader._steps.packing.take_fields import name_document
from jax_dataloader._steps.packing.windows import Packer
from jax_dataloader._streams.base import Run
from jax_dataloader._streams.block import INDEX, ORIGIN, Block

_OWN_FIELDS = ("__row__", "__source__")  # that `keep` may name


class ShiftDocuments(BlockWork):
    "Gives the inputs and targets of each document that has any."

    def __init__(self, shift: Shift, limit: int | None, truncate: bool, keep: list[str]) -> None:
        self.shift = shift
        self.limit = limit
        self.truncate = truncate
        self.keep = [name for name in keep if name not in _OWN_FIELDS]
        self.fields = shift.fields | {*self.keep, *(name.partition(".")[0] for name in self.keep)}

    def _numbers(self, columns: object, name: str, limit: int | None) -> Array | Ragged:
        "A field of `keep`: a number for each document, or one for each target."
        if (along := self.shift.along(columns, name, limit)) is not None:
            return along
        values = stack(find_field(columns, name), (name,))
        if not (
            isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf"
        ):
            raise TypeError(
                f"keep takes fields with one number for each document or token, but {name!r} has "
                f"{values[0]!r:.60}. Keep '__row__', and look the field up by that."
            )
        return values

    def _check_fields(self, fields: Any, read_all: Callable[[], object]) -> None:
        "The error should list all the fields that there are, and not only those that were read."
        needed = self.keep if fields is None else ["input_ids", *self.keep]
        for name in needed:
            if with_root(name).isdisjoint(fields or ()):
                find_field(read_all(), name)

    def process(self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]) -> Kept:
        columns, read = self.read(source, Want("columns", only=self.fields), rows, visit, skipped)
        if not len(read):
            return Kept(read)
        try:
            return self._shifted(
                keep_fields(columns, self.fields), source, rows, read, visit, skipped
            )
        except (TypeError, ValueError):
            samples = unstack(columns)
            if not samples or first_gap(samples, self._needed(samples)):
                # The error should list all the fields, and not only those that were read.
                samples = unstack(source.reader(Want("columns"))(rows[read], visit.select(read)))
                if gap := first_gap(samples, self._needed(samples)):
                    place, fault = gap
                    document = name_document(visit.select(read).rows, place)
                    raise Misuse(f"A {document} {fault}") from None
            raise

    def _needed(self, samples: list[Any]) -> list[str]:
        "The fields that each of these documents must have."
        present = {name for each in samples if isinstance(each, Mapping) for name in each}
        mask = self.shift.mask_in(present)
        prompt = "prompt_length" if self.shift.mask_prompt else None
        return list(filter(None, ["input_ids", mask, prompt, *self.keep]))

    def _shifted(
        self,
        columns: Any,
        source: Source,
        rows: Array,
        read: Array,
        visit: Visit,
        skipped: dict[int, str],
    ) -> Kept:
        fields = split(columns)[1]
        self._check_fields(
            fields, lambda: source.reader(Want("columns"))(rows[read], visit.select(read))
        )
        if fields is not None:  # so that the samples are split only once
            columns = {k: as_without_nulls(v, k, source, rows) for k, v in fields.items()}
        limit = self.limit if self.truncate else None
        inputs, targets = self.shift(columns, limit)
        too_long = inputs.lengths > (self.limit or math.inf)
        for i in np.flatnonzero(too_long).tolist():
            error = ValueError(
                f"A document ({name_rows(visit.select(read[[i]]).rows)}) has {inputs.lengths[i]} "
                f"tokens, but length is {self.limit}. Raise length, or pass split=True or truncate=True."
            )
            if not self.skip:
                raise error
            skipped[int(read[i])] = repr(error)
        kept = np.flatnonzero((inputs.lengths > 0) & ~too_long)
        pair = [
            select(each, kept) if too_long.any() else Ragged(each.values, each.lengths[kept])
            for each in (inputs, targets)
        ]
        numbers = [select(self._numbers(columns, name, limit), kept) for name in self.keep]
        return Kept(read[kept], Columns((*pair, *numbers), len(kept)))


def _places(placed: Placement, lengths: Array) -> tuple[Array | slice, Array]:
    "Where the segments' tokens lie among those of the documents, and each segment's length."
    starts = (lengths.cumsum() - lengths)[placed.documents]
    if placed.parts is None:
        sizes = lengths[placed.documents]
        return ranges(starts, sizes), sizes
    firsts, sizes = placed.parts
    starts += firsts
    if (np.diff(starts) > 0).all():
        return slice(starts[0], starts[-1] + sizes[-1]), sizes
    return ranges(starts, sizes), sizes


class TokenPacker(Packer):
    def __init__(
        self,
        shift: Shift,
        length: int,
        split: bool,
        max_segments: int | None,
        keep: list[str],
        mixed: bool,  # The documents come from a mixture
    ) -> None:
        self.shift = shift
        self.lengths = (length,)
        self.split = split
        self.max_segments = max_segments
        self.keep = keep
        self.mixed = mixed
        self.padding = shift.padding | dict.fromkeys(_OWN_FIELDS, -1)
        self.targets = TargetCheck()

    def describe(self) -> str:
        return f"split={self.split}"

    def _kept(self, documents: Block, numbers: list[Any], run: Run) -> dict[str, Array | Ragged]:
        "Each field of `keep`, with a number for each document or for each token."
        table = documents.table
        origin = table[:, ORIGIN] if self.mixed else np.full(len(table), run.origin or 0)
        own = {"__row__": table[:, INDEX], "__source__": origin.astype(np.int32)}
        given = iter(numbers)
        return {name: own[name] if name in own else next(given) for name in self.keep}

    def rows(self, documents: Block, placed: Placement, run: Run) -> dict[str, Array]:
        documents.conform = []
        inputs, targets, *numbers = documents.read(Want("columns"), None)
        places, sizes = _places(placed, inputs.lengths)
        inputs, targets = (Ragged(each.values[places], sizes) for each in (inputs, targets))
        rows = self.shift.rows(inputs, targets, placed.counts, self.lengths[0])
        for name, values in self._kept(documents, numbers, run).items():
            if isinstance(values, Ragged):
                by_token = cast(Array, values.values)[places]
            else:
                by_token = values[placed.documents].repeat(sizes)
            rows[name] = np.full(rows["inputs"].shape, self.padding.get(name, 0), by_token.dtype)
            rows[name][rows["segment_ids"] > 0] = by_token
        return rows

    def check(self, rows: Mapping[str, Array], is_last: Callable[[], bool]) -> None:
        if not self.targets.passed:
            documents = int(rows["segment_ids"].max(1).sum())
            self.targets.see(documents, rows["targets"] != self.shift.ignore_index, is_last)
