"""Short descriptions for `repr` and for messages. They read no data, and show no secret."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import cast

from jax_dataloader._base.naming import common_folder
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.transform import Transform


def describe_data(value: object) -> str:
    "One of our datasets as the calls that built it; anything else by its name or its type's."
    if isinstance(value, Described):
        return value._describe()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str | int | float | None | Transform):
        return without_secrets(repr(value))
    if value is ...:
        return "..."
    return cast(str, getattr(value, "__name__", type(value).__name__))


def _argument(value: object) -> str:
    if isinstance(value, list | tuple) and all(isinstance(each, str | int) for each in value[:9]):
        shown = [*map(describe_data, value[:8]), *(["..."] if len(value) > 8 else [])]
        return f"[{', '.join(shown)}]"
    return describe_data(value)


def describe_call(name: str, /, *arguments: object, **keywords: object) -> str:
    "Keywords that are `None` or `False` are left out."
    texts = list(map(describe_data, arguments))
    for key, value in keywords.items():
        if value is not None and value is not False:
            texts.append(f"{key}={_argument(value)}")
    return f"{name}({', '.join(texts)})"


def describe_files(name: str, files: Sequence[str]) -> str:
    return describe_call(name, files[0] if len(files) == 1 else common_folder(files))


class Described:
    def _describe(self) -> str:
        return type(self).__name__
