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
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar, cast

from jax_dataloader._base.checks import is_a, require
from jax_dataloader._base.failures import Changed, Outage, Unskippable, is_damage
from jax_dataloader._base.secrets import without_passwords, without_secrets
from jax_dataloader._base.threads import count_cores
from jax_dataloader._storage.arguments import Storage
from jax_dataloader._storage.cache import Cache
from jax_dataloader._storage.retrying import may_pass

if TYPE_CHECKING:
    import pyarrow as pa


COMPRESSIONS = {
    "gz": "gzip",
    "gzip": "gzip",
    "zst": "zstd",
    "zstd": "zstd",
    "bz2": "bz2",
    "xz": "xz",
}
REQUESTS = 64  # that run at once on a remote store, as they mostly wait
_WHOLE_REPLY = 32 << 20  # the largest file that may come whole each time a range of it is asked for
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "CRC", "mtime", "LastModified")
_VERSIONS_OF_LAST_RESORT = ("last_modified", "Last-Modified", "Content-MD5", "Digest", "created")


T = TypeVar("T")


def changed() -> Changed:
    return Changed("it has changed since its rows were counted. Build the FileDataset again.")


def _version(info: Mapping[str, Any]) -> str:
    "What changes when a file is written: its time, or the tag that its store gives it."
    found = map(info.get, (*_VERSIONS, *_VERSIONS_OF_LAST_RESORT))
    value = next((each for each in found if each is not None), "")
    return str(value.timestamp() if hasattr(value, "timestamp") else value)


def common_folder(paths: Sequence[str]) -> str:
    "Unlike `commonpath`, this leaves URLs as they are."
    low = min(paths)
    high = max(paths)
    same = next((i for i, (a, b) in enumerate(zip(low, high)) if a != b), len(low))
    return posixpath.dirname(low[:same])


def _with_defaults(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if url.startswith(("http://", "https://")):  # ranges must count the bytes as they are stored
        return {**options, "headers": {"Accept-Encoding": "identity", **options.get("headers", {})}}
    if url.startswith(("s3://", "s3a://")):  # botocore's own pool holds ten connections
        config = {
            "max_pool_connections": REQUESTS,
            "retries": {"total_max_attempts": 1},
        }  # we retry
        config |= options.get("config_kwargs", {})
        return {**options, "config_kwargs": config}
    return dict(options)


def describe_cause(error: Exception) -> str:
    "An HTTP file system reports any failure as a missing file, with the true one as its cause."
    if isinstance(error, FileNotFoundError):
        error = cast(Exception, error.__cause__ or error)
    else:
        error = error
    return without_secrets(f"{type(error).__name__}: {error}").removesuffix(": ")


class Store:
    "The file system of a path or URL. `root` is that path within it."

    def __init__(self, url: str | os.PathLike[str], storage: Storage | None = None) -> None:
        self.storage = storage or Storage()
        if not isinstance(url, str | os.PathLike):
            raise TypeError(f"A path must be a string or a Path, but got {url!r:.60}.")
        url, options, folder = self.storage.resolve(os.fspath(url))
        fsspec = require("fsspec", "files")
        self.fs, root = fsspec.core.url_to_fs(url, **_with_defaults(url, options))
        self.root: str = root
        self.local = is_a(self.fs, "fsspec.implementations.local", "LocalFileSystem")
        self.web = is_a(self.fs, "fsspec.implementations.http", "HTTPFileSystem")
        self.cache = None if self.local else self.storage.cache_in(folder)
        # As in zip://member::archive.zip, where the member's path alone names no file.
        self.archive = "".join(url.partition("::")[1:]) if hasattr(self.fs, "fo") else ""
        # fsspec's own `cat_file` opens the file, which would then read megabytes ahead.
        inherited = type(self.fs).cat_file is fsspec.AbstractFileSystem.cat_file
        self.unbuffered = {"cache_type": "none"} if inherited and not self.fs.async_impl else {}

    def address(self, path: str) -> str:
        "What opens a path outside this package."
        return path if self.local else f"{self.fs.unstrip_protocol(path)}{self.archive}"

    def file(self, path: str, info: Mapping[str, Any] | None = None) -> File:
        "A file as it is now, or as a listing has described it."
        if info is None or info["size"] is None:
            info = self.fs.info(path)
        if info["size"] is None:
            raise ValueError(
                f"Cannot read {without_secrets(path)}: its server doesn't say how large it is. "
                "Download it, or serve it with a Content-Length."
            )
        return File(self, path, info["size"], _version(info))

    def ask(self, request: Callable[[], T], path: str) -> T:
        "The answer to a request about a file. What keeps it from coming is an `Outage`."
        url = without_secrets(self.address(path))
        try:
            return request() if self.local else self.storage.retries(request, url, describe_cause)
        except Exception as error:  # each client has types of its own
            if isinstance(error, Unskippable) or (
                self.archive and not may_pass(error) and is_damage(error)
            ):
                raise
            hint = " Raise retry_for to wait longer. A saved state resumes." * (
                may_pass(error) and not self.local
            )
            raise Outage(f"Cannot read {url}: {describe_cause(error)}.{hint}") from (
                error if url == self.address(path) else None
            )

    def _request(self, file: File, start: int, stop: int) -> bytes:
        data: bytes = self.fs.cat_file(file.path, start=start, end=stop, **self.unbuffered)
        if len(data) not in (stop - start, file.size):
            self.fs.invalidate_cache(file.path)
            if self.file(file.path) != file:
                raise changed()
            raise ConnectionError(
                f"asked for {stop - start} bytes at offset {start}, but got {len(data)}"
            )
        return data

    def read(self, file: File, start: int, stop: int) -> bytes:
        "A range of a file's bytes, from the store itself."
        if (
            len(data := self.ask(partial(self._request, file, start, stop), file.path))
            == stop - start
        ):
            return data
        if file.size > _WHOLE_REPLY:
            raise ValueError("its server sends the whole file when asked for a part. Download it.")
        return data[start:stop]


class File(NamedTuple):
    "A file, as it was when it was listed."

    store: Store
    path: str
    size: int
    version: str  # empty if its store has no way to tell that it was replaced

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
        return COMPRESSIONS.get("gz" if last == "tgz" else last) if dot else None

    def has_changed(self) -> bool:
        if self.local:  # this runs for every batch of mapped files
            now = os.stat(self.path)
            return (now.st_size, str(now.st_mtime)) != (self.size, self.version)
        self.store.fs.invalidate_cache(self.path)
        return self.store.ask(partial(self.store.file, self.path), self.path) != self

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

    def copy(self, renew: bool = False) -> str:
        "The path of a whole copy in the cache."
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
        stream: Any = io.BufferedReader(Handle(self, start), size)
        if compression == "zstd":  # fsspec's choice may take a cut file for a whole one
            home = "compression" if sys.version_info >= (3, 14) else "backports"
            zstd = require(f"{home}.zstd", "files")
            window = zstd.DecompressionParameter.window_log_max
            stream = zstd.ZstdFile(stream, options={window: window.bounds()[1]})
        elif compression:
            stream = import_module("fsspec.compression").compr[compression](stream, mode="rb")
        return cast(BinaryIO, stream)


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
