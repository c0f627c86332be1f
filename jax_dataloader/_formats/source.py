"""Rows of many files, by chunk or by number.

The Files page has the user's side.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Changed, is_damage
from jax_dataloader._base.naming import common_folder
from jax_dataloader._base.runs import group_by
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._formats.format import Entry, Format
from jax_dataloader._sources.base import Chunks, Piece, Reader, Source, Want
from jax_dataloader._sources.held import whole
from jax_dataloader._sources.joined import Joined, PartsReader
from jax_dataloader._sources.skipping import Unreadable
from jax_dataloader._sources.traits import Files
from jax_dataloader._sources.views import Selected
from jax_dataloader._storage.index import Index
from jax_dataloader._storage.listing import numeric_order
from jax_dataloader._storage.storage import File, threads_for

_OPEN_CHUNKS = 16  # that reads by number keep their place in
_TRUSTED = 0.05  # seconds after a look at a local file until the next
_MOST_ROWS_IN_BYTE = 10_000  # more than any compression gives


def _check_counts(file: File, entry: Entry) -> None:
    rows = sum(entry["counts"])
    if rows > _MOST_ROWS_IN_BYTE * file.size or min(entry["counts"], default=0) < 0:
        raise ValueError(
            f"Cannot read {file.url}: its metadata gives it {rows:,} rows, in {file.size:,} bytes. "
            "Write it again."
        )


def files_digest(files: list[File], sizes: list[Any]) -> str:
    "Of their sizes and their relative names, so that the data may move."
    paths = [without_secrets(file.path) for file in files]
    root = common_folder(paths)
    names = [path[len(root) :] for path in paths]
    return hashlib.sha256(json.dumps([names, sizes]).encode()).hexdigest()[:16]


def size_up_cache(files: list[File]) -> None:
    "Tell a cache if it can't hold the files."
    total = sum(file.size for file in files if file.cache)
    for cache in {file.cache for file in files if file.cache}:
        cache.too_small = total > cache.limit


class _Place:
    "How far a chunk has been decoded for reads by number."

    def __init__(self, pieces: Iterator[Piece], start: int) -> None:
        self.pieces = pieces
        self.start = start
        self.source = next(pieces)[0]

    def take(self, rows: Array) -> Iterator[Source]:
        "The sources of increasing rows of the chunk."
        while len(rows):
            while rows[0] >= self.start + self.source.size:
                self.start, self.source = self.start + self.source.size, next(self.pieces)[0]
            count = int(rows.searchsorted(self.start + self.source.size))
            yield Selected(*self.source.extract(rows[:count] - self.start))
            rows = rows[count:]


class FileSource(Source):
    def __init__(self, files: list[File], reader: Format, index: Index, skip: bool = False) -> None:
        reader.check_files(files)
        size_up_cache(files)
        entries = index.entries(files, reader, skip)
        self.skipped = {
            file.url: entry["error"] for file, entry in zip(files, entries) if "error" in entry
        }
        if not (files := [file for file in files if file.url not in self.skipped]):
            raise ValueError(f"None of the files can be read. The first: {entries[0]['error']}")
        for url, cause in self.skipped.items():
            warnings.warn(f"Skipped {url}: {cause}. See dataset.skipped.", stacklevel=3)
        self.listed: list[File] = files
        self.format = reader
        self.index = index
        self.entries = [entry for entry in entries if "error" not in entry]
        for file, entry in zip(files, self.entries):
            _check_counts(file, entry)
        reader.agree(files, self.entries)

        self.threads = threads_for(files)
        counts = [entry["counts"] for entry in self.entries]
        digest = files_digest(files, counts)
        self.traits = replace(reader.traits, files=Files(digest, sequential=True))
        self.firsts = np.cumsum([0, *map(sum, counts)])  # of each file, and then the end
        # Each chunk that has rows: its file's number, its number in that file, and its rows.
        found = [
            (i, k, count) for i, each in enumerate(counts) for k, count in enumerate(each) if count
        ]
        self.table = np.array(found, np.int64).reshape(-1, 3)
        self.bounds = np.append(0, self.table[:, 2].cumsum())
        self.size = int(self.bounds[-1])
        self.places: dict[int, _Place] = {}
        self.checked: dict[int, float] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "places": {}, "checked": {}}

    def locate(self, row: int) -> tuple[int, int]:
        "The number of a row's file, and the row's number in it."
        number = int(self.firsts.searchsorted(row, "right")) - 1
        return number, row - int(self.firsts[number])

    def where(self, row: int) -> tuple[str, str]:
        number, within = self.locate(row)
        return self.listed[number].url, self.format.name_row(self.entries[number], within)

    def file_names(self, rows: Array, relative: bool) -> Array | None:
        if self.format.files_are_arbitrary:
            return None
        numbers, back = np.unique(self.firsts.searchsorted(rows, "right") - 1, return_inverse=True)
        files = [self.listed[number] for number in numbers.tolist()]
        return np.array([file.relative if relative else file.key for file in files], object)[back]

    def file_starts(self) -> Array:
        return self.firsts[:-1]

    def numeric_order(self) -> list[int]:
        return numeric_order(self.listed)

    def chunks(self) -> Chunks:
        stored = sum(file.size for file in self.listed) // max(self.size, 1)
        return Chunks(self.bounds, self._scan, None, self.threads, list, self._cached, stored)

    def _cached(self) -> bool:
        "Whether the cache has the files, to judge by a few places spread through them."
        places = ((self.listed[i * len(self.listed) // 32], i * 13 % 32) for i in range(32))
        return all(file.at_hand(file.size * part // 32) for file, part in places)

    def _check_unchanged(self, number: int, opening: bool) -> None:
        file = self.listed[number]
        now = time.monotonic()
        if opening or now - self.checked.get(number, -math.inf) > _TRUSTED:
            file.check_unchanged()
            self.checked[number] = now

    def _scan(self, chunk: int, skip: int, size: int) -> Iterator[Piece]:
        number, within, left = self.table[chunk].tolist()
        file = self.listed[number]
        left = left - skip
        owed = left
        try:
            self._check_unchanged(number, True)
            sources = self.format.scan(file, self.entries[number], within, skip, size)
            for source in sources:
                # A chunk's last rows are handed over only once it is known to end there.
                if (left := left - source.size) < 0 or (
                    left == 0 and next(sources, None) is not None
                ):
                    break
                self._check_unchanged(number, False)
                owed = left
                yield whole(source)
            else:
                if left == 0:
                    return
            self.index.drop(file, self.format)
            raise Changed(
                f"it has {'fewer' if left > 0 else 'more'} rows than when they were counted. It "
                "must give the same rows every time. Build the FileDataset again to count anew."
            )
        except Exception as error:
            if not is_damage(explained := self.format.explain(file, error)) or not owed:
                raise explained  # noqa: B904
        # The rows keep their places, so that all hosts take the same steps if they are skipped.
        yield whole(Unreadable(explained, owed, self.traits))

    def layouts(self) -> list[Any]:
        return self._layouts if self.traits.columnar and self.size else []

    @cached_property
    def _layouts(self) -> list[Any]:
        firsts = (next(self._scan(chunk, 0, 1))[0] for chunk in range(min(len(self.table), 8)))
        return next((each.layouts() for each in firsts if not isinstance(each, Unreadable)), [])

    def _take(self, chunk: int, wanted: Array) -> list[Source]:
        "Increasing rows of a chunk, numbered within it."
        place = self.places.pop(chunk, None)  # while it is out, no other thread has it
        if place is None or place.start > wanted[0]:
            start = int(wanted[0]) // 256 * 256
            place = _Place(self._scan(chunk, start, max(256, min(len(wanted), 8192))), start)
        parts = list(place.take(wanted))
        self.places[chunk] = place
        return parts

    def _take_each(self, groups: list[tuple[int, Array]]) -> Iterable[list[Source]]:
        return itertools.starmap(self._take, groups)

    def narrowed(self, names: frozenset[str]) -> FileSource:
        narrow = self.format.only(names)
        if narrow is self.format:
            return self
        source = self._changed(format=narrow, places={})
        vars(source).pop("_layouts", None)
        return source

    def reader(self, want: Want) -> Reader:
        source = self.narrowed(want.only) if want.only else self
        return source._by_chunks(want)

    def _by_chunks(self, want: Want) -> Reader:
        def reader(rows: Array, visit: Visit | None) -> Any:
            order = rows.argsort()
            rows = rows[order]
            chunks = group_by(self.bounds.searchsorted(rows, "right") - 1)
            groups = [(chunk, rows[picks] - self.bounds[chunk]) for chunk, picks in chunks]
            parts = [part for each in self._take_each(groups) for part in each]
            for chunk in list(self.places)[:-_OPEN_CHUNKS]:
                self.places.pop(chunk, None)
            which, numbers = Joined(parts).locate(order.argsort())
            return PartsReader(parts, want, [])(which, numbers, visit)

        return reader
