"""Count each file once, and keep the counts. nbs/stored.md has the format."""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from jax_dataloader._base.checks import require
from jax_dataloader._base.failures import Failure, Outage, attempt, is_damage
from jax_dataloader._base.secrets import without_passwords, without_secrets
from jax_dataloader._base.threads import in_threads
from jax_dataloader._storage.private import make_private_folder, open_private
from jax_dataloader._storage.retrying import may_pass
from jax_dataloader._storage.storage import File, Store, threads_for
from jax_dataloader._storage.versions import bare

if TYPE_CHECKING:
    from jax_dataloader._formats.format import Entry, Format

_MARK = "jax_dataloader index"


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

    def drop(self, file: File, reader: Format) -> None:
        self._save({f"{reader.identity} {file.key}": None})

    def entries(self, files: list[File], reader: Format, skip: bool = False) -> list[Entry]:
        "Each file's entry, counted now if it is missing or stale. With `skip`, a bad file's is an `error`."
        saved = self._load()
        found = {}
        uncounted = {}
        for file in files:
            key = f"{reader.identity} {file.key}"
            record: Any = saved.get(key) if file.version and file.size else None
            whole = isinstance(record, list) and record[3:] == [_checksum(record[:3])]
            if whole and (record[0], bare(record[1])) == (file.size, bare(file.version)):
                found[file] = record[2]
            else:
                uncounted[file] = key
        counted = {}
        try:
            for entry, (file, key) in zip(
                _count_all(list(uncounted), reader, skip), uncounted.items()
            ):
                if "error" in entry:  # it is not kept, so the next run tries again
                    found[file] = entry
                    continue
                record = [file.size, file.version, json.loads(json.dumps(entry))]
                counted[key] = [*record, _checksum(record)]
                found[file] = record[2]
        finally:  # what was counted before an error or Ctrl-C is kept
            if counted or self.holds_passwords:
                self._save(counted)
        return [found[file] for file in files]


def _count_one(reader: Format, skip: bool, file: File) -> Entry:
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


def _count_all(files: list[File], reader: Format, skip: bool) -> Iterator[Entry]:
    if files:
        entries = in_threads(
            partial(_count_one, reader, skip), files, threads_for(files), "jdl-count"
        )
        progress = require("tqdm", "files").tqdm
        yield from progress(entries, "Counting rows", len(files), unit="file", leave=False)
