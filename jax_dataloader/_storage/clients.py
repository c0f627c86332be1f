"""What differs between stores: their time-outs, and how a read is tied to a file's version.

Bytes of a file that was replaced must never be read at the old offsets, nor cached. Where the store
allows it, each read names the version or its reply shows it. Elsewhere the file is looked at after
each read.
"""

from __future__ import annotations

import os
import posixpath
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from importlib import import_module
from typing import Any, cast

from jax_dataloader._base.checks import is_a
from jax_dataloader._base.failures import Misuse, http_status
from jax_dataloader._storage.versions import Listed, Stamps, bare, changed, differ, stamps_of

REQUESTS = 64  # that run at once on a remote store, as they mostly wait
_WHOLE_REPLY = 32 << 20  # the largest file that may come whole each time a range of it is asked for


def with_defaults(url: str, options: Mapping[str, Any], silence: float) -> dict[str, Any]:
    "The options of a URL's file system. A request is given up after `silence` seconds of that."
    protocol = url.partition("://")[0]
    if protocol in ("s3", "s3a"):
        config = {
            "max_pool_connections": REQUESTS,  # botocore's own pool holds ten
            "retries": {"total_max_attempts": 1},  # we retry
            "read_timeout": silence,
        }
        return {**options, "config_kwargs": config | options.get("config_kwargs", {})}
    if protocol not in ("http", "https", "gs", "gcs"):
        return dict(options)
    timeout = import_module("aiohttp").ClientTimeout(sock_connect=silence, sock_read=silence)
    if protocol in ("gs", "gcs"):
        has_own = "timeout" in options.get("session_kwargs", {})
        return dict(options) if has_own else {"requests_timeout": timeout, **options}
    return {
        **options,
        # Ranges must count the bytes as they are stored.
        "headers": {"Accept-Encoding": "identity", **options.get("headers", {})},
        "client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})},
    }


class Client:
    "Any file system of fsspec's."

    lists_trees = False  # `find` gives a whole tree in one listing, and hides no error

    def __init__(self, fs: Any, silence: float) -> None:
        self.fs = fs
        self.silence = silence

    def info(self, path: str) -> Mapping[str, Any]:
        return cast("Mapping[str, Any]", self.fs.info(path))

    def stamps(self, info: Mapping[str, Any]) -> Stamps:
        return stamps_of(info)

    def has_changed(self, file: Listed) -> bool:
        # Some clients, such as Azure's, answer `info` from their listing of the folder.
        self.fs.invalidate_cache(posixpath.dirname(file.path))
        self.fs.invalidate_cache(file.path)
        now = self.info(file.path)
        return now["size"] != file.size or differ(file.stamps, self.stamps(now))

    def fetch(self, file: Listed, start: int, stop: int) -> bytes:
        "A range of the file as it was listed. A server that knows no ranges gives all of it."
        data = self._range(file, start, stop)
        if self.has_changed(file):
            raise changed()
        return data

    def _range(self, file: Listed, start: int, stop: int, **options: object) -> bytes:
        # fsspec's own `cat_file` opens the file, which would then read megabytes ahead.
        inherited = type(self.fs).cat_file is sys.modules["fsspec"].AbstractFileSystem.cat_file
        if inherited and not self.fs.async_impl:
            options["cache_type"] = "none"
        return cast(bytes, self.fs.cat_file(file.path, start=start, end=stop, **options))

    def _run(self, coroutine_function: Callable[[], Any]) -> bytes:
        return cast(bytes, import_module("fsspec.asyn").sync(self.fs.loop, coroutine_function))


class Local(Client):
    "Its files are looked at by those who read them, as mapped ones must be."

    def has_changed(self, file: Listed) -> bool:
        now = os.stat(file.path)
        return (now.st_size, str(now.st_mtime)) != (file.size, file.version)

    def fetch(self, file: Listed, start: int, stop: int) -> bytes:
        with open(file.path, "rb") as opened:
            opened.seek(start)
            return opened.read(stop - start)


def _range_header(start: int, stop: int) -> str:
    return f"bytes={start}-{stop - 1}"


def _check_size(file: Listed, content_range: str | None) -> None:
    total = (content_range or "").rpartition("/")[2]
    if total.isdigit() and int(total) != file.size:
        raise changed()


class Web(Client):
    def info(self, path: str) -> Mapping[str, Any]:
        try:
            info = super().info(path)
        except FileNotFoundError as error:  # as fsspec calls any failure
            if error.__cause__ and http_status(error.__cause__) not in (404, 410):
                raise error.__cause__ from None
            raise
        return {**info, "type": "directory" if info.get("mimetype") == "text/html" else "file"}

    def fetch(self, file: Listed, start: int, stop: int) -> bytes:
        options = dict(self.fs.kwargs)
        options["headers"] = {**options.get("headers", {}), "Range": _range_header(start, stop)}

        async def get() -> Any:
            session = await self.fs.set_session()
            async with session.get(self.fs.encode_url(file.path), **options) as reply:
                reply.raise_for_status()
                _check_size(file, reply.headers.get("Content-Range"))
                if differ(file.stamps, stamps_of(reply.headers)):
                    raise changed()
                if reply.status == 200 and stop - start < file.size > _WHOLE_REPLY:
                    raise Misuse(
                        "its server sends the whole file when asked for a part. Download it."
                    )
                return await reply.read()

        return self._run(get)


class S3(Client):
    "It uses s3fs's private `_call_s3`, as no public call gives the ETag with the bytes."

    lists_trees = True

    def fetch(self, file: Listed, start: int, stop: int) -> bytes:
        bucket, key, version = self.fs.split_path(file.path)
        request = {"Bucket": bucket, "Key": key, "Range": _range_header(start, stop)}
        if version:
            request["VersionId"] = version

        async def get() -> Any:
            reply = await self.fs._call_s3("get_object", **request)
            with closing(reply["Body"]):
                _check_size(file, reply.get("ContentRange"))
                if differ(file.stamps, stamps_of({"ETag": reply.get("ETag")})):
                    raise changed()
                return await reply["Body"].read()

        return self._run(get)


class GCS(Client):
    lists_trees = True
    _TRANSCODED = ("contentEncoding", "gzip")

    def __init__(self, fs: Any, silence: float) -> None:
        if not hasattr(sys.modules["gcsfs.core"], "DEFAULT_REQUESTS_TIMEOUT"):
            raise ImportError(
                "gs:// needs gcsfs 2026.12 or newer, since older ones can wait for ever for a reply. "
                "Run pip install --upgrade gcsfs."
            )
        super().__init__(fs, silence)

    def stamps(self, info: Mapping[str, Any]) -> Stamps:
        if self._TRANSCODED in info.items():
            return (*stamps_of(info), self._TRANSCODED)
        return stamps_of(info)

    def fetch(self, file: Listed, start: int, stop: int) -> bytes:
        if self._TRANSCODED in file.stamps:
            raise Misuse(
                "it is stored with Content-Encoding: gzip, so GCS can't give parts of it. Upload it "
                "without that encoding; JSON and tar files may be compressed and named .gz."
            )
        return self._range(file, start, stop, generation=dict(file.stamps).get("generation"))


class Hub(Client):
    """The Hugging Face Hub allows few calls of its API. So a file's bytes are asked for directly:
    `HfFileSystem` would list its folder for each read."""

    lists_trees = True

    def info(self, path: str) -> Mapping[str, Any]:
        info = super().info(path)
        if info["type"] == "file" and len(info) <= 3:  # another thread has dropped the listing
            listing = self.fs.ls(posixpath.dirname(path), detail=True)
            return next((each for each in listing if each["name"] == info["name"]), info)
        return info

    def stamps(self, info: Mapping[str, Any]) -> Stamps:
        content = {"sha256": (info.get("lfs") or {}).get("sha256"), "xet": info.get("xet_hash")}
        return (*stamps_of(info), *((key, tag) for key, tag in content.items() if tag))

    def _url(self, path: str) -> str:
        place = self.fs.resolve_path(path)
        if not hasattr(place, "repo_id"):  # it lies in a bucket
            return cast(str, self.fs.url(path))
        url = import_module("huggingface_hub").hf_hub_url(
            place.repo_id,
            place.path_in_repo,
            repo_type=place.repo_type,
            revision=place.revision,
            endpoint=self.fs.endpoint,
        )
        return cast(str, url)

    def fetch(self, file: Listed, start: int, stop: int) -> bytes:
        hub = import_module("huggingface_hub.utils")
        headers = hub.build_hf_headers(token=self.fs.token)
        headers |= {"Range": _range_header(start, stop), "Accept-Encoding": "identity"}
        reply = hub.get_session().get(self._url(file.path), headers=headers, timeout=self.silence)
        hub.hf_raise_for_status(reply)
        _check_size(file, reply.headers.get("Content-Range"))
        # The Hub itself names the content's hash, and may then redirect to where it is stored.
        own = (reply.history or [reply])[0].headers
        tag = bare(own.get("X-Linked-Etag") or own.get("ETag") or "")
        if re.fullmatch("[0-9a-f]{40,}", tag) and tag not in dict(file.stamps).values():
            raise changed()
        return cast(bytes, reply.content)


_CLIENTS = {
    ("fsspec.implementations.local", "LocalFileSystem"): Local,
    ("fsspec.implementations.http", "HTTPFileSystem"): Web,
    ("s3fs", "S3FileSystem"): S3,
    ("gcsfs.core", "GCSFileSystem"): GCS,
    ("huggingface_hub.hf_file_system", "HfFileSystem"): Hub,
}


def client_for(fs: Any, silence: float) -> Client:
    kind = next((kind for name, kind in _CLIENTS.items() if is_a(fs, *name)), Client)
    return kind(fs, silence)
