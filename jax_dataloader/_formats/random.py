"""Local files are mapped into memory. Of remote ones, a batch's parts are fetched together."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.threads import in_threads
from jax_dataloader._formats.format import Format, RandomFormat
from jax_dataloader._formats.source import FileSource
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.traits import Files
from jax_dataloader._storage.index import Index
from jax_dataloader._storage.storage import File

_MOST_MAPPED = 16_384  # files; Linux allows a process 65,530 mappings in all


class RandomFileSource(FileSource):
    format: RandomFormat

    def __init__(self, files: list[File], reader: RandomFormat, index: Index, skip: bool) -> None:
        super().__init__(files, reader, index, skip)
        self.local = all(file.local for file in files)
        distant = not all(file.local or file.cache for file in files)
        self.traits = replace(self.traits, files=Files(self.traits.files.digest, distant=distant))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_opened"}

    def _check(self, numbers: Iterable[int]) -> None:
        "Reading a mapped file that was cut short would kill the process."
        for number in numbers:
            self.format.explained(File.check_unchanged, self.listed[number])

    @cached_property
    def _opened(self) -> Source:
        filled = np.flatnonzero(np.diff(self.firsts)).tolist()
        self._check(filled)
        return self.format.open_local(
            [self.listed[i] for i in filled], [self.entries[i] for i in filled]
        )

    def _take(self, chunk: int, wanted: Array) -> list[Source]:
        number = int(self.table[chunk, 0])
        file = self.listed[number]
        try:
            self._check_unchanged(number, True)
            rows = wanted + (self.bounds[chunk] - self.firsts[number])
            taken = self.format.take(file, self.entries[number], rows)
        except Exception as error:
            raise self.format.explain(file, error)  # noqa: B904
        return [taken] if taken else super()._take(chunk, wanted)

    def _take_each(self, groups: list[tuple[int, Array]]) -> Iterable[list[Source]]:
        if len(groups) == 1 or self.local:
            return super()._take_each(groups)
        return in_threads(lambda group: self._take(*group), groups, self.threads, "jdl-fetch")

    def reader(self, want: Want) -> Reader:
        by_chunks = super().reader(want)
        readers = list[Reader]()

        def reader(rows: Array, visit: Visit | None) -> Any:
            self._check(
                number - 1 for number in set(self.firsts.searchsorted(rows, "right").tolist())
            )
            try:
                if not readers:
                    readers.append(self._opened.reader(want))
                return readers[0](rows, None)
            except ValueError:  # the slower way names the file, if one of these rows' is to blame
                return by_chunks(rows, visit)

        return reader if self.local and len(self.listed) <= _MOST_MAPPED else by_chunks


def open_files(
    files: list[File], reader: Format, index: Index | None = None, skip: bool = False
) -> FileSource:
    index = index or Index.default(files)
    if isinstance(reader, RandomFormat):
        return RandomFileSource(files, reader, index, skip)
    return FileSource(files, reader, index, skip)
