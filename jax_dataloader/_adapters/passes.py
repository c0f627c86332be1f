"""Start passes over a user's iterable, and remember what they did to it.

Many iterables change with every pass: a seeded `RandomSampler` draws on, and `tf.data` counts its
iterators. A restore must make the same passes, and a look at a batch must make none.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from jax_dataloader._adapters.base import Adapter, state_methods
from jax_dataloader._adapters.steering import Snapshots, Steering, parse_native_state
from jax_dataloader._base.checks import is_a
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.held import whole
from jax_dataloader._streams.base import Run
from jax_dataloader._streams.block import Block

_REMEMBERED = 8  # epochs that can be started again
_UNCHANGING = (list, tuple, range, np.ndarray)


def _generators(value: object) -> list[Any]:
    "The `torch.Generator` of a sampler, or of the one that it batches."
    found = [getattr(each, "generator", None) for each in (value, getattr(value, "sampler", None))]
    return [generator for generator in found if is_a(generator, "torch", "Generator")]


class Claim:
    """Whether an iterator's one pass has begun, for as long as a dataset holds this. Readers read
    ahead, so a second one would find neither the first rows nor those that come next."""

    _by_id: WeakValueDictionary[int, Claim] = WeakValueDictionary()

    def __init__(self, iterator: object) -> None:
        self.iterator = iterator  # so that its id stays its own
        self.reader: object = None

    @classmethod
    def of(cls, iterator: object) -> Claim:
        return cls._by_id.setdefault(id(iterator), cls(iterator))

    @classmethod
    def begin(cls, iterator: object, reader: object) -> None:
        claim = cls.of(iterator)
        if claim.reader not in (None, reader):
            raise RuntimeError(
                "The dataset is used up: like a generator, it can be iterated only once, and another "
                "loader or loop has begun it. To read it again, or to cut it with take and skip, "
                "pass an object whose __iter__ starts afresh, or make a new generator for each part."
            )
        claim.reader = reader


@dataclass
class Pass:
    "One pass. It keeps no iterator, so it may be kept."

    number: int
    seed: int
    epoch: int
    given_epoch: int | None  # the epoch that the iterable had, if it has one
    native_state: str | None  # its own state before the pass
    generators: list[Any]  # the states of its torch generators before the pass
    read: int = 0  # rows, or batches of a batch sampler
    finished: bool = False
    latest: Mapping[str, Any] | None = None  # the checkpoint of the last block that was read
    snapshots: Snapshots | None = None


class Passes:
    "The passes of one loader over one iterable."

    def __init__(
        self,
        adapter: Adapter,
        shared: Any = None,  # What a copy of the iterable needn't copy
        steers: bool = True,
    ) -> None:
        self.adapter = adapter
        self.iterable = adapter.iterable
        self.shared = shared
        self.steering = Steering(self.iterable if steers and not adapter.on_a_copy else None)
        self.stateful = state_methods(self.iterable) is not None and not adapter.on_a_copy
        iterator = isinstance(self.iterable, Iterator)
        self.one_shot = iterator and not hasattr(type(self.iterable).__iter__, "__code__")
        self.unchanging = adapter.on_a_copy or type(self.iterable) in _UNCHANGING
        self.name_in_claim = object()
        self.count = 0
        self.gave_items = False
        self.starts: set[int] = set()  # checksums of how its passes began, up to two that differ
        self.log: list[Pass] = []  # every pass of a sampler, and the latest of a stream
        self.peeked: tuple[Pass, list[Source], Iterator[Source]] | None = None

    def __getstate__(self) -> dict[str, object]:
        log = [dataclasses.replace(each, snapshots=None) for each in self.log]
        return {**vars(self), "log": log, "peeked": None}

    @property
    def has_memory(self) -> bool:
        "Whether a pass may depend on the passes before it."
        return not (self.unchanging or self.one_shot or self.steering.knows_epoch)

    @property
    def moved_by_reading(self) -> bool:
        "Whether a pass that is begun and left may change what the next one gives."
        return self.one_shot or self.stateful or self.has_memory

    def of_epoch(self, epoch: int) -> Pass | None:
        recent = reversed(self.log[-_REMEMBERED:])
        return next((each for each in recent if each.epoch == epoch), None)

    def _used_up(self) -> RuntimeError:
        return RuntimeError(
            f"The {self.adapter.name} is used up: like a generator, it can be iterated only once. "
            "For more epochs, pass an object whose __iter__ starts afresh, or build a new loader "
            "for each."
        )

    def _counted(self, current: Pass, sources: Iterator[Source], resumed: bool) -> Iterator[Source]:
        for source in sources:
            if not (current.read or resumed) and len(self.starts) < 2 and self.has_memory:
                self.starts = self.starts | {self.adapter.digest(Block.of(*whole(source)), 0)}
            current.read += 1 if self.adapter.whole_batches else source.size
            self.gave_items = True
            yield source
        current.finished = True
        may_be_empty = resumed or self.unchanging or isinstance(self.iterable, Collection)
        if self.gave_items and not (current.read or may_be_empty):
            raise self._used_up()

    def _open(
        self, adapter: Adapter, run: Run, size: int, state: Any, given_epoch: int | None
    ) -> tuple[Pass, Iterator[Source]]:
        if self.one_shot and (self.count or self.gave_items):
            raise self._used_up()
        if self.one_shot:
            Claim.begin(self.iterable, self.name_in_claim)
        given_epoch = self.steering.steer(
            self.iterable, run.epoch if given_epoch is None else given_epoch
        )
        adapter.given_epoch = given_epoch if self.steering.ours else None
        native_state = Snapshots(self.iterable if self.stateful else None, False).take()
        states = [generator.get_state() for generator in _generators(self.iterable)]
        current = Pass(self.count, run.seed, run.epoch, given_epoch, native_state, states)
        sources, follower = adapter.read(self.iterable, run, size, state)
        current.snapshots = Snapshots(follower, adapter.on_a_copy)
        return current, self._counted(current, sources, state is not None)

    def start(
        self,
        adapter: Adapter,
        run: Run,
        size: int,
        state: Any = None,
        given_epoch: int | None = None,
    ) -> tuple[Pass, Iterator[Source]]:
        "A new pass, from its beginning or from a `state` of the iterable's own."
        peeked = self.peeked
        self.peeked = None
        usable = peeked and (self.one_shot or self._peek_holds(peeked[0], run, given_epoch))
        sources: Iterator[Source]
        if peeked and usable and state is None:
            current, seen, rest = peeked
            sources = chain(seen, rest)
            current.number = self.count
            current.seed = run.seed
            current.epoch = run.epoch
        else:
            if peeked:
                self._put_back(peeked[0])
            current, sources = self._open(adapter, run, size, state, given_epoch)
        self.count += 1
        self.log.append(current)
        if self.adapter.name == "dataset":
            del self.log[:-_REMEMBERED]
        elif len(self.log) > _REMEMBERED:
            self.log[-_REMEMBERED - 1].generators = []
        return current, sources

    def _peek_holds(self, peeked: Pass, run: Run, given_epoch: int | None) -> bool:
        if not self.steering.knows_epoch:
            return True
        return self.steering.may_steer(self.iterable) and peeked.given_epoch == (
            run.epoch if given_epoch is None else given_epoch
        )

    def peek(self, run: Run, size: int) -> tuple[Pass, Iterator[Source]]:
        "The start of the next pass. What is read of it is kept for that pass."
        if self.peeked and not (self.one_shot or self._peek_holds(self.peeked[0], run, None)):
            self._put_back(self.peeked[0])
            self.peeked = None
        if self.peeked is None:
            current, sources = self._open(self.adapter, run, size, None, None)
            self.peeked = current, [], sources
        current, seen, rest = self.peeked

        def keeping() -> Iterator[Source]:
            yield from list(seen)
            kept, self.peeked = self.peeked, None  # a pass that raises is not kept
            for source in rest:
                seen.append(source)
                self.peeked = kept
                yield source
                self.peeked = None
            self.peeked = kept

        return dataclasses.replace(current, snapshots=None), keeping()

    def _put_back(self, earlier: Pass) -> None:
        if earlier.native_state is not None:
            cast(Any, state_methods(self.iterable))[1](parse_native_state(earlier.native_state))
        for generator, state in zip(_generators(self.iterable), earlier.generators):
            generator.set_state(state)

    def rewind(self, earlier: Pass) -> None:
        "Undo that pass and the later ones, as far as the iterable lets us."
        if earlier.native_state is not None or earlier.generators:
            self._put_back(earlier)
            self.count = earlier.number
            self.peeked = None
            self.log = [each for each in self.log if each.number < earlier.number]

    def twin(self) -> Passes:
        "Passes over a copy of the iterable, or over the iterable itself if it can't be copied."
        twin = copy.copy(self)
        if self.unchanging or self.adapter.workers:  # a look gets workers of its own
            return twin
        if not self.one_shot:
            with suppress(Exception):
                if type(self.adapter).read is Adapter.read:
                    twin.iterable = copy.deepcopy(self.iterable, {id(self.shared): self.shared})
                    twin.steering = copy.copy(self.steering)
                    if self.peeked:
                        twin._put_back(self.peeked[0])
                    return twin
            if not (self.stateful or isinstance(self.iterable, Iterator)):
                return self
        raise ValueError(
            f"Looking at its batches would use up the {self.adapter.name}, which can be iterated "
            "only once. Pass the loader an object whose __iter__ starts afresh."
        )

    def history(self) -> dict[str, Any]:
        "For a sampler, how far each pass went (-1 for the end), with repeats counted."
        logged = self.log if self.adapter.name != "dataset" and self.has_memory else []
        runs = itertools.groupby(-1 if each.finished else each.read for each in logged)
        history = [[length, len(list(same))] for length, same in runs]
        return {"history": history, "varies": len(self.starts) > 1 or self.adapter.counts_passes}

    def _repeat_pass(self, run: Run, length: int) -> None:
        "Read so many rows of a new pass, or with a negative `length`, all of it."
        to_the_end = length < 0
        size = 1024 if to_the_end else max(length, 1)
        current, sources = self.start(self.adapter, run._replace(epoch=-1), size)
        while to_the_end or current.read < length:
            if next(sources, None) is None:
                break

    def repeat_passes(self, run: Run, count: int, saved: Mapping[str, Any]) -> None:
        """Make passes as `history` has saved them, until there have been `count`. A stream's are
        only begun, and only if that is known to matter."""
        lengths = [length for length, times in saved.get("history", ()) for _ in range(times)]
        if saved.get("varies"):
            self.starts = {-1, -2}
        while self.has_memory and self.count < count and (lengths or saved.get("varies")):
            self._repeat_pass(run, lengths[self.count] if self.count < len(lengths) else 1)
        if not self.one_shot:
            self.count = max(self.count, count)
