"""The rows of a `.npy` file are its first axis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.runs import consecutive
from jax_dataloader._formats.format import IN_COLUMNS, Entry, RandomFormat, even_counts
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.foreign import array_column
from jax_dataloader._sources.held import Columns
from jax_dataloader._sources.joined import Joined
from jax_dataloader._storage.storage import File

NPY_MAGIC = b"\x93NUMPY"


def npy_header(file: File) -> Entry:
    "The `dtype`, `shape` and `order` of its array, and the `offset` of the first value."
    with file.open(0, 4096) as stream:
        first = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(stream)
        offset = stream.tell()
    if dtype.kind in "OV" or not shape or (shape[0] > 2**32 and 0 in shape):
        raise ValueError(
            f"it holds {dtype} values of shape {shape}, which are not rows of numbers. Load it "
            "with np.load, and pass the array."
        )
    if (expected := offset + math.prod(shape) * dtype.itemsize) != file.size:
        raise ValueError(f"its header promises {expected:,} bytes, but it has {file.size:,}.")
    return {"dtype": dtype.str, "shape": shape, "order": "F" if fortran else "C", "offset": offset}


def _kind(dtype: np.dtype[Any]) -> str:
    "Text is as wide as each file's longest."
    return {"U": "str", "S": "bytes"}.get(dtype.kind, str(dtype))


class Npy(RandomFormat):
    suffixes = ("npy",)
    traits = IN_COLUMNS
    identity = "npy"

    def count(self, file: File) -> Entry:
        entry = npy_header(file)
        row_bytes = math.prod(entry["shape"][1:]) * np.dtype(entry["dtype"]).itemsize
        return {**entry, "counts": even_counts(entry["shape"][0], row_bytes)}

    def agree(self, files: list[File], entries: list[Entry]) -> None:
        kinds = {
            f"{_kind(np.dtype(entry['dtype']))} of shape {tuple(entry['shape'][1:])}": file.url
            for file, entry in zip(files, entries)
            if entry["counts"]
        }
        if len(kinds) > 1:
            found = ", and ".join(f"{kind} in {url}" for kind, url in list(kinds.items())[:2])
            raise ValueError(
                f"The rows are {found}. If each file is one sample, such as a volume, pass "
                "read=lambda path: [np.load(path)]. If the rows are along the first axis, pass a "
                "glob of the files that belong together."
            )

    def _array(self, file: File, entry: Entry) -> Array:
        values = np.frombuffer(file.mapped(), entry["dtype"], offset=entry["offset"])
        return values.reshape(entry["shape"], order=entry["order"])

    def open_local(self, files: list[File], entries: list[Entry]) -> Source:
        parts: list[Source] = [ArraySource(self._array(*each)) for each in zip(files, entries)]
        return Joined(parts) if len(parts) > 1 else parts[0]

    def _read(self, file: File, entry: Entry, start: int, stop: int) -> Array:
        rows, *shape = entry["shape"]
        dtype = np.dtype(entry["dtype"])
        width = math.prod(shape)
        spans = [(start * width, stop * width)]
        if entry["order"] == "F":
            spans = [(rows * column + start, rows * column + stop) for column in range(width)]
        data = b"".join(
            file.read(*(entry["offset"] + i * dtype.itemsize for i in span)) for span in spans
        )
        return np.frombuffer(data, dtype).reshape((stop - start, *shape), order=entry["order"])

    def take(self, file: File, entry: Entry, rows: Array) -> Source:
        values = np.concatenate([self._read(file, entry, *run) for run in consecutive(rows)])
        return Columns(array_column(values), len(values))
