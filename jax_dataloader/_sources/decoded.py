"""Files that are quick to read only in runs, decoded once so that any rows can be read."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Misuse
from jax_dataloader._sources.base import Chunks, Piece, Reader, Source, Want
from jax_dataloader._sources.joined import Joined
from jax_dataloader._sources.views import Selected, Wrapper

_MOST_BYTES = 2**30
_ROWS = 4096  # that are decoded at a time


def merged(pieces: list[Piece]) -> Source:
    "The rows of the pieces, end to end. Where their sources can be merged, a batch is one read."
    sources = list({id(source): source for source, _ in pieces}.values())
    if len({source.kind for source in sources}) > 1:
        return Joined([Selected(*piece) for piece in pieces])
    joint, starts = sources[0].merge(sources)
    first_rows = dict(zip(map(id, sources), starts))
    return Selected(joint, np.concatenate([rows + first_rows[id(each)] for each, rows in pieces]))


class Decoded(Wrapper):
    "Each process decodes the files at its first read. The user's functions still run at each read."

    def __init__(self, inner: Source) -> None:
        super().__init__(inner, files=replace(inner.traits.files, sequential=False))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_held"}

    def chunks(self) -> None:
        return None

    @cached_property
    def _held(self) -> Source:
        chunks = cast(Chunks, self.inner.chunks())
        pieces = []
        size = 0
        for source, rows in chunks.span(0, self.size, _ROWS):
            pieces.append((source, rows))
            size += source.held_bytes()
            if size > _MOST_BYTES:
                raise Misuse(
                    f"gather=True holds such files in memory, but these take over {_MOST_BYTES >> 30} "
                    "GB. Write them once with dataset.save(folder), and take windows of "
                    "FileDataset(folder), which is read at random."
                )
        held = merged(pieces)
        return held if chunks.rows is None else Selected(held, chunks.rows.argsort())

    def reader(self, want: Want) -> Reader:
        readers = list[Reader]()

        def reader(rows: Array, visit: Visit | None) -> Any:
            if not readers:
                readers.append(self._held.reader(want))
            return readers[0](rows, visit)

        return reader


def in_this_order(source: Source, rows: Array) -> Source:
    "The rows of a source, whose neighbours may lie far apart."
    in_runs = source.traits.files.sequential and source.chunks()
    return Selected(Decoded(source) if in_runs else source, rows)
