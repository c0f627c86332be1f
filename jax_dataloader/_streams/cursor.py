"""Take any number of rows from a stream, and mark how far that has come.

A mark is a checkpoint and a count of the rows that were taken of its block. A restore reads that
block again, and a checksum of its rows' identities shows whether it is the same.
"""

from __future__ import annotations

import zlib
from typing import Any

from jax_dataloader._base.marks import Mark
from jax_dataloader._streams.base import Run, Stream
from jax_dataloader._streams.block import POSITION, Block


class CannotResume(ValueError):
    "The data did not lead back to a saved position."


def cannot_resume(cause: str) -> CannotResume:
    return CannotResume(
        f"Cannot resume exactly: {cause} To start an epoch afresh instead, call loader.set_epoch(n)."
    )


class Cursor:
    def __init__(self, stream: Stream, run: Run, size: int, mark: Mark | None = None) -> None:
        mark = mark or Mark(count=0)
        self.stream = stream
        self.counted = stream.traits.counted
        self.lane = run.lane
        self.count = mark["count"]
        self.block = Block.join([])
        self.checkpoint: Any = None
        self.taken = 0  # of the block
        self.check = 0

        if run.context.cursors is not None:
            run.context.cursors.append(self)
        weights = stream.weights_so_far(self.count, run.lane)
        if mark.get("weights", weights) != weights:
            raise cannot_resume("the mixture had other weights for rows that it has already drawn.")
        checkpoint = mark.get("token")
        spent = checkpoint is not None and mark["skip"] == mark["rows"]
        run = run._replace(spent=spent, block_size=mark.get("rows", 0))
        self.blocks = stream.open(run, size, self.count if self.counted else checkpoint)
        if checkpoint is not None:
            self._take_again(mark)

    def _take_again(self, mark: Mark) -> None:
        self.advance()
        self._cut(self.block.size if mark["skip"] is None else mark["skip"])
        self.count = mark["count"]
        if mark["check"] is not None and (self.taken, self.check) != (mark["skip"], mark["check"]):
            raise cannot_resume(
                "the dataset gave other rows than before at the saved position. Its filters "
                "must draw only from jdl.get_rng(), and its mixing weights must be the same."
            )

    def advance(self) -> bool:
        "Move to the next block, if there is one."
        found = next(self.blocks, None)
        if found is None:
            return False
        self.block, self.checkpoint = found
        self.taken = self.check = 0
        return True

    def has_rows(self) -> bool:
        while self.taken == self.block.size:
            if not self.advance():
                return False
        return True

    def rest(self) -> Block:
        "The rows of the current block that haven't been taken."
        return self.block.take(slice(self.taken, None))

    def _cut(self, count: int) -> Block:
        piece = self.block.take(slice(self.taken, self.taken + count))
        self.taken += piece.size
        self.count += piece.size
        if not self.counted:
            self.check = zlib.crc32(piece.table[:, POSITION:].astype("<i8").tobytes(), self.check)
        return piece

    def take(self, count: int) -> Block:
        "The next `count` rows, or as many as are left."
        pieces = []
        while count and self.has_rows():
            pieces.append(self._cut(count))
            count -= pieces[-1].size
        return Block.join(pieces)

    def take_block(self) -> Block | None:
        "The next block, even if it is empty."
        return self._cut(self.block.size) if self.advance() else None

    def mark(self) -> Mark:
        mark = Mark(count=self.count)
        if weights := self.stream.weights_so_far(self.count, self.lane):
            mark["weights"] = weights
        if not self.counted:
            mark["token"] = self.checkpoint
            mark["rows"] = self.block.size
            mark["skip"] = self.taken
            mark["check"] = self.check
        return mark
