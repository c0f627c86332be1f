"""Folders such as `year=2024` give their files' rows a column, as in pyarrow."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import unquote

from jax_dataloader._storage.storage import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = r"0|-?[1-9][0-9]{0,8}"  # leading zeros would be lost


def _of_file(file: File) -> dict[str, str | None]:
    pairs = [folder.partition("=") for folder in file.relative.split("/")[:-1]]
    return {
        unquote(k): None if v == _NULL else unquote(v) for k, equals, v in pairs if k and equals
    }


def partitions_of(files: list[File]) -> dict[str, dict[str, Any]]:
    "By column, each file's value under its path. They are integers if all are small ones."
    found = {file.path: _of_file(file) for file in files if "=" in file.path}
    columns = {}
    for name in dict.fromkeys(name for each in found.values() for name in each):
        texts = {file.path: found.get(file.path, {}).get(name) for file in files}
        whole = all(text is None or re.fullmatch(_INTEGER, text) for text in texts.values())
        columns[name] = {
            path: int(text) if whole and text else text for path, text in texts.items()
        }
    return columns
