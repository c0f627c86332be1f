"""`storage_options`, `cache`, `cache_bytes` and `retry_for`, which every dataset of files takes."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

from jax_dataloader._base.checks import check_optional_int, check_seconds
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._storage.cache import Cache
from jax_dataloader._storage.retrying import Retries

RETRY_FOR = 120
_FSSPEC_CACHES = ("simplecache", "filecache", "blockcache")


class Storage:
    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_bytes: float | None = None,
        retry_for: float = RETRY_FOR,
    ) -> None:
        if not isinstance(cache, str | os.PathLike | None) or "://" in str(cache):
            raise TypeError(
                f"cache must be a local folder, but got {without_secrets(repr(cache))}."
            )
        check_seconds("retry_for", retry_for)
        whole = isinstance(cache_bytes, float) and cache_bytes.is_integer()  # as 50e9 is
        self.limit = check_optional_int(
            "cache_bytes", int(cache_bytes or 0) if whole else cache_bytes
        )
        self.options = dict(options or {})
        self.folder = None if cache is None else os.fspath(cache)
        self.retries = Retries(retry_for)
        self.caches = dict[str, Cache]()

        self.silence = min(max(retry_for, 10), 60)  # seconds, after which a request is made again
        self.refreshed: set[int] = set()

    def forget_listings(self, fs: Any) -> None:
        "A file system keeps its listings, which may be stale. Once for each dataset is enough."
        if id(fs) not in self.refreshed:
            self.refreshed.add(id(fs))
            fs.invalidate_cache()

    def cache_in(self, folder: str | None) -> Cache | None:
        if folder and folder not in self.caches:
            path = tempfile.mkdtemp() if folder == "TMP" else folder  # as fsspec has it
            self.caches[folder] = Cache(path, self.limit)
            if folder == "TMP":
                weakref.finalize(self, _remove, path, os.getpid())
        return self.caches.get(folder or "")

    def resolve(self, url: str) -> tuple[str, dict[str, Any], str | None]:
        """The URL and options for fsspec, and the folder to cache in. fsspec's own caches are replaced,
        as they aren't safe across threads and don't see a file change."""
        kind, _, rest = url.partition("::")
        if kind not in _FSSPEC_CACHES:
            return url, self.options, self.folder
        settings = {**self.options, **self.options.get(kind, {})}
        if not rest or settings.get("compression"):
            return url, self.options, self.folder
        folder = settings.get("cache_storage")
        if isinstance(folder, list | tuple):
            folder = folder[-1]
        if folder and self.folder:
            raise ValueError("cache and cache_storage both name a folder. Omit one.")
        protocols = [part.partition("://")[0] for part in rest.split("::")]
        options = {name: self.options[name] for name in protocols if name in self.options}
        if len(protocols) == 1:
            options = options.get(protocols[0], {})
        return rest, options, os.fspath(folder or self.folder or "TMP")

    def check_needed(self, remote: bool) -> None:
        """Refuse arguments that would have no effect. Local files take `cache` and `retry_for`, so
        that one script runs on a copy of remote data too."""
        if self.options and not remote:
            raise ValueError("storage_options is for remote files, but these are local. Omit it.")
        if self.limit and not (self.folder or self.caches):
            raise ValueError("cache_bytes has no effect without cache. Pass that too, or omit it.")


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
