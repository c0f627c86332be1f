"""What the transforms of images, audio and video share."""

from __future__ import annotations

import mimetypes
import os
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._base.draws import current_draws
from jax_dataloader._base.failures import Outage
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.threads import in_threads
from jax_dataloader._base.transform import Transform
from jax_dataloader._codecs.encoded import is_unread
from jax_dataloader._columns.columns import Column, unstack
from jax_dataloader._columns.tree import children
from jax_dataloader.random import get_rng

_WAITING = 16  # threads
_MEDIA_TYPES = {"an image": "image", "a recording": "audio", "a video": "video"}


def _read(path: str) -> bytes:
    if "://" not in path:
        with open(path, "rb") as file:
            return file.read()
    open_url = require("fsspec", "files").open
    try:
        with open_url(path, "rb") as file:
            return cast(bytes, file.read())
    except Exception as error:
        cause = f"{type(error).__name__}: {error.__cause__ or error}"
        raise Outage(without_secrets(f"Cannot read {path} ({cause})")) from None


def encoded_bytes(value: object) -> bytes | None:
    "Of bytes, a path, or Hugging Face's dict of the two. `None` for anything else."
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        value = value["path" if value["bytes"] is None else "bytes"]
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return _read(os.fspath(value)) if isinstance(value, str | os.PathLike) else None


def _likely_field(fields: Mapping[Any, Any], media_type: str) -> Any:
    "For advice only: by its name, which in a tar file is a suffix, and then by its size."

    def likeness(key: Any) -> tuple[bool, int, bool]:
        name, value = str(key).lower(), fields[key]
        is_named = media_type in f"{name} {mimetypes.guess_type(f'a.{name}')[0]}"
        size = len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0)
        return is_named, size, not name.startswith("__")

    return max(fields, key=likeness, default=None)


def refuse_row(value: object, what: str) -> None:
    if isinstance(value, Mapping | tuple) and (fields := children(value)) is not None:
        raise TypeError(
            f"A transform takes {what}, but got a row with the fields {list(fields)}. Name its "
            f"field, as in map(transform, field={_likely_field(fields, _MEDIA_TYPES.get(what, what))!r})."
        )


def naming_path(error: ValueError, value: object) -> ValueError:
    "The error about a value, with its path if it has one."
    path = value.get("path") if isinstance(value, dict) else value
    if not isinstance(path, str | os.PathLike):
        return error
    named = ValueError(f"{without_secrets(os.fspath(path))}: {error}")
    named.__cause__ = error.__cause__
    return named


class MediaTransform(Transform):
    "It is also a plain function of one value, which draws from `get_rng()` or from `rng`."

    def one(self, value: Any, draws: Array) -> Any:
        raise NotImplementedError

    def _named(self, row: tuple[Any, Array]) -> Any:
        try:
            return self.one(*row)
        except ValueError as error:
            raise naming_path(error, row[0])  # noqa: B904

    def column(self, values: Any, draws: Array) -> Any:
        rows = list(zip(unstack(values), draws))
        if sum(is_unread(value) for value, _ in rows) > 1:  # they mostly wait for their store
            return Column(list(in_threads(self._named, rows, _WAITING, "jdl-fetch")))
        return Column(list(map(self._named, rows)))

    def __call__(self, value: Any, rng: np.random.Generator | None = None) -> Any:
        if self.draws and rng is None:
            if current_draws.get() is None:
                raise RuntimeError(
                    f"{self!r} is random, and no loader is running it. Pass rng=np.random.default_rng(seed)."
                )
            rng = get_rng()
        draws = np.empty((1, 0)) if rng is None else rng.random((1, self.draws))
        return unstack(self.column(Column([value], lists="values"), draws))[0]
