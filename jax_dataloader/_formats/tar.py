"""Samples that are stored as neighbouring members of a tar file, as in WebDataset.

Members are read into memory, and nothing is ever written to disk. The large ones of a plain local
file are read only when their row is, which is on a worker.
"""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO, cast

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.tree import snapshot
from jax_dataloader._formats.format import (
    AS_ONE_RUN,
    ROW_BYTES,
    Entry,
    Format,
    in_lists,
    rows_of_run,
    runs_of,
)
from jax_dataloader._formats.tar_headers import plain_members, without_time
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.borrowed import Span
from jax_dataloader._sources.held import Items
from jax_dataloader._storage.compression import missing_suffix
from jax_dataloader._storage.storage import File


class _Watched:
    """The stream that tarfile reads. tarfile takes a damaged header for the end of the archive, and
    reads a long name of any length, so its reads are checked here."""

    def __init__(self, stream: BinaryIO, limit: int) -> None:
        self.stream = stream
        self.seek = stream.seek
        self.tell = stream.tell
        self.limit = limit
        self.last = b""

    def read(self, size: int) -> bytes:
        if size > self.limit + 512:
            raise ValueError(f"a member is larger than max_row_bytes={self.limit}.")
        self.last = self.stream.read(size)
        return self.last


def _open_archive(watched: _Watched) -> Any:
    import tarfile

    try:
        return tarfile.open(None, "r:", cast(Any, watched))
    except tarfile.ReadError:
        if suffix := missing_suffix(watched.last):
            raise ValueError(f"it is compressed. Add .{suffix} to its name.") from None
        raise


def _check_end(watched: _Watched) -> None:
    "tarfile stops at any block that is no header. Reading on also checks a compression's checksum."
    if watched.last != bytes(512):
        raise ValueError("the archive is damaged or cut short.")
    while rest := watched.stream.read(1 << 20):
        if rest.count(0) < len(rest):
            raise ValueError(
                "it goes on after the zeros that end an archive, so it is damaged, or several were "
                "joined. Pass those one by one, or unpack it with tar --ignore-zeros and pack it again."
            )


def _key_and_suffix(path: str) -> tuple[str, str] | None:
    "`None` for a file that belongs to no sample."
    folder, slash, name = path.removeprefix("./").rpartition("/")
    stem, _, suffix = name.partition(".")
    if not (stem and suffix) or folder.startswith("__MACOSX"):
        return None
    return (folder.rstrip("/") or folder) + slash + stem, suffix.lower()


def _samples(members: Iterator[tuple[str, str, Any, Any]]) -> Iterator[dict[str, Any]]:
    seen: set[str] = set()
    for key, group in itertools.groupby(members, operator.itemgetter(0)):
        found = [(suffix, data) for _, suffix, _, data in group]
        _check_neighbours(key, [suffix for suffix, _ in found], seen)
        yield {"__key__": key, **dict(found)}


def _check_neighbours(key: str, suffixes: Sequence[str], seen: set[str]) -> None:
    if key in seen or len(set(suffixes)) < len(suffixes):
        raise ValueError(
            f"the members of the sample {key!r} are repeated, or don't lie next to each other. Make "
            "the archive with tar --sort=name."
        )
    seen.add(key)


class _Members(Items):
    "Samples, whose large members may still lie in their file."

    def samples(self, rows: Array, want: Want) -> list[Any]:
        return [_read(self.items[i], want) for i in rows.tolist()]


def _read(sample: dict[str, Any], want: Want) -> dict[str, Any]:
    return {
        name: value.read() if type(value) is Span else snapshot(value, deep=want.private)
        for name, value in sample.items()
    }


class _Picked(Items):
    "Some members of each sample. One that is missing fails only its own row."

    def __init__(self, samples: list[dict[str, Any]], names: list[str]) -> None:
        self.names = ("__key__", *names)
        kept = [{k: v if k in self.names else None for k, v in s.items()} for s in samples]
        super().__init__(kept, lists="values")
        self.traits = replace(self.traits, rereadable=False)

    @property
    def kind(self) -> Hashable:
        return _Picked, self.names

    def _pick(self, sample: dict[str, Any]) -> dict[str, Any]:
        if missing := [name for name in self.names if name not in sample]:
            raise ValueError(
                f"The sample {sample['__key__']!r} has no member {missing[0]!r}. Its members are "
                f"{list(sample)[1:]}. Name only those that all have, pass "
                f"defaults={{{missing[0]!r}: None}}, or pass on_error='skip'."
            )
        return {name: sample[name] for name in self.names}

    def samples(self, rows: Array, want: Want) -> list[Any]:
        return [_read(self._pick(self.items[i]), want) for i in rows.tolist()]


class Tar(Format):
    suffixes = ("tar",)
    compressible = reads_to_count = True
    options = ("columns", "defaults", "max_row_bytes")

    def __init__(
        self,
        columns: list[str] | None = None,
        max_row_bytes: int = ROW_BYTES,
        defaults: dict[str, Any] | None = None,
    ) -> None:
        self.columns = columns
        self.defaults = defaults
        self.limit = max_row_bytes
        self.identity = f"tar, rows up to {max_row_bytes} bytes"

    def _members(
        self, file: File, offset: int, stop: int | None, read: bool
    ) -> Iterator[tuple[str, str, Any, Any]]:
        "The key, suffix, header and if asked for the bytes, of each member that belongs to a sample."
        with (
            file.open(offset, stop) as stream,
            _open_archive(watched := _Watched(stream, self.limit)) as archive,
        ):
            while member := archive.next():
                if member.size > self.limit:
                    raise ValueError(f"{member.name} is larger than max_row_bytes={self.limit}.")
                vars(archive)["members"].clear()  # it would keep every header
                named = _key_and_suffix(without_time(member.name, watched.last))
                if not named or member.isdir() or member.type == b"D":  # an incremental folder
                    continue
                if not member.isfile():
                    raise ValueError(
                        f"{member.name} is a link or a special file. Make the archive with "
                        "tar --dereference --hard-dereference."
                    )
                data = archive.extractfile(member).read() if read else None
                yield *named, member, data
            _check_end(watched)

    def _in_place(
        self, file: File, offset: int, stop: int | None
    ) -> Iterator[tuple[str, str, Any, Any]]:
        "As `_members`, for a plain local file. Large members are left where they lie."
        while True:
            members, offset = plain_members(file, offset, stop or file.size, self.limit)
            if not members:
                break
            for name, content in members:
                if named := _key_and_suffix(name):
                    yield *named, None, content
        if offset != stop:
            yield from self._members(file, offset, stop or file.size, True)

    def _starts(self, file: File) -> Iterator[int]:
        keys: set[str] = set()
        for key, group in itertools.groupby(
            self._members(file, 0, None, False), operator.itemgetter(0)
        ):
            _, suffixes, headers, _ = zip(*group)
            _check_neighbours(key, suffixes, keys)
            if sum(header.size for header in headers) > self.limit:
                raise ValueError(f"the sample {key!r} is larger than max_row_bytes={self.limit}.")
            yield headers[0].offset

    def stream(self, file: File, part: range, skip: int, size: int) -> Iterator[Source]:
        return self.scan(file, AS_ONE_RUN, 0, skip, size)

    def count(self, file: File) -> Entry:
        return runs_of(self._starts(file), 64, bool(file.compression))

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        start, *following = entry["starts"][chunk : chunk + 2]
        stop = following[0] if following else None
        if file.local and not file.compression and hasattr(os, "pread"):
            samples = _samples(self._in_place(file, start, stop))
        else:
            samples = _samples(self._members(file, 0 if file.compression else start, stop, True))
        if defaults := self.defaults:
            samples = (s | {k: v for k, v in defaults.items() if k not in s} for s in samples)
        lists = in_lists(rows_of_run(samples, entry, chunk, skip), size)
        if self.columns:
            return (_Picked(some, self.columns) for some in lists)
        return (_Members(some, lists="values") for some in lists)
