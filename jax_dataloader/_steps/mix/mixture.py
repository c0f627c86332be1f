"""Deal draws to sources that are read in order: files, streams, and filtered or packed data.

Each source has a cursor. For a block, the dealer names each draw's source; every cursor gives as
many rows as its source got draws, and the rows are put in the draws' order. For A C B A, that is two
rows of A and one each of B and C.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, TypedDict, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.marks import Mark
from jax_dataloader._base.permute import hash_seed
from jax_dataloader._base.runs import group_by
from jax_dataloader._base.tasks import Lane
from jax_dataloader._columns.joining import distinct_layouts
from jax_dataloader._sources.traits import first_given
from jax_dataloader._steps.mix.dealing import Dealer
from jax_dataloader._steps.mix.lists import KEEP_LISTS, lists_differ
from jax_dataloader._steps.mix.recipe import Recipe
from jax_dataloader._streams.base import (
    Blocks,
    Remixing,
    Run,
    Stream,
    StreamTraits,
    without_maps,
)
from jax_dataloader._streams.block import ORIGIN, POSITION, Block
from jax_dataloader._streams.cursor import Cursor, cannot_resume
from jax_dataloader._streams.groups import parted
from jax_dataloader._streams.ordered import Ordered
from jax_dataloader._streams.schedule import Schedule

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


def _mixed_traits(sources: list[Stream], schedule: Schedule) -> StreamTraits:
    each = [source.traits for source in sources]
    drawn = compress(each, np.any(schedule.shares, axis=0).tolist())
    return StreamTraits(
        endless=True,
        mixed=True,
        counted=all(traits.counted for traits in each),
        stacked=all(traits.stacked for traits in each),
        indexed=any(traits.indexed for traits in each),
        runs_code=any(traits.runs_code for traits in each),
        together=any(traits.together for traits in each),
        one_lane=any(traits.one_lane for traits in each),
        presplit=all(traits.presplit for traits in each),
        can_skip=any(traits.can_skip for traits in each),
        uses_buffer=any(traits.uses_buffer for traits in each),
        filler=first_given(traits.filler for traits in drawn),
        examples=next((traits.examples for traits in each if traits.examples), None),
    )


def _remixed_source(source: Stream, saved: Mark | None, count: int, remix: Remixing) -> Mark:
    "The new mark of a source that has given `count` rows."
    mark = saved or Mark(count=count)
    inner = without_maps(source)
    if isinstance(inner, Mixture) and remix.changes(inner):
        mark = {**mark, "count": count}
    return source.remixed(mark, remix)


def _layouts_of(cursors: dict[int, Cursor]) -> list[Any]:
    "Every batch must have the same types, so each source shows its own before the first."
    layouts = [each for c in cursors.values() if c.has_rows() for each in c.block.layouts()]
    return distinct_layouts(layouts)


def _take_dealt(cursors: dict[int, Cursor], groups: list[tuple[int, Array]]) -> Block:
    "The next rows of the sources. `groups` has each source's number, and its places in the block."
    if groups[0][0] < 0:
        raise cannot_resume(
            "a source was removed whose rows a filter or a pack has taken in. Keep it with "
            "the weight 0, and remove it at a later restore."
        )
    pieces = [cursors[i].take(len(picks)).tagged(ORIGIN, i) for i, picks in groups]
    order = np.concatenate([picks for _, picks in groups]).argsort()
    return Block.join(pieces).take(order)


class Mixture(Stream[MixtureCheckpoint | int | None]):
    "Rows of endless streams, dealt by a schedule."

    def __init__(self, sources: list[Stream], schedule: Schedule) -> None:
        self.recipe: Recipe | None = None
        self.sources = sources
        self.schedule = schedule
        self.traits = _mixed_traits(sources, schedule)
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

    @property
    def mixing(self) -> Schedule:
        return self.schedule

    def _branch(self, run: Run, i: int) -> Run:
        source = self.recipe.sources[i] if self.recipe else None
        branch = run.branch("source", source.number if source else i)
        seed = branch.seed
        if source and source.ordered:  # it keeps the seed that it had in a mixture of indexed data
            is_order = isinstance(self.sources[i], Ordered)
            seed = run.seed if is_order else hash_seed(run.seed, "source", source.number)
        origin = i if run.origin is None else run.origin
        return branch._replace(seed=seed, origin=origin, only_source=None)

    def _counts(self, run: Run, draws: int) -> list[int]:
        "How many rows each source has given after so many draws."
        if not self.recipe:
            return Dealer(self.schedule, run.lane).counts(draws)
        counts = self.recipe.counts(run.epoch, run.lane, draws)
        return [counts.get(name, 0) for name in self.recipe.names]

    def _earlier(self, run: Run, draws: int) -> tuple[Recipe | None, int]:
        "The recipe before a change, if it still deals from this draw on, and where it stops."
        if self.recipe and self.recipe.change:
            switch = self.recipe.switch(run.epoch, run.lane)
            if switch.delayed and draws < switch.draws:
                return self.recipe.change.earlier, switch.draws
        return None, 0

    def _ordered_until(self, run: Run, draws: int) -> int:
        """The draw up to which it still is the mixture of indexed data that it was before a change.
        Such a one numbers its rows' positions by its own draws."""
        earlier, until = self._earlier(run, draws)
        return until if earlier and not earlier.change and earlier.sources[0].ordered else 0

    def _dealer(self, run: Run, first: int) -> Callable[[Array], Array]:
        "From draws to the numbers of their sources, with -1 for one that was removed."
        schedule = self.schedule
        if run.only_source is not None:
            schedule = schedule.only(run.only_source)
        dealer = Dealer(schedule, run.lane)
        earlier, until = self._earlier(run, first)
        if not (earlier and self.recipe):
            return lambda draws: dealer.deal(draws)[0]
        names = self.recipe.names
        numbers = np.array([names.index(name) if name in names else -1 for name in earlier.names])
        before = Dealer(earlier.schedule, run.lane)
        return lambda draws: np.where(
            draws < until, numbers[before.deal(draws)[0]], dealer.deal(draws)[0]
        )

    def _cursors(self, run: Run, at: MixtureCheckpoint) -> dict[int, Cursor]:
        "By number, for each source that may be drawn."
        drawn: Any = self.schedule.shares.any(0)
        if run.only_source is not None:
            drawn = np.arange(len(drawn)) == run.only_source
        earlier, _ = self._earlier(run, at["count"])
        if earlier and self.recipe:
            drawn |= np.isin(self.recipe.names, earlier.names)
        cursors = {}
        for i, count in enumerate(self._counts(run, at["count"])):
            if drawn[i]:
                mark = at["sources"].get(str(i)) or Mark(count=count)
                cursors[i] = cursor = Cursor(self.sources[i], self._branch(run, i), 64, mark)
                cursor.take(count - cursor.count)  # after a change, it was saved a block earlier
        return cursors

    def remixed(self, mark: Mark, remix: Remixing) -> Mark:
        "It starts again at the mark's own draw. Its sources' marks move to their new numbers."
        recipe = self.recipe
        earlier = recipe and recipe.change and recipe.change.earlier
        if not (recipe and earlier and remix.begin(self, mark["count"])):
            return mark
        saved = mark["token"]["sources"] if mark.get("token") else {}
        counts = earlier.counts(remix.epoch, remix.lane, mark["count"])
        marks = {}
        for i, (name, source) in enumerate(zip(recipe.names, self.sources)):
            if name in counts:
                old = saved.get(str(earlier.names.index(name)))
                new = _remixed_source(source, old, counts[name], remix)
                if new.get("token"):
                    marks[str(i)] = new
        if self.traits.counted:
            return Mark(count=mark["count"])
        checkpoint = MixtureCheckpoint(count=mark["count"], sources=marks)
        return Mark(count=mark["count"], token=checkpoint, rows=0, skip=0, check=None)

    def open(
        self, run: Run, size: int, state: MixtureCheckpoint | int | None
    ) -> Blocks[MixtureCheckpoint]:
        if self.traits.together and len(self.sources) > 1:
            raise parted("A mixture", "Mix the inputs, and call flat_map on the mixture.")
        if not isinstance(state, dict):
            state = MixtureCheckpoint(count=state or 0, sources={})
        yield from self._blocks(run, size, state)

    def _blocks(self, run: Run, size: int, at: MixtureCheckpoint) -> Blocks[MixtureCheckpoint]:
        deal = self._dealer(run, at["count"])
        cursors = self._cursors(run, at)
        ordered_until = self._ordered_until(run, at["count"])
        layouts = _layouts_of(cursors)
        must_keep_lists = lists_differ([c.block for c in cursors.values() if c.has_rows()])
        marks = at["sources"] | {str(i): c.mark() for i, c in cursors.items() if not c.counted}

        # A saved block comes again as it was, though the batch size may have changed.
        first_size = run.block_size if at["sources"] else 0
        for start, dealt in _dealt_blocks(deal, at["count"], size, first_size):
            checkpoint = MixtureCheckpoint(count=start, sources=marks)
            groups = group_by(dealt)
            block = _take_dealt(cursors, groups)
            if must_keep_lists:
                block = block.apply(KEEP_LISTS)
            if start < ordered_until:
                count = min(ordered_until - start, block.size)
                block.table[:count, POSITION] = run.positions(start, count)
            block.conform = layouts if len(layouts) > 1 else []
            marks = marks | {str(i): cursors[i].mark() for i, _ in groups if str(i) in marks}
            yield block, checkpoint


def _dealt_blocks(
    deal: Callable[[Array], Array], start: int, size: int, first_size: int
) -> Iterator[tuple[int, Array]]:
    "Each block's first draw, and its draws' sources. Blocks end at the multiples of `size`."
    end = start + first_size if first_size else (start // size + 1) * size
    while True:
        first = start
        stop = (end // size + max(1, _DEALT // size)) * size
        dealt = deal(np.arange(first, stop))
        while start < stop:
            yield start, dealt[start - first : end - first]
            start = end
            end = (end // size + 1) * size
