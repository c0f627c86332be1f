"""Follow an order that the loader doesn't control: a user's stream or sampler.

Such an order can't be computed, only repeated. Each checkpoint holds a running checksum, and a
restore succeeds only if it arrives at the same one. It tries the iterable's own state first, and
then replays the pass.

| Key of a checkpoint | Value |
|---|---|
| `pass`, `told` | the number of passes before this one, and the epoch that the iterable had |
| `size`, `blocks` | the rows in a block, and how many blocks have been read, this one included |
| `first`, `latest` | the checksum after the first block, and after this one |
| `own`, `after` | the iterable's own state before some earlier block, and after this one |
| `history`, `varies` | for a sampler, how far each pass went; whether the passes were seen to differ |
"""

from __future__ import annotations

import dataclasses
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import suppress
from itertools import chain, islice
from typing import Any, cast

import numpy as np

from jax_dataloader._adapters.passes import Pass, Passes
from jax_dataloader._adapters.steering import Snapshots, parse_native_state
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.held import whole
from jax_dataloader._streams.base import Blocks, CannotResume, Run, Stream, cannot_resume
from jax_dataloader._streams.block import CHECK, POSITION, Block, rebatch
from jax_dataloader._streams.shuffle import shuffled


class _Checkpoint:
    "A checkpoint whose costly parts are added only if it is saved."

    def __init__(self, fields: dict[str, Any], passes: Passes, current: Pass, lock: Any) -> None:
        self.fields, self.passes, self.current, self.lock = fields, passes, current, lock

    def saved(self) -> dict[str, Any]:
        checkpoint = {**self.fields, **self.passes.history()}
        stale = checkpoint["own"] and checkpoint["own"]["blocks"] < checkpoint["blocks"] - 1
        if stale and self.lock.acquire(blocking=False):
            if self.current.latest is self.fields and self.current.snapshots:
                checkpoint["after"] = self.current.snapshots.take(now=True)
            self.lock.release()
        return checkpoint


class Replayed(Stream):
    "A user's iterable, through a shuffle buffer if there is one."

    def __init__(self, passes: Passes, buffer: int | None = None, split: bool = False) -> None:
        self.passes, self.adapter, self.buffer = passes, passes.adapter, buffer
        self.split = split  # each host's iterable gives only that host's rows
        self.columnar = self.adapter.columnar
        self.whole_batches = self.adapter.whole_batches and not buffer

    @property
    def size(self) -> int | None:  # type: ignore[override]
        try:
            return len(self.adapter)
        except (TypeError, AttributeError, NotImplementedError):  # torch, tf.data or Ray can't tell
            return None

    def describe(self) -> str:
        if self.adapter.name != "dataset":
            return f"a {self.adapter.name}"
        split = f", split by {self.adapter.workers} workers" * bool(self.adapter.workers)
        files = ", files shuffled" if self.adapter.shuffles_files else ""
        return f"a stream, shuffle_buffer={self.buffer}{files}{split}"

    def _read(
        self,
        passes: Passes,
        run: Run,
        checkpoint: dict[str, Any],
        native_state: dict[str, Any] | None = None,
    ) -> Blocks:
        "A pass from its start, or from the iterable's `own` state. `checkpoint` has the size of a block."
        size, number, crc = (
            checkpoint["size"],
            native_state["blocks"] if native_state else 0,
            native_state["crc"] if native_state else 0,
        )
        adapter = self.adapter.for_format_1(run.epoch) if checkpoint.get("format") else self.adapter
        wanted = min(-(-self.buffer // 4), 2500) if self.buffer else size
        if run.context.purpose == "peek":
            current, sources = passes.peek(run, wanted)
        else:
            state = parse_native_state(native_state["state"]) if native_state else None
            current, sources = passes.start(adapter, run, wanted, state, checkpoint.get("told"))
        blocks: Iterator[Block] = (Block.of(*whole(source)) for source in sources)
        if self.buffer:  # the iterable's own state knows nothing of the rows that wait here
            blocks, current.snapshots = shuffled(blocks, self.buffer, run.seed, run.epoch), None
        if not native_state and current.native_state is not None:
            native_state = {"blocks": 0, "crc": 0, "state": current.native_state}
        blocks = blocks if self.whole_batches else rebatch(blocks, size)
        fields = {
            **checkpoint,
            "pass": current.number,
            "told": current.given_epoch,
            "epoch": run.epoch,
        }
        lock, given = threading.Lock(), 0

        try:
            while True:
                with lock:
                    in_step = given and given == current.read and current.snapshots
                    if in_step and (text := cast(Snapshots, current.snapshots).take()):
                        native_state = {"blocks": number, "crc": crc, "state": text}
                    if (block := next(blocks, None)) is None:
                        return
                    crc = adapter.digest(block, crc)
                    number, given = number + 1, given + (1 if self.whole_batches else block.size)
                    fields = {
                        **fields,
                        "blocks": number,
                        "latest": crc,
                        "own": native_state,
                        "after": None,
                    }
                    fields.update({"first": crc} if number == 1 else {})
                    current.latest = fields
                yield self._stamp(block, run, fields), _Checkpoint(fields, passes, current, lock)
        finally:
            current.snapshots = None

    def _stamp(self, block: Block, run: Run, checkpoint: dict[str, Any]) -> Block:
        first = run.first_position + (checkpoint["blocks"] - 1) * checkpoint["size"]
        first += run.lane.number << 44 if self.split else 0
        block = block.tagged(CHECK, checkpoint["latest"])
        block.table[:, POSITION] = np.arange(first, first + block.size)
        return block

    def _seek(self, passes: Passes, run: Run, checkpoint: dict[str, Any]) -> Blocks | None:
        "Load the iterable's own state, and see whether the checkpoint's block comes again."
        count, passes.count = passes.count, checkpoint["pass"] or 0
        if run.spent and checkpoint.get("after"):
            native_state = {
                "blocks": checkpoint["blocks"],
                "crc": checkpoint["latest"],
                "state": checkpoint["after"],
            }
            unread = self._stamp(Block.of(Source(), np.arange(checkpoint["size"])), run, checkpoint)
            return chain([(unread, checkpoint)], self._read(passes, run, checkpoint, native_state))
        with suppress(Exception):  # whatever is wrong with its own state, a replay may be exact
            blocks = self._read(passes, run, checkpoint, checkpoint["own"])
            if found := _reach(
                blocks, checkpoint["blocks"] - checkpoint["own"]["blocks"], checkpoint["latest"]
            ):
                return chain([found], blocks)
        if passes.count > (checkpoint["pass"] or 0):
            passes.rewind(passes.log[-1])
        passes.count = count
        return None

    def _resume(self, passes: Passes, run: Run, checkpoint: dict[str, Any]) -> Blocks:

        if (
            checkpoint["own"]
            and not passes.one_shot
            and (blocks := self._seek(passes, run, checkpoint))
        ):
            return blocks
        if earlier := passes.of_epoch(run.epoch):
            passes.rewind(earlier)
        count, log = passes.count, list(passes.log)
        passes.repeat_passes(run, checkpoint["pass"] or 0, checkpoint)
        # Format 1 didn't count the passes. There is usually one for each epoch.
        for _ in range(run.context.epoch + 1 if passes.has_memory else 1):
            blocks = self._read(passes, run, checkpoint)
            found = _reach(blocks, 1, checkpoint["first"])
            if found and checkpoint["blocks"] > 1:
                found = _reach(blocks, checkpoint["blocks"] - 1, checkpoint["latest"])
            if found:
                passes.repeat_passes(
                    run, sum(times for _, times in checkpoint.get("history", ())), checkpoint
                )
                return chain([found], blocks)
            if self.adapter.name != "dataset" and isinstance(passes.iterable, Sized):
                deque(blocks, maxlen=0)
        for made in [each for each in passes.log if each.number == count]:
            passes.rewind(made)
        passes.count, passes.log = count, log
        raise cannot_resume(
            f"the {self.adapter.name} did not repeat what it gave in epoch {run.epoch}. Seed "
            "whatever is random in it, or let the loader shuffle."
        )

    def _begin(self, passes: Passes, run: Run, size: int) -> Blocks:
        "A new pass. Where it stands for one that was made before, it must start as that one did."
        context, checkpoint, expected = run.context, dict[str, Any](size=size), None
        if not context.upcoming and (earlier := passes.of_epoch(run.epoch)):
            alike = earlier.latest and (earlier.latest["size"], earlier.seed) == (size, run.seed)
            if earlier.latest and alike and context.purpose != "copy":
                expected, checkpoint = (
                    earlier.latest["first"],
                    {"size": size, "told": earlier.given_epoch},
                )
            passes.rewind(earlier)
        elif context.purpose == "exact" and not passes.unchanging:
            other = self.passes.twin() if context.upcoming else passes
            expected = next(
                (t.fields["first"] for _, t in self._read(other, run, checkpoint)), None
            )
        blocks = self._read(passes, run, checkpoint)
        for block, first in islice(blocks, 1):
            if context.lanes_here > 1:
                expected = context.firsts.setdefault((id(self), run.seed), first.fields["first"])
                if len(context.firsts) > 4096:
                    del context.firsts[next(iter(context.firsts))]
            if expected not in (None, first.fields["first"]):
                raise ValueError(
                    f"The {self.adapter.name} gives another order each time that it is iterated, "
                    "but batch_at, set_step and several lanes on one host need to read a pass "
                    "again. Make it repeat itself, and let the loader shuffle."
                )
            yield block, first
        yield from blocks

    def _passes_for(self, run: Run, state: Any) -> tuple[Passes, Run]:
        "Only training may move the user's iterable. A look uses a copy, or keeps what it reads."
        passes, context = self.passes, run.context
        if context.purpose == "train":
            return passes, run
        goes_on = context.purpose == "exact" and context.upcoming and passes.peeked is not None
        can_keep = not (passes.unchanging or state or run.lane.passes or context.lanes_here > 1)
        peeks = (context.purpose == "peek" or goes_on) and can_keep and not self.adapter.workers
        purpose: Any = "peek" if peeks else context.purpose.replace("peek", "copy")
        run = run._replace(context=dataclasses.replace(context, purpose=purpose))
        return passes if peeks else passes.twin(), run

    def open(self, run: Run, size: int, state: Any) -> Blocks:
        passes, run = self._passes_for(run, state)
        context, lanes = run.context, 1 if self.split else run.lane.total
        if context.lanes_here > 1 and passes.stateful:
            raise ValueError(
                "A stream with a state of its own can't be read by several lanes of one host. "
                "Pass as many num_lanes as there are shards."
            )
        blocks = (
            self._resume(passes, run, state) if state else self._begin(passes, run, size * lanes)
        )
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
        if (checkpoint := last["token"]) and self.passes.has_memory:
            context = dataclasses.replace(run.context, epoch=checkpoint["epoch"])
            try:
                blocks = self._resume(
                    self.passes,
                    run._replace(context=context, epoch=checkpoint["epoch"]),
                    checkpoint,
                )
                deque(blocks if last["finished"] else (), maxlen=0)
            except CannotResume:
                warnings.warn(
                    f"The {self.adapter.name} doesn't repeat itself, so the next epoch has another "
                    "order than it would have had. Seed whatever is random in it.",
                    stacklevel=2,
                )
        self.passes.repeat_passes(run, last["count"], checkpoint or {})


def _reach(blocks: Blocks, count: int, crc: int) -> tuple[Block, Any] | None:
    "The last of `count` more blocks, if the checksum is `crc` there."
    found = next(islice(blocks, count - 1, None), None)
    return found if found and found[1].fields["latest"] == crc else None
