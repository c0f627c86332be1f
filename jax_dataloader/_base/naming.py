"""How an error says which rows it is about, and which files they came from."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection
from typing import TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array

Where: TypeAlias = Callable[[int], tuple[str, str] | None]  # an address's file, and its place there
_MOST_NAMED = 256
_RUNS = re.compile(r"\d+|\D")


class FileRows:
    "Row numbers, each with an address that leads to its file. That is looked up only for an error."

    def __init__(self, index: Array, addresses: Array, where: Where) -> None:
        self.index = index
        self.addresses = addresses
        self.where = where

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, picks: Array | slice) -> FileRows:
        return FileRows(self.index[picks], self.addresses[picks], self.where)

    def repeat(self, counts: Array) -> FileRows:
        return self[np.arange(len(self)).repeat(counts)]


Rows: TypeAlias = "Array | FileRows"  # as the user numbers them


def common_folder(paths: Collection[str]) -> str:
    "Unlike `commonpath`, this leaves URLs as they are."
    low, high = min(paths), max(paths)
    same = next((i for i, (a, b) in enumerate(zip(low, high)) if a != b), len(low))
    return posixpath.dirname(low[:same])


def numeric_key(path: str) -> list[tuple[str, int]]:
    "Sorts `p2` before `p10`. Paths whose numbers are equally wide are sorted as text is."
    return [("0", int(run)) if run.isdecimal() else (run, 0) for run in _RUNS.findall(path)]


def name_files(rows: Rows | None) -> str:
    "Where in their files the rows lie, in brackets; or nothing."
    if not isinstance(rows, FileRows):
        return ""
    places: dict[str, list[str]] = {}
    for file, place in filter(None, map(rows.where, rows.addresses[:_MOST_NAMED].tolist())):
        places.setdefault(file, []).append(place)
    named = "; ".join(
        f"{file}{', '.join(['', *filter(None, each)])}" for file, each in places.items()
    )
    return named and f" ({named})"


def name_rows(rows: Rows | None, sample: object = None, unnumbered: str = "a stream's rows") -> str:
    "Some rows as an error gives them. The `sample` of a single one may have a tar file's key."
    index = rows.index if isinstance(rows, FileRows) else rows
    if index is None or (index < 0).any():
        name = unnumbered
    elif len(index) == 1:
        name = f"row {index[0]}"
    else:
        name = f"rows {np.array2string(index, separator=', ', threshold=16)}"
    return f"{name}{name_files(rows)}{name_keys(sample)}"


def name_keys(data: object) -> str:
    "The `__key__` of a sample of a tar file, of a batch, or of a list of such samples."
    samples = data if isinstance(data, list) else [data]
    keys = [each["__key__"] for each in samples if type(each) is dict and "__key__" in each]
    return f" with __key__ {', '.join(map(repr, keys))}" if keys else ""
