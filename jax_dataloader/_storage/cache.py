"""What was fetched, in a local folder that processes share.

A remote file is kept in blocks of a megabyte, each in a file of its own. A block starts with a
checksum for each of its pages, and only the pages that were fetched are filled in. So a page that
is absent, half written or damaged looks the same, and is fetched. Readers take no lock. A writer
takes one only to make room, in a count of all files' sizes.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import BinaryIO, TypeAlias, cast

import numpy as np

from jax_dataloader._base.checks import require
from jax_dataloader._base.runs import consecutive
from jax_dataloader._storage.private import make_private_folder, open_private

_PAGE, _PAGES = 128 << 10, 8  # the bytes of a page, and the pages of a block
_SUM = 8  # the bytes of a checksum
_HEADER = _SUM * _PAGES
_DOWNLOAD = 16 << 20  # bytes in a request for a whole copy
_COUNT_BYTES = 64  # room for the file that holds the count
_writers = threading.Lock()  # so that a process's threads don't all poll the lock file
_OWN = re.compile(r"[0-9a-f]{32}\.(\d+|whole|part)")
Fetch: TypeAlias = Callable[[int, int], bytes]  # a range of a file's bytes


def _checksums(key: str, pages: range, data: memoryview) -> list[bytes]:
    digest = require("xxhash", "files").xxh3_64_digest
    seed = int(key[:16], 16)
    return [digest(data[i * _PAGE :][:_PAGE], seed ^ page) for i, page in enumerate(pages)]


def _by_block(pages: range, data: memoryview) -> Iterator[tuple[int, range, memoryview]]:
    "Each block that some pages lie in, with those of its own and their part of the data."
    for block in range(pages[0] // _PAGES, pages[-1] // _PAGES + 1):
        within = range(max(pages.start, block * _PAGES), min(pages.stop, (block + 1) * _PAGES))
        yield block, within, data[(within.start - pages.start) * _PAGE :][: len(within) * _PAGE]


class Cache:
    "A file is known to it by a `key` of 32 hexadecimal digits, which stands for its URL and version."

    def __init__(self, folder: str, limit: int | None) -> None:
        require("filelock", "files")
        self.folder = os.path.join(
            os.path.abspath(os.path.expanduser(folder)), "jax_dataloader-cache"
        )
        make_private_folder(self.folder)
        self.limit = limit or (shutil.disk_usage(self.folder).free + (self._used() or 0)) // 2
        self.too_small = False  # for the dataset
        with suppress(OSError), self._locked():  # an earlier run may have had a higher limit
            self._make_room(0)

    def _locked(self, name: str = "lock") -> AbstractContextManager[object]:
        lock = require("filelock", "files").FileLock(f"{self.folder}/{name}", mode=0o600)
        return cast("AbstractContextManager[object]", lock.acquire(poll_interval=0.002))

    def _used(self) -> int | None:
        with suppress(OSError, ValueError), open(f"{self.folder}/used", "rb") as file:
            count, check = map(int, file.read().split())
            return count if check == -count else None
        return None

    def _evict(self, size: int) -> int:
        "Count the files, and if `size` more bytes don't fit, remove the oldest. Gives what is left."
        with os.scandir(self.folder) as entries:
            own = {entry.path: entry.stat() for entry in entries if _OWN.fullmatch(entry.name)}
        used = sum(stat.st_size for stat in own.values())
        if used + size <= self.limit - _COUNT_BYTES:
            return used
        for path in sorted(own, key=lambda path: own[path].st_mtime):
            if used + size <= 0.9 * self.limit - _COUNT_BYTES:
                break
            os.remove(path)
            used -= own[path].st_size
        return used

    def _make_room(self, size: int) -> None:
        "Count in `size` more bytes. If they don't fit, remove the oldest tenth."
        used = self._used()
        if used is None or used + size > self.limit - _COUNT_BYTES:
            used = self._evict(size)
        with open(os.open(f"{self.folder}/used", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.write(b"%24d %24d" % (used + size, -used - size))

    def _reserve(self, sizes: dict[str, int]) -> None:
        "Make the files of these names that are missing or of another size."

        def missing() -> dict[str, int]:
            paths = {f"{self.folder}/{name}": size for name, size in sizes.items()}
            return {
                p: size
                for p, size in paths.items()
                if not os.path.isfile(p) or os.path.getsize(p) != size
            }

        if missing():
            with _writers, self._locked():
                needed = missing()
                total = sum(needed.values())
                if total > self.limit - _COUNT_BYTES:
                    raise OSError(errno.ENOSPC, f"it doesn't fit into cache_bytes={self.limit:,}")
                self._make_room(total)
                for path, size in needed.items():
                    with open(path, "ab", buffering=0, opener=open_private) as file:
                        file.truncate(size)

    def _load(self, key: str, block: int, pages: range, into: memoryview) -> list[int]:
        "Read some pages of a block, and give the numbers of those that aren't sound."
        try:
            with open(f"{self.folder}/{key}.{block}", "rb", buffering=0) as file:
                sums = file.read(_HEADER)
                file.seek(pages.start % _PAGES * _PAGE, 1)
                into = into[: file.readinto(into)]
        except OSError:
            return list(pages)
        found = _checksums(key, pages, into)
        return [
            page for page, each in zip(pages, found) if sums[page % _PAGES * _SUM :][:_SUM] != each
        ]

    def holds(self, key: str, offset: int) -> bool:
        "Whether a byte seems to be here. Its page isn't checked."
        block, page = divmod(offset // _PAGE, _PAGES)
        with suppress(OSError), open(f"{self.folder}/{key}.{block}", "rb", buffering=0) as file:
            return any(file.read(_HEADER)[page * _SUM :][:_SUM])
        return False

    def _keep(self, key: str, size: int, pages: range, data: memoryview) -> None:
        blocks = list(_by_block(pages, data))
        self._reserve(
            {
                f"{key}.{b}": _HEADER + min(_PAGES * _PAGE, size - b * _PAGES * _PAGE)
                for b, _, _ in blocks
            }
        )
        for block, within, part in blocks:
            with open(f"{self.folder}/{key}.{block}", "r+b", buffering=0) as file:
                file.seek(_HEADER + within.start % _PAGES * _PAGE)
                file.write(part)
                file.seek(within.start % _PAGES * _SUM)
                file.write(b"".join(_checksums(key, within, part)))

    def read(self, key: str, size: int, start: int, stop: int, fetch: Fetch) -> memoryview:
        "A range of a file of `size` bytes."
        wanted = range(start // _PAGE, -(-stop // _PAGE))
        low = wanted.start * _PAGE
        out = np.empty(min(wanted.stop * _PAGE, size) - low, np.uint8).data
        missing = [page for each in _by_block(wanted, out) for page in self._load(key, *each)]
        if missing and self.too_small and stop - start < _PAGE:
            return memoryview(fetch(start, stop))  # the rest of a page would be evicted unread
        for first, end in consecutive(np.array(missing)):
            data = memoryview(fetch(first * _PAGE, min(end * _PAGE, size)))
            if len(data) == len(out):
                out = data
            else:
                out[first * _PAGE - low :][: len(data)] = data
            with suppress(OSError):  # a full disk costs only another fetch
                self._keep(key, size, range(first, end), data)
        return out[start - low : stop - low]

    def whole(self, key: str, size: int, fetch: Fetch, renew: bool = False) -> BinaryIO:
        "A plain copy, opened, for a format that has checksums of its own."
        path = f"{self.folder}/{key}.whole"
        if not renew and (copy := _opened(path)):
            return copy
        # No more copies are made at once than half the cache holds.
        locks = min(max(self.limit // (2 * size), 1), 256)
        with self._locked(f"lock-{int(key[:8], 16) % locks}"):
            if not renew and (copy := _opened(path)):
                return copy
            return self._download(key, size, fetch)

    def _download(self, key: str, size: int, fetch: Fetch) -> BinaryIO:
        part = f"{self.folder}/{key}.part"
        while not (copy := _opened(part, "r+b")) or os.fstat(copy.fileno()).st_size != size:
            self._reserve({f"{key}.part": size})
        for start in range(0, size, _DOWNLOAD):
            copy.write(fetch(start, min(start + _DOWNLOAD, size)))
        copy.flush()
        with self._locked(), suppress(FileNotFoundError):  # it may have been evicted meanwhile
            os.replace(part, f"{self.folder}/{key}.whole")
        return copy


def _opened(path: str, mode: str = "rb") -> BinaryIO | None:
    with suppress(FileNotFoundError):
        return cast(BinaryIO, open(path, mode))
    return None
