"""Follow an order that the loader doesn't control: a user's stream or sampler.

Such an order can't be computed, only repeated. Each checkpoint holds a running checksum, and a
restore succeeds only if it arrives at the same one. Say a state was saved in block 7 of the third
pass over an iterable. A restore then tries two ways:

1. If the iterable has a state of its own, one from before an earlier block, say block 6, is loaded.
   Reading blocks 6 and 7 must give the saved checksum.
2. Otherwise the first two passes are made again, if they change the iterable. The third is then
   read from its start, and must give the saved checksums after blocks 1 and 7.
"""

from __future__ import annotations

import math
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, TypeAlias, TypedDict

import numpy as np

from jax_dataloader._adapters.base import Adapter
from jax_dataloader._adapters.passes import Pass, Passes
from jax_dataloader._adapters.steering import parse_native_state
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.held import whole
from jax_dataloader._streams.base import Blocks, Purpose, Run, Stream, StreamTraits
from jax_dataloader._streams.block import CHECK, POSITION, Block, rebatch
from jax_dataloader._streams.cursor import CannotResume, cannot_resume
from jax_dataloader._streams.memory import BufferMeter
from jax_dataloader._streams.shuffle import shuffled

_MOST_READ = 2500  # rows for a buffer at a time; the order of interleaved files depends on it


class OwnState(TypedDict):
    "An iterable's own state, as JSON."

    state: str
    blocks: int  # that were read before it
    crc: int  # the checksum of those


ReplayCheckpoint = TypedDict(
    "ReplayCheckpoint",
    {
        "size": int,  # rows in a block
        "pass": int | None,  # the number of passes before this one
        "epoch": int,
        "told": int | None,  # the epoch that the iterable had
        "blocks": int,  # that have been read, this one included
        "first": int,  # the checksum after the first block
        "latest": int,  # and after this one
        "own": OwnState | None,  # before this block or an earlier one
        "after": str | None,  # its own state after this block
        "history": list[list[int]],  # see `Passes.history`
        "varies": bool,
        "format": int,  # only if the pass has an earlier release's order, that of format 1 or 5
    },
    total=False,
)


class _LazyCheckpoint:
    "The history of the passes, and the iterable's latest state, are added only if it is saved."

    def __init__(self, fields: ReplayCheckpoint, passes: Passes, current: Pass, lock: Any) -> None:
        self.fields = fields
        self.passes = passes
        self.current = current
        self.lock = lock

    def saved(self) -> dict[str, Any]:
        checkpoint = {**self.fields, **self.passes.history()}
        own = self.fields["own"]
        stale = own and own["blocks"] < self.fields["blocks"] - 1
        if stale and self.lock.acquire(blocking=False):
            if self.current.latest is self.fields and self.current.snapshots:
                checkpoint["after"] = self.current.snapshots.take(now=True)
            self.lock.release()
        return checkpoint


# The first block may come with the checkpoint that was saved.
_Resumed: TypeAlias = Blocks[_LazyCheckpoint | ReplayCheckpoint]


class Replayed(Stream[ReplayCheckpoint | None]):
    "A user's iterable, through a shuffle buffer if there is one."

    def __init__(
        self, passes: Passes, buffer: int | None = None, split: bool = False, limited: bool = False
    ) -> None:
        self.passes = passes
        self.adapter = adapter = passes.adapter
        self.buffer = buffer
        self.limited = limited  # the buffer is the default one, so its memory has a limit
        self.split = split  # each host's iterable gives only that host's rows
        self.traits = StreamTraits(
            stacked=adapter.stacked,
            whole_batches=adapter.whole_batches and not buffer,
            presplit=split,
            can_skip=False,
            uses_buffer=buffer is not None,
        )

    @property
    def size(self) -> int | None:
        try:
            return len(self.adapter)
        except (TypeError, AttributeError, NotImplementedError):  # torch, tf.data or Ray can't tell
            return None

    def describe(self) -> str:
        if self.adapter.name != "dataset":
            return f"a {self.adapter.name}"
        text = f"a stream, shuffle_buffer={self.buffer}"
        if self.adapter.shuffles_files:
            text += ", files shuffled"
        if self.adapter.workers:
            text += f", split by {self.adapter.workers} workers"
        return text

    def _start_pass(
        self,
        passes: Passes,
        adapter: Adapter,
        run: Run,
        like: ReplayCheckpoint,
        own: OwnState | None,
    ) -> tuple[Pass, Iterator[Block]]:
        wanted = min(math.ceil(self.buffer / 4), _MOST_READ) if self.buffer else like["size"]
        if run.context.purpose == "peek":
            current, sources = passes.peek(run, wanted)
        else:
            state = parse_native_state(own["state"]) if own else None
            told = like.get("told")
            if told is None and "blocks" in like and passes.steering.of_inner:
                told = 0  # the state's release left a BatchSampler's sampler at that epoch
            current, sources = passes.start(adapter, run, wanted, state, told)
        if self.buffer and self.limited:
            sources = BufferMeter(self.buffer).while_filling(sources)
        blocks: Iterator[Block] = (Block.of(*whole(source)) for source in sources)
        if self.buffer:
            blocks = shuffled(blocks, self.buffer, run.seed, run.epoch)
            current.snapshots = None  # the iterable knows nothing of the rows that wait here
        if not self.traits.whole_batches:
            blocks = rebatch(blocks, like["size"])
        return current, blocks

    def _adapter_for(self, like: ReplayCheckpoint, epoch: int) -> Adapter:
        if "format" not in like:
            return self.adapter
        if like["format"] == 1:
            return self.adapter.for_format_1(epoch)
        earlier = self.adapter.in_earlier_order()
        return self.adapter if earlier is None else earlier

    def _read(
        self, passes: Passes, run: Run, like: ReplayCheckpoint, own: OwnState | None = None
    ) -> Blocks[_LazyCheckpoint]:
        "A pass from its start, or from the iterable's `own` state, in blocks `like` a checkpoint's."
        adapter = self._adapter_for(like, run.epoch)
        number = own["blocks"] if own else 0
        crc = own["crc"] if own else 0
        current, blocks = self._start_pass(passes, adapter, run, like, own)
        if not own and current.native_state is not None:
            own = OwnState(blocks=0, crc=0, state=current.native_state)
        fields = like | {"pass": current.number, "told": current.given_epoch, "epoch": run.epoch}
        lock = threading.Lock()  # a state may be saved while another thread reads ahead
        given = 0

        try:
            while True:
                with lock:
                    # Its own state is of use only where it has given no more than was passed on.
                    in_step = given and given == current.read
                    if in_step and current.snapshots and (text := current.snapshots.take()):
                        own = OwnState(blocks=number, crc=crc, state=text)
                    if (block := next(blocks, None)) is None:
                        return
                    crc = adapter.digest(block, crc)
                    number += 1
                    given += 1 if self.traits.whole_batches else block.size
                    fields = fields | {"blocks": number, "latest": crc, "own": own, "after": None}
                    if number == 1:
                        fields["first"] = crc
                    current.latest = fields
                yield (
                    self._stamp(block, run, fields),
                    _LazyCheckpoint(fields, passes, current, lock),
                )
        finally:
            current.snapshots = None

    def _stamp(self, block: Block, run: Run, checkpoint: ReplayCheckpoint) -> Block:
        "The block with its rows' identities."
        first = run.first_position + (checkpoint["blocks"] - 1) * checkpoint["size"]
        if self.split:
            first += run.lane.number << 44
        block = block.tagged(CHECK, checkpoint["latest"])
        block.table[:, POSITION] = np.arange(first, first + block.size)
        return block

    def _seek(self, passes: Passes, run: Run, checkpoint: ReplayCheckpoint) -> _Resumed | None:
        "Load the iterable's own state, and see whether the checkpoint's block comes again."
        own = checkpoint["own"]
        if not own or passes.one_shot:
            return None
        count_before = passes.count
        passes.count = number = checkpoint["pass"] or 0
        has_one_order = self.adapter.in_earlier_order() is None  # or else the checksum must tell
        if run.spent and has_one_order and (after := checkpoint.get("after")):
            own = OwnState(blocks=checkpoint["blocks"], crc=checkpoint["latest"], state=after)
            unread = self._stamp(Block.of(Source(), np.arange(checkpoint["size"])), run, checkpoint)
            return chain([(unread, checkpoint)], self._read(passes, run, checkpoint, own))
        with suppress(Exception):  # whatever is wrong with its own state, a replay may be exact
            blocks = self._read(passes, run, checkpoint, own)
            found = _reach(blocks, checkpoint["blocks"] - own["blocks"], checkpoint["latest"])
            if found:
                return chain([found], blocks)
        if passes.count > number:
            passes.rewind(passes.log[-1])
        passes.count = count_before
        return None

    def _replay(self, passes: Passes, run: Run, checkpoint: ReplayCheckpoint) -> _Resumed | None:
        "Read the next pass from its start, and see whether the checkpoint's block comes again."
        blocks = self._read(passes, run, checkpoint)
        found = _reach(blocks, 1, checkpoint["first"])
        if found and checkpoint["blocks"] > 1:
            found = _reach(blocks, checkpoint["blocks"] - 1, checkpoint["latest"])
        if found:
            return chain([found], blocks)
        if self.adapter.name != "dataset" and isinstance(passes.iterable, Sized):
            _exhaust(blocks)  # a sampler's next pass depends on how far this one went
        return None

    def _resume(self, passes: Passes, run: Run, checkpoint: ReplayCheckpoint) -> _Resumed:
        if blocks := self._seek(passes, run, checkpoint):
            return blocks
        if earlier := passes.of_epoch(run.epoch):
            passes.rewind(earlier)
        count_before = passes.count
        log_before = list(passes.log)
        passes.repeat_passes(run, checkpoint["pass"] or 0, checkpoint)
        # Format 1 didn't count the passes. There is usually one for each epoch.
        for _ in range(run.context.epoch + 1 if passes.has_memory else 1):
            if blocks := self._replay(passes, run, checkpoint):
                made = sum(times for _, times in checkpoint.get("history", ()))
                passes.repeat_passes(run, made, checkpoint)
                return blocks

        # A restore that fails leaves the iterable as it was.
        if first_made := next((each for each in passes.log if each.number == count_before), None):
            passes.rewind(first_made)
        passes.count = count_before
        passes.log = log_before
        if "format" not in checkpoint and self.adapter.in_earlier_order() is not None:
            blocks = self._resume(passes, run, checkpoint | {"format": 5})
            warnings.warn(
                "This state was saved by a release that read the stream wrongly, as the changelog "
                "of 0.5 tells. The rest of this epoch is read that way, and later ones rightly.",
                stacklevel=2,
            )
            return blocks
        raise cannot_resume(
            f"the {self.adapter.name} did not repeat what it gave in epoch {run.epoch}. Seed "
            "whatever is random in it, or let the loader shuffle."
        )

    def _prepare(self, passes: Passes, run: Run, size: int) -> tuple[ReplayCheckpoint, int | None]:
        "How to read a new pass. If it stands for another, also the checksum that it must start with."
        context = run.context
        like = ReplayCheckpoint(size=size)
        if not context.upcoming and (earlier := passes.of_epoch(run.epoch)):
            passes.rewind(earlier)
            latest = earlier.latest
            alike = latest and latest["size"] == size and earlier.seed == run.seed
            if latest and alike and context.purpose != "copy":
                return ReplayCheckpoint(size=size, told=earlier.given_epoch), latest["first"]
        elif context.purpose == "exact" and not passes.unchanging:
            other = self.passes.twin() if context.upcoming else passes
            if first := next(self._read(other, run, like), None):
                return like, first[1].fields["first"]
        return like, None

    def _other_order(self) -> ValueError:
        return ValueError(
            f"The {self.adapter.name} gives another order each time that it is iterated, "
            "but batch_at, set_step and several lanes on one host need to read a pass "
            "again. Make it repeat itself, and let the loader shuffle."
        )

    def _begin(self, passes: Passes, run: Run, size: int) -> Blocks[_LazyCheckpoint]:
        if run.context.purpose == "exact" and self.adapter.reshuffles:
            raise self._other_order()  # to find that out by reading would move its shuffle on
        like, expected = self._prepare(passes, run, size)
        blocks = self._read(passes, run, like)
        if (first := next(blocks, None)) is None:
            return
        checksum = first[1].fields["first"]
        if run.context.lanes_here > 1:  # each lane reads the pass, and keeps its own rows of it
            firsts = run.context.firsts
            expected = firsts.setdefault((id(self), run.seed, size), checksum)
            if len(firsts) > 4096:
                del firsts[next(iter(firsts))]
        if expected not in (None, checksum):
            raise self._other_order()
        yield first
        del first
        yield from blocks

    def _passes_for(self, run: Run, state: ReplayCheckpoint | None) -> tuple[Passes, Run]:
        "Only training may move the user's iterable. A look uses a copy, or keeps what it reads."
        passes = self.passes
        context = run.context
        if context.purpose == "train":
            return passes, run
        goes_on = context.purpose == "exact" and context.upcoming and passes.peeked is not None
        from_start = not (state or run.lane.passes or context.lanes_here > 1)
        can_keep = from_start and not (passes.unchanging or self.adapter.workers)
        if can_keep and (context.purpose == "peek" or goes_on):
            return passes, run._replace(context=replace(context, purpose="peek"))
        purpose: Purpose = "copy" if context.purpose == "peek" else context.purpose
        return passes.twin(), run._replace(context=replace(context, purpose=purpose))

    def open(self, run: Run, size: int, state: ReplayCheckpoint | None) -> _Resumed:
        passes, run = self._passes_for(run, state)
        lanes = 1 if self.split else run.lane.total
        if run.context.lanes_here > 1 and passes.stateful:
            raise ValueError(
                "A stream with a state of its own can't be read by several lanes of one host. "
                "Pass as many num_lanes as there are shards."
            )
        if state:
            blocks = self._resume(passes, run, state)
        else:
            blocks = self._begin(passes, run, size * lanes)
        if lanes == 1:
            return blocks
        mine = slice((run.lane.number + run.lane.passes) % lanes, None, lanes)
        return ((block.take(mine), checkpoint) for block, checkpoint in blocks)

    def last_pass(self) -> dict[str, Any] | None:
        "Between epochs, what a restore needs to leave the iterable as it is now."
        if not (self.passes.has_memory and self.passes.log):
            return None
        last = self.passes.log[-1]
        checkpoint = last.latest and {**last.latest, **self.passes.history()}
        return {"count": self.passes.count, "finished": last.finished, "token": checkpoint}

    def repeat_last_pass(self, run: Run, last: dict[str, Any]) -> None:
        "Do to the iterable what the passes before a saved state did."
        checkpoint = last["token"]
        if checkpoint and self.passes.has_memory:
            epoch = checkpoint["epoch"]
            then = run._replace(context=replace(run.context, epoch=epoch), epoch=epoch)
            try:
                blocks = self._resume(self.passes, then, checkpoint)
                if last["finished"]:
                    _exhaust(blocks)
            except CannotResume:
                warnings.warn(
                    f"The {self.adapter.name} doesn't repeat itself, so the next epoch has another "
                    "order than it would have had. Seed whatever is random in it.",
                    stacklevel=2,
                )
        self.passes.repeat_passes(run, last["count"], checkpoint or {})


def _exhaust(blocks: Blocks) -> None:
    deque(blocks, maxlen=0)


def _reach(
    blocks: Blocks[_LazyCheckpoint], count: int, crc: int
) -> tuple[Block, _LazyCheckpoint] | None:
    "The last of `count` more blocks, if the checksum is `crc` there."
    found = next(islice(blocks, count - 1, None), None)
    return found if found and found[1].fields["latest"] == crc else None
