"""A file is a flat run of tokens, behind whatever header its makers gave it."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.runs import consecutive
from jax_dataloader._codecs.text.cutting import Cut
from jax_dataloader._codecs.text.shifting import MASKS, PACKED_FIELDS, POSSIBLE_MASKS
from jax_dataloader._columns.gather import Pieces
from jax_dataloader._formats.detect import format_of
from jax_dataloader._formats.format import IN_COLUMNS, Entry, RandomFormat, chunk_span, even_counts
from jax_dataloader._formats.npy import NPY_MAGIC, npy_header
from jax_dataloader._formats.saves.reader import Saved, record_batches, save_header
from jax_dataloader._sources.base import ColumnSource, Source, Want
from jax_dataloader._sources.filler import Padding
from jax_dataloader._sources.held import Columns
from jax_dataloader._sources.joined import Joined
from jax_dataloader._storage.compression import missing_suffix
from jax_dataloader._storage.listing import Listing
from jax_dataloader._storage.storage import File

_MEGATRON = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # dtypes by their code
_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # dtypes by the magic number
_LLM_C_EVALUATION = 20240522  # the magic number of its HellaSwag and MMLU files
_FLAT = ("bin", "npy", "ds")  # suffixes; the last is datatrove's
_LARGEST_VOCABULARY = 2**24
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
Runs: TypeAlias = "list[list[int]]"  # where tokens lie in a file: the first byte, and how many


def _megatron(file: File, index: File) -> tuple[str, Runs]:
    head = index.read(0, min(34, index.size))
    if (
        len(head) < 34
        or not head.startswith(b"MMIDIDX\0\0\1" + bytes(7))
        or head[17] not in _MEGATRON
    ):
        raise ValueError(f"{index.name} is not Megatron-LM's index of integer tokens, version 1.")
    dtype = np.dtype(_MEGATRON[head[17]])
    count = int.from_bytes(head[18:26], "little")
    expected = 0
    if index.size < 34 + 12 * count:
        raise ValueError(f"{index.name} is cut short.")
    if count:  # the lengths of the sequences come first, and then their offsets
        length = int.from_bytes(index.read(30 + 4 * count, 34 + 4 * count), "little")
        offset = int.from_bytes(index.read(26 + 12 * count, 34 + 12 * count), "little")
        expected = offset + length * dtype.itemsize
    if expected != file.size:
        raise ValueError(f"{index.name} promises {expected:,} bytes, but it has {file.size:,}.")
    return dtype.str, [[0, file.size // dtype.itemsize]]


def _saved(file: File) -> tuple[str, Runs]:
    entry = save_header(file)
    if entry["tokens"] is None and entry["counts"]:
        raise ValueError(
            "its rows are no token lists, and have none as 'input_ids'. Its fields are "
            f"{list(entry['fields'])}. If one holds the tokens, rename it with "
            "select_columns(input_ids=name): before save, or between FileDataset and pack."
        )
    tokens = entry["tokens"] or {"dtype": "", "runs": []}
    return tokens["dtype"], [[entry["start"] + at, count] for at, count in tokens["runs"]]


def _npy(file: File) -> tuple[str, Runs]:
    entry = npy_header(file)
    if len(entry["shape"]) != 1 or np.dtype(entry["dtype"]).kind not in "iu":
        raise ValueError(
            f"it holds {np.dtype(entry['dtype'])} values of shape {entry['shape']}, but tokens "
            "are one axis of integers. FileDataset reads its rows."
        )
    return entry["dtype"], [[entry["offset"], entry["shape"][0]]]


def _llm_c(file: File, head: bytes) -> tuple[str, Runs] | None:
    "If `head` is a header of llm.c: its magic number, its version and the number of tokens."
    magic = int.from_bytes(head[:4], "little")
    if magic == _LLM_C_EVALUATION and head[4:8] == b"\1\0\0\0":  # version 1
        raise ValueError(
            "it is an evaluation file of llm.c, which holds multiple-choice examples and no run of "
            "tokens. Leave it out, with a glob of the token files."
        )
    if dtype := _LLM_C.get(magic):
        count = int.from_bytes(head[8:], "little")
        if (expected := 1024 + count * np.dtype(dtype).itemsize) != file.size:
            raise ValueError(f"its header promises {expected:,} bytes, but it has {file.size:,}.")
        return dtype, [[1024, count]]
    return None


def _declared(file: File) -> tuple[str, Runs] | None:
    "The dtype and the place of the tokens, if the file says what they are."
    if Saved.claims(file):
        return _saved(file)
    head = file.read(0, min(12, file.size))
    if head.startswith(NPY_MAGIC):
        return _npy(file)
    index = f"{file.path.removesuffix('.bin')}.idx"
    if file.path.endswith(".bin") and (info := file.store.info(index)):
        return _megatron(file, file.store.file(index, info))
    return _llm_c(file, head)


def _is_text(file: File, head: bytes) -> bool:
    "Tokens of several bytes are no UTF-8 for long, and have many bytes below 32."
    if _CONTROL_BYTE.search(head):
        return False
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)  # it may end within a character
    except UnicodeDecodeError:
        return file.suffix == "txt"
    return len(head) >= 64 or file.suffix == "txt"


def _check_dtype(head: bytes, dtype: np.dtype[Any]) -> None:
    "Tokens that are read at twice or half their width, or with a sign, are easy to tell."
    tokens = np.frombuffer(head, dtype)
    for token in int(tokens.min()), int(tokens.max()):
        if not 0 <= token < _LARGEST_VOCABULARY:
            raise ValueError(
                f"as {dtype} it has the token {token:,}, which no vocabulary has. Pass the dtype "
                "that it was written with, such as 'uint16'."
            )
    upper_halves = tokens[1::2]
    if dtype.itemsize > 1 and len(tokens) >= 256 and upper_halves.max() <= 4 < 256 < tokens.max():
        raise ValueError(
            f"as {dtype} every second token is about 0. Pass the wider dtype that it was written with."
        )


def _undeclared(file: File, dtype: np.dtype[Any] | None) -> np.dtype[Any]:
    "The user's `dtype`, if it suits this file without a header."
    head = file.read(0, min(file.size, 8192))
    if suffix := missing_suffix(head):
        raise ValueError(f"it is compressed, as a .{suffix} file is. Decompress it first.")
    if (dtype is None or dtype.itemsize > 1) and _is_text(file, head):
        raise ValueError(
            "it is text, and no tokens. Read it with FileDataset and format='text' or 'lines', "
            "tokenize it with map, and call save. To learn from its bytes, pass dtype='uint8'."
        )
    if dtype is None:
        raise ValueError(
            "it has no header, so the type of its tokens is not known. Pass dtype=, such as "
            "'uint16' for nanoGPT's files."
        )
    if file.size % dtype.itemsize:
        raise ValueError(f"its {file.size:,} bytes are no whole number of {dtype} tokens.")
    _check_dtype(head, dtype)
    return dtype


def _mask_in_save(file: File) -> str | None:
    "A field of a save that hides some tokens from the loss."
    entry = save_header(file)
    fields = entry["fields"]
    if found := [name for name in MASKS if name in fields]:
        return found[0]
    possible = [name for name in POSSIBLE_MASKS if fields.get(name, {}).get("rank") == 1]
    if not possible:
        return None
    for number in range(len(entry["counts"])):
        (batch,) = record_batches(file, entry, [number], mapped=file.local)
        for name in possible:
            if (batch[name].flatten().to_numpy(False) == POSSIBLE_MASKS[name]).any():
                return name
    return None


def _refuse_masks(file: File) -> None:
    if Saved.claims(file) and (name := _mask_in_save(file)):
        raise ValueError(
            f"its rows have {name!r}, so the tokens that it hides would be learnt. Read it with "
            "FileDataset and pack, which take a mask, or pass loss_mask=False to learn every token."
        )
    if file.suffix == "ds" and file.store.info(f"{file.path}.loss"):
        raise ValueError(
            f"{file.name}.loss hides some of its tokens, which would be learnt. Pass "
            "loss_mask=False to learn every token."
        )


def _check_one_kind(saves: list[File], flat: list[File]) -> None:
    if saves and flat:
        raise ValueError(
            f"There is a save, {saves[0].url}, beside other token files such as {flat[0].url}. Pass "
            "a glob of one kind, or a list of globs."
        )
    if len(counts := Counter(file.suffix for file in flat)) > 1:
        listed = ", ".join(f"{count:,} .{suffix}" for suffix, count in counts.items())
        raise ValueError(
            f"Beside {flat[0].url} lie files of several formats: {listed}. Say which hold the tokens: "
            f"pass a glob such as '*.{flat[0].suffix}', or a list of globs."
        )


def token_files(listing: Listing) -> list[File]:
    "Those of the files that hold tokens. One that is named by itself may have any other suffix."
    Saved.check_listing(listing)
    saves = list(filter(Saved.claims, listing.files))
    first = listing.files[0]
    flat = [file for file in listing.files if file.suffix in _FLAT and not file.compression]
    _check_one_kind(saves, flat)
    other = format_of(first) or first.compression or first.suffix == "idx"
    if not (files := saves or flat or [first] * (listing.of == "file" and not other)):
        raise ValueError(
            f"{first.url} is not a token file: a save, or an uncompressed .bin, .npy or .ds. To make "
            "one, tokenize the text with map, and call save."
        )

    return files


class Tokens(RandomFormat):
    "An entry has the `dtype` and `runs` of its file's tokens."

    def __init__(self, cut: Cut, dtype: np.dtype[Any] | None, ignores_masks: bool) -> None:
        self.ignores_masks = ignores_masks
        self.cut = cut
        self.length = cut.length
        self.dtype = dtype
        rows = dict.fromkeys(PACKED_FIELDS, np.empty((0, cut.length), np.int32))
        filler = Padding({"targets": cut.ignore_index}).shape_like(rows)
        self.traits = replace(IN_COLUMNS, filler=filler)
        self.identity = f"checked tokens of {dtype} in rows of {cut.length}, {ignores_masks=}"

    def count(self, file: File) -> Entry:
        if not self.ignores_masks:
            _refuse_masks(file)
        if (declared := _declared(file)) is not None:
            dtype = np.dtype(declared[0] or self.dtype or "i4")
            runs = declared[1]
            if self.dtype is not None and dtype.newbyteorder("=") != self.dtype:
                raise ValueError(
                    f"it says that its tokens are {dtype}, but dtype is {self.dtype}. Omit dtype."
                )
        else:
            dtype = _undeclared(file, self.dtype)
            runs = [[0, file.size // dtype.itemsize]]
        rows = max(0, sum(count for _, count in runs) - 1) // self.length
        counts = even_counts(rows, self.length * dtype.itemsize)
        return {"counts": counts, "dtype": dtype.str, "runs": [run for run in runs if run[1]]}

    def read(self, file: File, entry: Entry, start: int, stop: int) -> Array:
        "A file's tokens from `start` to `stop`, or to its end."
        dtype = np.dtype(entry["dtype"])
        parts = []
        for at, count in entry["runs"]:
            low = max(start, 0)
            high = min(stop, count)
            parts.append(file.read(at + low * dtype.itemsize, at + high * dtype.itemsize))
            start = start - count
            stop = stop - count
        return np.frombuffer(b"".join(parts), dtype)

    def finds(self, token: int, files: list[File], entries: list[Entry]) -> bool:
        "Whether the first million tokens hold this one, or there are none."
        left = most = 10**6
        for file, entry in zip(files, entries):
            count = min(left, sum(count for _, count in entry.get("runs", ())))
            # It usually comes early, which saves the longer read.
            if count and any(token in self.read(file, entry, 0, n) for n in (10**4, count)):
                return True
            left -= count
        return left == most

    def take(self, file: File, entry: Entry, rows: Array) -> Source:
        length = self.length
        windows = []
        for start, stop in consecutive(rows):
            tokens = self.read(file, entry, start * length, stop * length + 1)
            windows.append(np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length])
        return Columns(self.cut(np.concatenate(windows)), len(rows))

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        start, stop = chunk_span(entry, chunk, skip)
        for first in range(start, stop, size := max(size, 64) if file.local else stop):
            yield self.take(file, entry, np.arange(first, min(first + size, stop)))

    def open_local(self, files: list[File], entries: list[Entry]) -> Source:
        alike = itertools.groupby(zip(files, entries), lambda each: each[1]["dtype"])
        parts: list[Source] = [_MappedTokens(self.cut, list(group)) for _, group in alike]
        return Joined(parts) if len(parts) > 1 else parts[0]


class _MappedTokens(ColumnSource):
    "The rows of local files of one dtype. Their tokens are numbered through all files."

    def __init__(self, cut: Cut, files: list[tuple[File, Entry]]) -> None:
        runs = list[Array]()
        totals = [0]
        for file, entry in files:
            memory = file.mapped()
            runs += [
                np.frombuffer(memory, entry["dtype"], count, at) for at, count in entry["runs"]
            ]
            totals.append(totals[-1] + sum(count for _, count in entry["runs"]))
        self.cut = cut
        self.tokens = Pieces(runs)
        self.bounds = np.cumsum([0, *map(len, runs)])
        firsts = np.cumsum([0, *(sum(entry["counts"]) for _, entry in files)])
        self.size = int(firsts[-1])
        self.ends = firsts[1:]
        self.shifts = totals - firsts * cut.length  # by file: the tokens that earlier ones left out

    def columns(self, rows: Array, want: Want) -> dict[str, Array]:
        width = self.cut.length + 1
        starts = rows * self.cut.length + self.shifts.take(self.ends.searchsorted(rows, "right"))
        run = self.bounds.searchsorted(starts, "right") - 1
        places = self.tokens.starts.take(run) + (starts - self.bounds.take(run))
        if (whole := starts + width <= self.bounds.take(run + 1)).all():
            return self.cut(self.tokens.gather(places, width))
        # Some rows go on in the next record batch of a save.
        windows = np.empty((len(rows), width), self.tokens.dtype)
        windows[whole] = self.tokens.gather(places[whole], width)
        numbers = starts[~whole, None] + np.arange(width)
        run = self.bounds.searchsorted(numbers, "right") - 1
        windows[~whole] = self.tokens.take(run, numbers - self.bounds.take(run))
        return self.cut(windows)
