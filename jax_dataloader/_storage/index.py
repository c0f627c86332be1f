"""Count each file once, and keep the counts. nbs/stored.md has the format."""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

from jax_dataloader._base.checks import require
from jax_dataloader._base.failures import Failure, Outage, attempt, is_damage
from jax_dataloader._base.naming import common_folder
from jax_dataloader._base.secrets import without_passwords, without_secrets
from jax_dataloader._base.threads import in_threads
from jax_dataloader._storage.private import make_private_folder, open_private
from jax_dataloader._storage.retrying import may_pass
from jax_dataloader._storage.storage import File, Store, threads_for
from jax_dataloader._storage.versions import bare

Entry: TypeAlias = dict[str, Any]  # what a format has found in a file

_LOCAL_PAUSE, _REMOTE_PAUSE = 0.2, 5.0  # the fewest seconds between two saves during a count
_PAUSE_IN_SAVES = 20  # and at least this many times as long as a save takes
_LONG_COUNT = 10**10  # bytes
_MARK = "jax_dataloader index"


class Counting(Protocol):
    "What the index needs of a format."

    @property
    def identity(self) -> str: ...
    @property
    def counts_follow_file(self) -> bool: ...
    @property
    def reads_to_count(self) -> bool: ...
    def may_be_empty(self, file: File) -> bool: ...
    def count(self, file: File) -> Entry: ...
    def explained(self, read: Callable[[File], Entry], file: File) -> Entry: ...


def _checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


class Index:
    "The index at a store's `root`. If the user has `given` it, a failure to write it is warned of."

    def __init__(self, store: Store, given: bool) -> None:
        self.store = store
        self.fs = store.fs
        self.path = store.root
        self.local = store.local
        self.given = given
        self.holds_passwords = False  # as the first release wrote them; it is then written again

    @classmethod
    def default(cls, files: list[File]) -> Index:
        "One in the user's cache. It is named after the first file, so that datasets seldom share it."
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name = hashlib.sha256(os.fsencode(files[0].key)).hexdigest()[:32]
        return cls(Store(f"{cache}/jax_dataloader/{name}.json"), given=False)

    def _load(self) -> dict[str, Any]:
        try:
            self.fs.invalidate_cache(self.path)
            text = self.store.ask(partial(self.fs.cat_file, self.path), self.path)
        except Outage as error:
            if may_pass(error):
                raise
            return {}
        saved = attempt(json.loads, text)
        if isinstance(saved, dict) and isinstance(saved.get(_MARK), dict):
            entries = {without_passwords(key): value for key, value in saved[_MARK].items()}
            self.holds_passwords = entries.keys() != saved[_MARK].keys()
            return entries
        is_json = (
            type(saved) is not Failure
            or type(attempt(json.loads, text.partition(b"\n")[0])) is dict
        )
        if self.given and is_json and len(text) > 64 and _MARK[:8].encode() not in text[:64]:
            raise ValueError(
                f"index={self.path!r} holds other JSON, which must not be overwritten. Name a new file."
            )
        return {}

    def _save(self, changes: dict[str, Any]) -> None:
        "Add to what is there now, which another host may have written. `None` drops an entry."
        entries = {
            key: value for key, value in {**self._load(), **changes}.items() if value is not None
        }
        text = json.dumps({_MARK: entries}).encode()
        local = self.local
        unfinished = f"{posixpath.dirname(self.path)}/.{os.urandom(8).hex()}.tmp"
        try:
            if local:
                self._write_local(unfinished, text)
            else:  # an object appears whole or not at all
                self.fs.pipe_file(self.path, text)
        except Exception as error:  # each client has types of its own
            if local:
                with suppress(OSError):
                    os.remove(unfinished)
            if self.given:
                warnings.warn(
                    "The index can't be written, so the files will be counted again: "
                    + without_secrets(str(error)),
                    stacklevel=2,
                )

    def _write_local(self, unfinished: str, text: bytes) -> None:
        "An index that the user has named may be for others to read. Ours is private."
        if self.given:
            os.makedirs(posixpath.dirname(self.path), exist_ok=True)
        else:
            make_private_folder(posixpath.dirname(self.path))
        with open(unfinished, "wb", opener=None if self.given else open_private) as file:
            file.write(text)
        os.replace(unfinished, self.path)

    def _keeps(self, reader: Counting) -> bool:
        return self.given or reader.counts_follow_file

    def drop(self, file: File, reader: Counting) -> None:
        if self._keeps(reader):
            self._save({_key(reader, file): None})

    @contextmanager
    def _saving(self) -> Iterator[dict[str, Any]]:
        """Records that are put into this dict are written soon, so a process that is killed keeps
        them. A handler for SIGTERM would displace JAX's, which Python can't see or restore."""
        changes: dict[str, Any] = {}
        done = threading.Event()

        def save_often() -> None:
            pause = least = _LOCAL_PAUSE if self.local else _REMOTE_PAUSE
            written = 0
            while not done.wait(pause):
                if len(changes) > written:
                    start = time.monotonic()
                    written = len(changes)
                    attempt(self._save, changes.copy())  # the last save reports what is wrong
                    pause = max(least, _PAUSE_IN_SAVES * (time.monotonic() - start))

        saver = threading.Thread(target=save_often, name="jdl-index", daemon=True)
        saver.start()
        try:
            yield changes
        finally:  # what was counted before an error or Ctrl-C is kept
            done.set()
            saver.join()
            if changes or self.holds_passwords:
                self._save(changes.copy())

    def entries(self, files: list[File], reader: Counting, skip: bool = False) -> list[Entry]:
        "Each file's entry, counted now if it is missing or stale. With `skip`, a bad file's is an `error`."
        saved = self._load() if self._keeps(reader) else {}
        found = {file: entry for file in files if (entry := _current(saved, reader, file))}
        missing = [file for file in dict.fromkeys(files) if file not in found]
        if missing or self.holds_passwords:
            names = _names_under_one_folder(files) if self.given else {}
            saving: AbstractContextManager[dict[str, Any]]
            saving = self._saving() if self._keeps(reader) else nullcontext({})
            with saving as changes:
                found |= _Count(reader, skip, names, changes).of(missing, saved)
        return [found[file] for file in files]


def _key(reader: Counting, file: File) -> str:
    return f"{reader.identity} {file.key}"


def _is_whole(record: Any) -> bool:
    return isinstance(record, list) and record[3:] == [_checksum(record[:3])]


def _current(saved: dict[str, Any], reader: Counting, file: File) -> Entry | None:
    "The file's entry, unless it is missing, damaged or stale."
    record: Any = saved.get(_key(reader, file)) if file.version and file.size else None
    if _is_whole(record) and (record[0], bare(record[1])) == (file.size, bare(file.version)):
        return cast("Entry", record[2])
    return None


class _Count(NamedTuple):
    "Counts files, and puts each one's record into `changes` as soon as it is done."

    reader: Counting
    skip: bool
    names: dict[File, str]  # relative ones, if the index may move with its data
    changes: dict[str, Any]

    def _keep(self, file: File, entry: Entry) -> Entry:
        stored: Entry = json.loads(json.dumps(entry))
        record = [file.size, file.version, stored]
        self.changes[_key(self.reader, file)] = [*record, _checksum(record)]
        return stored

    def _one(self, file: File) -> Entry:
        entry = count_one(self.reader, self.skip, file)
        if "error" in entry:  # it is not kept, so the next run tries again
            return entry
        if self.names:
            entry = {**entry, "name": self.names[file], "ends_crc": _fingerprint(file)}
        return self._keep(file, entry)

    def of(self, files: list[File], saved: dict[str, Any]) -> dict[File, Entry]:
        names = {file: self.names[file] for file in files} if self.names else {}
        moved = _moved(saved, self.reader.identity, names)
        found = {file: self._keep(file, entry) for file, entry in moved}
        if left := [file for file in files if file not in found]:
            _warn_of_a_long_count(left, self.reader)
            entries = in_threads(self._one, left, threads_for(left), "jdl-count")
            progress = require("tqdm", "files").tqdm
            counted = list(progress(entries, "Counting rows", len(left), unit="file", leave=False))
            found.update(zip(left, counted))
        return found


def _names_under_one_folder(files: list[File]) -> dict[File, str]:
    start = len(common_folder([file.url for file in files]))
    return {file: file.url[start:] for file in files}


def _fingerprint(file: File) -> int:
    "A copy has another time or tag than its original, so its two ends stand in for those."
    ends = file.read(0, min(4096, file.size)), file.read(max(0, file.size - 4096), file.size)
    return zlib.crc32(b"".join(ends))


def _moved(
    saved: dict[str, Any], identity: str, names: dict[File, str]
) -> Iterator[tuple[File, Entry]]:
    "The files that have an entry from where they lay before, by their relative `names`."
    here = {f"{identity} {file.key}" for file in names}
    earlier = {}
    for key, record in saved.items():
        elsewhere = key.startswith(f"{identity} ") and key not in here
        if elsewhere and _is_whole(record) and "name" in record[2]:
            earlier[record[2]["name"], record[0]] = record[2]
    # A file that has an entry of its own, a stale one, was changed where it lies.
    known = [
        f for f in names if (names[f], f.size) in earlier and f"{identity} {f.key}" not in saved
    ]
    for file, ends in zip(known, in_threads(_fingerprint, known, threads_for(known), "jdl-count")):
        if ends == (entry := earlier[names[file], file.size])["ends_crc"]:
            yield file, entry


def _warn_of_a_long_count(files: list[File], reader: Counting) -> None:
    remote = sum(file.size for file in files if not file.local)
    if reader.reads_to_count and remote > _LONG_COUNT:
        warnings.warn(
            f"Counting the rows will read {remote / 1e9:,.0f} GB of remote files. To start at once, "
            "pass FileDataset count=False; to count only once for all hosts, index=.",
            stacklevel=2,
        )


def count_one(reader: Counting, skip: bool, file: File) -> Entry:
    if not file.size:
        if reader.may_be_empty(file):
            return {"counts": []}
        if skip:
            return {"error": "it has 0 bytes"}
        raise ValueError(
            f"Cannot read {file.url}: it has 0 bytes. If its writer failed, write it again; "
            "otherwise remove it."
        )
    try:
        return reader.explained(reader.count, file)
    except Exception as error:
        if skip and is_damage(error):
            return {"error": repr(error)}
        raise
