"""Files appear whole, and a marker stands beside them until the last one has.

The marker is JSON: for the next file, and for the one before it, where in the dataset that file
starts. It is renewed before a file appears, so it always has the start of the first file that is
missing.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._formats.format import Entry
from jax_dataloader._formats.saves.layout import UNFINISHED, part_name, part_number
from jax_dataloader._formats.saves.reader import Saved, save_header
from jax_dataloader._storage.listing import walk
from jax_dataloader._storage.storage import Store, describe_cause

T = TypeVar("T")
_PARTIAL = ".jdl-partial"  # the name of a file while it is written


class Folder:
    "Nothing is touched until it is `claimed`."

    def __init__(self, store: Store, resume: bool) -> None:
        self.store = store
        self.fs = store.fs
        self.root = store.root.rstrip("/")
        self.resume = resume
        self.url = without_secrets(store.address(self.root))
        self.parts, self.marked = self._look()

    def _look(self) -> tuple[int, bool]:
        "How many files are finished, and whether the marker is there."
        self.fs.invalidate_cache()
        info = self.store.info(self.root)
        if info and info["type"] != "directory":
            raise FileExistsError(f"{self.url} is a file. Save to a new or empty folder.")
        found = walk(self.store, self.root, (".",), 1) if info else ()
        names = {path[len(self.root) + 1 :] for path, _ in found}
        count = sum(part_number(name) is not None for name in names)
        others = sorted(names - {UNFINISHED, *map(part_name, range(count))})
        if others or (names and not self.resume):
            hint = "" if others else ", or pass resume=True to complete the save that is there"
            raise FileExistsError(
                f"{self.url} holds {(others or sorted(names))[0]}. Save to a new or empty folder{hint}."
            )
        return count, UNFINISHED in names

    def header(self, number: int) -> Entry:
        return Saved().explained(save_header, self.store.file(f"{self.root}/{part_name(number)}"))

    def has_last_file(self) -> bool:
        return bool(self.parts and self.header(self.parts - 1)["last"])

    def rows(self) -> int:
        "In the files that were finished before."
        return sum(sum(self.header(number)["counts"]) for number in range(self.parts))

    def _retried(self, request: Callable[[], T]) -> T:
        if self.store.local:
            return request()
        return self.store.storage.retries(request, self.url, describe_cause)

    def _read_marker(self) -> bytes:
        return cast(bytes, self._retried(partial(self.fs.cat_file, f"{self.root}/{UNFINISHED}")))

    def _create_marker(self) -> bool:
        "Whether it is ours. A request that seemed to fail may have made it."
        ours = json.dumps({"writer": os.urandom(8).hex()}).encode()
        try:
            self._retried(
                partial(self.fs.pipe_file, f"{self.root}/{UNFINISHED}", ours, mode="create")
            )
        except FileExistsError:
            return self._read_marker() == ours
        return True

    def next_start(self) -> dict[str, Any]:
        "Where the first file that is missing starts."
        try:
            start: dict[str, Any] = json.loads(self._read_marker())[str(self.parts)]
        except (FileNotFoundError, ValueError, KeyError):
            raise ValueError(
                f"Cannot resume the save in {self.url}: files were removed from it. Save to a new folder."
            ) from None
        return start

    @contextmanager
    def claimed(self) -> Iterator[None]:
        "While this lasts, other saves are refused. A process that dies gives up its lock."
        busy = FileExistsError(f"Another save is writing to {self.url}. Save to a new folder.")
        self._retried(partial(self.fs.makedirs, self.root, exist_ok=True))
        with ExitStack() as stack:
            if self.store.local and sys.platform != "win32":
                import fcntl

                handle = os.open(self.root, os.O_RDONLY)
                stack.callback(os.close, handle)
                try:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:  # some network file systems have no locks
                    if isinstance(error, BlockingIOError):
                        raise busy from None
            if self._look() != (self.parts, self.marked):
                raise busy
            if not (self.marked or self._create_marker()):
                raise busy
            yield

    def write(self, name: str, fill: Callable[[BinaryIO], object]) -> None:
        path = f"{self.root}/{name}"
        unfinished = f"{self.root}/{_PARTIAL}"
        if self.store.local:
            with open(unfinished, "wb") as file:
                fill(file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, path)
            return
        # A remote file that is closed early would stay, so it is written here first.
        with tempfile.TemporaryDirectory() as scratch:
            with open(f"{scratch}/part", "wb") as file:
                fill(file)
            if self.fs.async_impl:  # an object appears whole or not at all
                self._retried(lambda: self.fs.put_file(file.name, path))
            else:
                self.fs.put_file(file.name, unfinished)
                self.fs.mv(unfinished, path)

    def note_starts(self, starts: Mapping[int, object]) -> None:
        self.write(UNFINISHED, lambda file: file.write(json.dumps(starts).encode()))

    def finish(self) -> None:
        with suppress(FileNotFoundError):  # a request that seemed to fail has removed it
            self._retried(partial(self.fs.rm_file, f"{self.root}/{UNFINISHED}"))
        self.fs.invalidate_cache()
