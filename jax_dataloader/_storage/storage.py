"""Read the bytes of a file, locally or in an object store, through fsspec.

A `Handle` keeps no file open between two reads. So any number of files can be read side by side,
under any limit on open files.

A URL's password and signature are secrets. They stay in `File.path`, and no message, index or state
is made from that.
"""

from __future__ import annotations

import hashlib
import io
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar, cast

from jax_dataloader._base.checks import require
from jax_dataloader._base.failures import Outage, Unskippable, http_status, is_damage
from jax_dataloader._base.naming import common_folder
from jax_dataloader._base.secrets import without_passwords, without_secrets
from jax_dataloader._base.threads import count_cores
from jax_dataloader._storage.arguments import Storage
from jax_dataloader._storage.cache import Cache
from jax_dataloader._storage.clients import REQUESTS, Local, Web, client_for, with_defaults
from jax_dataloader._storage.compression import COMPRESSIONS, decompressed
from jax_dataloader._storage.retrying import may_pass
from jax_dataloader._storage.versions import Stamps, changed

if TYPE_CHECKING:
    import pyarrow as pa


T = TypeVar("T")
_ABSENT = (FileNotFoundError, NotADirectoryError)


def describe_cause(error: Exception) -> str:
    "With the HTTP status, which a client may have left in the error's cause."
    text = without_secrets(f"{type(error).__name__}: {error}").removesuffix(": ")
    text = " ".join(text.split())
    status = http_status(error) or (error.__cause__ and http_status(error.__cause__))
    if text.startswith("OSError: Forbidden"):  # gcsfs keeps no status
        status = 403
    return f"{text} (HTTP {status})" if status and str(status) not in text.split() else text


class Store:
    "The file system of a path or URL. `root` is that path within it."

    def __init__(self, url: str | os.PathLike[str], storage: Storage | None = None) -> None:
        self.storage = storage or Storage()
        if not isinstance(url, str | os.PathLike):
            raise TypeError(f"A path must be a string or a Path, but got {url!r:.60}.")
        url, options, folder = self.storage.resolve(os.fspath(url))
        options = with_defaults(url, options, self.storage.silence)
        self.fs, root = require("fsspec", "files").core.url_to_fs(url, **options)
        self.root: str = root
        self.client = client_for(self.fs, self.storage.silence)
        self.local = isinstance(self.client, Local)
        self.web = isinstance(self.client, Web)
        self.cache = None if self.local else self.storage.cache_in(folder)
        # As in zip://member::archive.zip, where the member's path alone names no file.
        self.archive = "".join(url.partition("::")[1:]) if hasattr(self.fs, "fo") else ""
        self.storage.forget_listings(self.fs)

    def address(self, path: str) -> str:
        "What opens a path outside this package."
        return path if self.local else f"{self.fs.unstrip_protocol(path)}{self.archive}"

    def info(self, path: str) -> Mapping[str, Any] | None:
        "`None` only if nothing is there. fsspec's `exists` and `isdir` say so of any failure."
        try:
            return self.ask(partial(self.client.info, path), path, _ABSENT)
        except _ABSENT:
            return None

    def is_folder(self, path: str) -> bool:
        info = self.info(path)
        return info is not None and info["type"] == "directory"

    def file(self, path: str, info: Mapping[str, Any] | None = None) -> File:
        "A file as it is now, or as a listing has described it."
        if info is None or info["size"] is None:
            info = self.info(path)
        if info is None:
            raise FileNotFoundError(f"There is no file {without_secrets(self.address(path))!r}.")
        if info["size"] is None:
            raise ValueError(
                f"Cannot read {without_secrets(path)}: its server doesn't say how large it is. "
                "Download it, or serve it with a Content-Length."
            )
        return File(self, path, info["size"], self.client.stamps(info))

    def ask(
        self, request: Callable[[], T], path: str, answers: tuple[type[Exception], ...] = ()
    ) -> T:
        """The answer to a request about a path, which may be an error of the types `answers`.
        What keeps it from coming is an `Outage`."""
        url = without_secrets(self.address(path))
        try:
            return request() if self.local else self.storage.retries(request, url, describe_cause)
        except Exception as error:  # each client has types of its own
            passing = may_pass(error) and not self.local
            damaged_archive = self.archive and not passing and is_damage(error)
            if isinstance(error, (Unskippable, *answers)) or damaged_archive:
                raise
            message = f"Cannot read {url}: {describe_cause(error)}."
            if passing:
                message += " Raise retry_for to wait longer. A saved state resumes."
            has_secrets = url != self.address(path)
            raise Outage(message) from (None if has_secrets else error)

    def _request(self, file: File, start: int, stop: int) -> bytes:
        try:
            data = self.client.fetch(file, start, stop)
        except Exception as error:
            # A range or a version that is gone: the file may have been replaced.
            if not (isinstance(error, Unskippable) or may_pass(error)):
                self._refuse_if_changed(file)
            raise
        if len(data) == stop - start:
            return data
        if len(data) == file.size:
            return data[start:stop]
        self._refuse_if_changed(file)
        raise ConnectionError(
            f"asked for {stop - start} bytes at offset {start}, but got {len(data)}"
        )

    def _refuse_if_changed(self, file: File) -> None:
        if self.client.has_changed(file):
            raise changed()

    def read(self, file: File, start: int, stop: int) -> bytes:
        "A range of a file's bytes, from the store itself."
        return self.ask(partial(self._request, file, start, stop), file.path)


class File(NamedTuple):
    "A file, as it was when it was listed."

    store: Store
    path: str
    size: int
    stamps: Stamps

    @property
    def version(self) -> str:
        "Empty if its store has no way to tell that it was replaced."
        return self.stamps[0][1] if self.stamps else ""

    @property
    def local(self) -> bool:
        return self.store.local

    @property
    def url(self) -> str:
        "Its name in messages."
        return without_secrets(self.store.address(self.path))

    @property
    def key(self) -> str:
        "Tells it from any other file, also from one whose URL differs only in the query."
        address = without_passwords(self.store.address(self.path))
        if address == self.url:
            return address
        return f"{self.url}#{hashlib.sha256(address.encode()).hexdigest()[:16]}"

    @property
    def has_secrets(self) -> bool:
        "Then a client's own errors may hold them too."
        return self.url != self.store.address(self.path)

    @property
    def name(self) -> str:
        "The last part of its path."
        return posixpath.basename(without_secrets(self.path))

    @property
    def relative(self) -> str:
        "Its path under the folder that was given, or under the part of a pattern that is one."
        path = without_secrets(self.path)
        root = without_secrets(self.store.root).rstrip("/")
        return path[len(common_folder([path, f"{root}/"])) :].lstrip("/")

    @property
    def suffix(self) -> str:
        "The suffix before that of its compression."
        parts = self.name.lower().replace(".tgz", ".tar.gz").split(".")[1:]
        return "".join(parts[-2:-1] if self.compression else parts[-1:])

    @property
    def compression(self) -> str | None:
        _, dot, last = self.name.lower().rpartition(".")
        return COMPRESSIONS.get(last) if dot else None

    def check_unchanged(self) -> None:
        "Each read of a remote file is tied to its version, so only a local one needs this."
        if self.local and self.store.client.has_changed(self):
            raise changed()

    @property
    def cache(self) -> Cache | None:
        "A file is cached only if its store can tell when it is replaced."
        return self.store.cache if self.version else None

    def _cache_key(self) -> str:
        return hashlib.sha256(os.fsencode(f"{self.key} {self.size} {self.version}")).hexdigest()[
            :32
        ]

    def read(self, start: int, stop: int) -> bytes:
        return bytes(self.view(start, stop))

    def view(self, start: int, stop: int) -> bytes | memoryview:
        "As `read`, without a copy of what the cache gives."
        if stop > self.size and stop > start:
            raise ValueError("it is cut short: what it says of itself reaches past its end.")
        if stop <= start or not self.cache:
            return self.store.read(self, start, stop) if stop > start else b""
        return self.cache.read(
            self._cache_key(), self.size, start, stop, partial(self.store.read, self)
        )

    def at_hand(self, offset: int) -> bool:
        "Whether the cache has this byte."
        return bool(self.cache and self.cache.holds(self._cache_key(), offset))

    def copy(self, renew: bool = False) -> BinaryIO:
        "A whole copy in the cache. While it is open, it can be read even if it is evicted."
        return cast(Cache, self.cache).whole(
            self._cache_key(), self.size, partial(self.store.read, self), renew
        )

    def mapped(self) -> pa.Buffer:
        "A local file's bytes. Unlike an `mmap`, this keeps no file open."
        with require("pyarrow", "files").memory_map(self.path) as memory:
            return memory.read_buffer()

    def open(self, start: int = 0, stop: int | None = None) -> BinaryIO:
        "Its bytes, decompressed. `stop` says where reading is expected to end."
        compression = self.compression
        most = 256 << 10 if self.local else 2 << 20
        size = most if stop is None or compression else max(min(stop - start, most), 512)
        return decompressed(io.BufferedReader(Handle(self, start), size), compression)


class Handle(io.RawIOBase):
    "A file object that asks for each range of bytes anew."

    def __init__(self, file: File, position: int = 0) -> None:
        self.file = file
        self.position = position
        self.ahead = memoryview(b"")
        self.ahead_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def fetch_ahead(self, start: int, stop: int) -> None:
        "Get these bytes in one request, since they will be read in many pieces."
        self.ahead = memoryview(self.file.view(start, min(stop, self.file.size)))
        self.ahead_start = start

    def _next(self, size: int) -> bytes | memoryview:
        start = self.position
        end = self.file.size
        stop = max(start, end if size < 0 else min(start + size, end))
        self.position = stop
        first = self.ahead_start
        if first <= start and stop <= first + len(self.ahead):
            return self.ahead[start - first : stop - first]
        return self.file.view(start, stop)

    def read(self, size: int = -1) -> bytes:
        return bytes(self._next(size))

    def read_buffer(self, size: int = -1) -> bytes | memoryview:
        "pyarrow calls this in place of `read`, which saves a copy."
        return self._next(size)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def threads_for(files: Iterable[File]) -> int:
    "How many threads read these files."
    return min(count_cores(), 16) if all(file.local for file in files) else REQUESTS
