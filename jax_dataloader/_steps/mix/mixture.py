"""Deal draws to sources that are read in order: files, streams, and filtered or packed data."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from jax_dataloader._base.tasks import Lane
from jax_dataloader._columns.joining import distinct_layouts
from jax_dataloader._sources.joined import group_by
from jax_dataloader._steps.mix.dealing import Dealer, Schedule
from jax_dataloader._streams.base import Blocks, Cursor, Run, Stream
from jax_dataloader._streams.block import ORIGIN, Block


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


class Mixture(Stream):
    "Rows of endless streams, dealt by a schedule."

    endless = mixed = True

    def __init__(self, sources: list[Stream], schedule: Schedule) -> None:
        self.sources, self.schedule = sources, schedule
        self.examples = next((source.examples for source in sources if source.examples), None)
        self.counted, self.columnar = (
            all(s.counted for s in sources),
            all(s.columnar for s in sources),
        )
        self.indexed, self.runs_code = (
            any(s.indexed for s in sources),
            any(s.runs_code for s in sources),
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
        source = self.recipe.sources[i] if self.recipe else None
        branch = run.branch("source", source.number if source else i)
        seed = run.seed if source and source.ordered else branch.seed
        return branch._replace(seed=seed, origin=i if run.origin is None else run.origin)

    def open(self, run: Run, size: int, state: Any) -> Blocks:
        at: Any = {"count": state, "sources": {}} if self.counted else state
        start, saved = (at["count"], at["sources"]) if at else (0, dict[str, Any]())
        dealer, cursors = Dealer(self.schedule, run.lane), {}
        offsets = (
            self.recipe.offsets(run.epoch, run.lane, start) if self.recipe else itertools.repeat(0)
        )
        for i, count in enumerate(map(operator.add, dealer.counts(start), offsets)):
            if self.schedule.shares[:, i].any():
                position = saved.get(str(i)) or {"count": count}
                cursors[i] = Cursor(self.sources[i], self._branch(run, i), 64, position)
                cursors[i].take(
                    count - cursors[i].count
                )  # after a change, it was saved a block earlier
        # Every batch must have the same types, so each source shows its own now.
        conform = distinct_layouts(
            each for c in cursors.values() if c.has_rows() for each in c.block.layouts()
        )
        positions = saved | {
            str(i): c.position() for i, c in cursors.items() if not c.stream.counted
        }
        # A saved block comes again as it was, though the batch size may have changed.
        end = start + run.block_size if saved and run.block_size else start - start % size + size
        while True:
            stop = end - end % size + size * max(1, 4096 // size)
            dealt, first = dealer.deal(np.arange(start, stop))[0], start
            while start < stop:
                checkpoint, groups = (
                    {"count": start, "sources": positions},
                    group_by(dealt[start - first : end - first]),
                )
                block = Block.join(
                    [cursors[i].take(len(picks)).tagged(ORIGIN, i) for i, picks in groups]
                )
                block = block.take(np.concatenate([picks for _, picks in groups]).argsort())
                block.conform = conform if len(conform) > 1 else []
                moved = {str(i): cursors[i].position() for i, _ in groups if str(i) in positions}
                positions, start, end = {**positions, **moved}, end, end - end % size + size
                yield block, checkpoint
