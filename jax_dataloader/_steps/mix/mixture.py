"""Deal draws to sources that are read in order: files, streams, and filtered or packed data.

Each source has a cursor. For a block, the dealer names each draw's source; every cursor gives as
many rows as its source got draws, and the rows are put in the draws' order. For A C B A, that is two
rows of A and one each of B and C.
"""

from __future__ import annotations

import operator
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.runs import group_by
from jax_dataloader._base.tasks import Lane
from jax_dataloader._columns.joining import distinct_layouts
from jax_dataloader._steps.mix.dealing import Dealer, Schedule
from jax_dataloader._streams.base import Blocks, Run, Stream, StreamTraits
from jax_dataloader._streams.block import ORIGIN, Block
from jax_dataloader._streams.cursor import Cursor, Mark

_DEALT = 4096  # draws that are dealt at a time


def describe_mixture(parts: list[str]) -> str:
    text = "; ".join(parts)
    return (
        f"a mixture of [{text}]"
        if len(text) < 400
        else f"a mixture of {len(parts)}, #{zlib.crc32(text.encode()):08x}"
    )


def weights_so_far(schedule: Schedule, nested: Mapping[int, Any], count: int, lane: Lane) -> int:
    "The digest of a schedule's stages so far, and of those of the mixtures inside it, by number."
    counts = Dealer(schedule, lane).counts(count) if nested else []
    inner = [each.weights_so_far(counts[number], lane) for number, each in nested.items()]
    return zlib.crc32(repr(inner).encode(), schedule.digest(count, lane))


def mixture_period(schedule: Schedule, periods: Sequence[int | None]) -> int | None:
    "A number of draws within which every row of every source that is still drawn comes."
    used = [(period, share) for period, share in zip(periods, schedule.shares[-1]) if share]
    if any(period is None for period, _ in used):
        return None
    return schedule.firsts[-1] + max(int((cast(int, period) + 8) / share) for period, share in used)


class MixtureCheckpoint(TypedDict):
    count: int  # the draws before the block
    sources: dict[str, Mark]  # by number, of those that aren't counted


class Mixture(Stream):
    "Rows of endless streams, dealt by a schedule."

    def __init__(self, sources: list[Stream], schedule: Schedule) -> None:
        self.sources = sources
        self.schedule = schedule
        each = [source.traits for source in sources]
        self.traits = StreamTraits(
            endless=True,
            mixed=True,
            counted=all(traits.counted for traits in each),
            stacked=all(traits.stacked for traits in each),
            indexed=any(traits.indexed for traits in each),
            runs_code=any(traits.runs_code for traits in each),
            examples=next((traits.examples for traits in each if traits.examples), None),
        )
        self.nested = {
            i: source for i, source in enumerate(sources) if source.weights_so_far(0, Lane())
        }

    def describe(self) -> str:
        return describe_mixture([source.describe() for source in self.sources])

    def weights_so_far(self, count: int, lane: Lane) -> int:
        return weights_so_far(self.schedule, self.nested, count, lane)

    @property
    def period(self) -> int | None:
        return mixture_period(self.schedule, [source.period for source in self.sources])

    def _branch(self, run: Run, i: int) -> Run:
        source = self.traits.recipe.sources[i] if self.traits.recipe else None
        branch = run.branch("source", source.number if source else i)
        seed = run.seed if source and source.ordered else branch.seed
        return branch._replace(seed=seed, origin=i if run.origin is None else run.origin)

    def _cursors(self, run: Run, dealer: Dealer, at: MixtureCheckpoint) -> dict[int, Cursor]:
        "By number, for each source that is ever drawn."
        counts = dealer.counts(at["count"])
        if recipe := self.traits.recipe:
            offsets = recipe.offsets(run.epoch, run.lane, at["count"])
            counts = list(map(operator.add, counts, offsets))
        cursors = {}
        for i, count in enumerate(counts):
            if self.schedule.shares[:, i].any():
                mark = at["sources"].get(str(i)) or Mark(count=count)
                cursors[i] = cursor = Cursor(self.sources[i], self._branch(run, i), 64, mark)
                cursor.take(count - cursor.count)  # after a change, it was saved a block earlier
        return cursors

    def open(self, run: Run, size: int, state: Any) -> Blocks:
        at = state
        if self.traits.counted or state is None:
            at = MixtureCheckpoint(count=state or 0, sources={})
        dealer = Dealer(self.schedule, run.lane)
        cursors = self._cursors(run, dealer, at)
        # Every batch must have the same types, so each source shows its own now.
        layouts = [each for c in cursors.values() if c.has_rows() for each in c.block.layouts()]
        layouts = distinct_layouts(layouts)
        marks = at["sources"] | {str(i): c.mark() for i, c in cursors.items() if not c.counted}

        # A saved block comes again as it was, though the batch size may have changed.
        first_size = run.block_size if at["sources"] else 0
        for start, dealt in _dealt_blocks(dealer, at["count"], size, first_size):
            checkpoint = MixtureCheckpoint(count=start, sources=marks)
            groups = group_by(dealt)
            pieces = [cursors[i].take(len(picks)).tagged(ORIGIN, i) for i, picks in groups]
            order = np.concatenate([picks for _, picks in groups]).argsort()
            block = Block.join(pieces).take(order)
            block.conform = layouts if len(layouts) > 1 else []
            marks = marks | {str(i): cursors[i].mark() for i, _ in groups if str(i) in marks}
            yield block, checkpoint


def _dealt_blocks(
    dealer: Dealer, start: int, size: int, first_size: int
) -> Iterator[tuple[int, Array]]:
    "Each block's first draw, and its draws' sources. Blocks end at the multiples of `size`."
    end = start + first_size if first_size else (start // size + 1) * size
    while True:
        first = start
        stop = (end // size + max(1, _DEALT // size)) * size
        dealt, _ = dealer.deal(np.arange(first, stop))
        while start < stop:
            yield start, dealt[start - first : end - first]
            start = end
            end = (end // size + 1) * size
