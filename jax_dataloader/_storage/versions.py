"""What tells one version of a file from the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from jax_dataloader._base.failures import Changed

Stamps: TypeAlias = tuple[tuple[str, str], ...]  # each kind of tag or time, with its value

# Best first. GCS gives a new ETag when only an object's metadata changes, but no new generation.
_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "CRC", "mtime", "LastModified"),
    *("last_modified", "Last-Modified", "Content-MD5", "Digest", "created"),
)


class Listed(Protocol):
    "What a listing said of a file, against which a client checks what it fetches."

    @property
    def path(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def version(self) -> str: ...
    @property
    def stamps(self) -> Stamps: ...


def changed() -> Changed:
    return Changed("it has changed since it was listed. Build the dataset again.")


def stamps_of(info: Mapping[str, Any]) -> Stamps:
    "From fsspec's description of a file, or from a reply's headers."
    found = []
    for key in _KEYS:
        if (value := info.get(key)) is not None:
            text = str(value.timestamp() if hasattr(value, "timestamp") else value)
            found.append((key.lower(), text))
    return tuple(found)


def bare(tag: str) -> str:
    "Some stores quote a tag in one reply and not in another."
    return tag.removeprefix("W/").strip('"')


def differ(old: Stamps, new: Stamps) -> bool:
    "By the best kind of stamp that both have. A listing may have other kinds than a file's `info`."
    now = dict(new)
    for key, value in old:
        if key in now:
            return bare(value) != bare(now[key])
    return False
