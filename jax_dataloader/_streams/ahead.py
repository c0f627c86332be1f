"""Serve rows of files in an order of the user's, without decoding a chunk for each."""

from __future__ import annotations

import threading
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._sources.base import Chunks, Reader, Source, Want
from jax_dataloader._sources.views import Selected, Wrapper
from jax_dataloader._streams.block import Block


class ReadAhead(Wrapper):
    "A chunked source that will be read front to back. Each `window` of rows is read as it is stored."

    def __init__(self, inner: Source, window: int) -> None:
        super().__init__(inner)
        self.window = window
        self.lock = threading.Lock()
        self.held: dict[int, Block] = {}  # the last two windows, as workers may be in both

    def __reduce__(self) -> tuple[type[ReadAhead], tuple[Source, int]]:
        return ReadAhead, (self.inner, self.window)

    def _block(self, number: int) -> Block:
        with self.lock:
            if number not in self.held:
                rows = np.arange(number * self.window, min((number + 1) * self.window, self.size))
                chunks = cast(Chunks, Selected(self.inner, rows).chunks())
                block = Block.join([Block.of(*piece) for piece in chunks.span(0, len(rows), 1024)])
                block.conform = chunks.conform()
                block = block.merged().take(
                    slice(None) if chunks.rows is None else chunks.rows.argsort()
                )
                self.held = {**dict(list(self.held.items())[-1:]), number: block}
            return self.held[number]

    def reader(self, want: Want) -> Reader:
        def read(rows: Array, visit: Visit | None) -> Any:
            if not len(rows):
                return self.inner.reader(want)(rows, visit)
            numbers, within = np.divmod(rows, self.window)
            runs = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(numbers)) + 1)
            blocks = [self._block(int(numbers[run[0]])).take(within[run]) for run in runs]
            return Block.join(blocks).read(want, visit)

        return read
