"""The shards of one split, and the rows of them that a slice names."""

from __future__ import annotations

import itertools
import json
import posixpath
import re
from typing import Any, cast

import numpy as np

from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._formats.array_record import ArrayRecord
from jax_dataloader._formats.format import Entry, Format
from jax_dataloader._formats.random import open_files
from jax_dataloader._formats.records import Records
from jax_dataloader._formats.source import FileSource
from jax_dataloader._formats.tfrecord import TFRecord
from jax_dataloader._storage.index import Counting, Index
from jax_dataloader._storage.listing import walk
from jax_dataloader._storage.storage import File, Store

_INFO = "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_FORMATS: dict[str, type[Records]] = {"tfrecord": TFRecord, "array_record": ArrayRecord}
_ENOUGH_SHARDS = 32  # to mix well, with one chunk for each


def _slice_end(text: str, rows: int) -> int | None:
    if not text:
        return None
    if text.endswith("%"):
        return round(float(text[:-1]) * rows / 100)
    return int(text)


def _slice(text: str, rows: int) -> range:
    "As TFDS reads what stands between the brackets."
    ends = text.split(":")
    given = [end for end in ends if end]
    rule = r"-?[\d.]+%" if "%" in text else r"-?[\d_]+"
    if len(ends) != 2 or not all(re.fullmatch(rule, end) for end in given):
        raise ValueError(
            f"The slice [{text}] must be in rows or in percent, as in [100:200] or [:90%]."
        )
    start, stop = (_slice_end(end, rows) for end in ends)
    if max(abs(start or 0), abs(stop or 0)) > rows or not range(rows)[start:stop]:
        raise ValueError(
            f"The slice [{text}] is empty, or reaches beyond the split's {rows:,} rows."
        )
    return range(rows)[start:stop]


class _Lengths(Index):
    "Stands in for counting, as TFDS lists each shard's length."

    def __init__(self, lengths: list[int]) -> None:
        self.lengths = lengths

    def entries(self, files: list[File], reader: Counting, skip: bool = False) -> list[Entry]:
        return list(map(cast(Records, reader).of_length, files, self.lengths))

    def drop(self, file: File, reader: Counting) -> None:
        pass


def _shards_with(rows: range, firsts: list[int]) -> list[int]:
    "The shards that hold some of the rows. Shard `i` starts at row `firsts[i]`."
    return [
        number
        for number, (start, stop) in enumerate(itertools.pairwise(firsts))
        if start != stop and start < rows.stop and stop > rows.start
    ]


def _shard_fields(number: int, count: int) -> dict[str, str]:
    "What the template of a file's name may say about shard `number` of `count`."
    digits = max(5, len(str(count)))
    index = f"{number:0{digits}}"
    total = f"{count:0{digits}}"
    return {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}


class TFDSFolder:
    def __init__(self, store: Store) -> None:
        self.store = store
        url = without_secrets(store.address(store.root))
        if not store.is_folder(store.root):
            raise FileNotFoundError(f"There is no folder {url!r}.")
        self.found = dict(walk(store, store.root, (".",), 3))
        roots = sorted(posixpath.dirname(path) for path in self.found if path.endswith(f"/{_INFO}"))
        roots = [root for root in roots if "incomplete" not in root[len(store.root) :]]
        if not roots:
            raise FileNotFoundError(f"{url} holds no {_INFO}, so it is no prepared TFDS folder.")
        if len(roots) > 1:
            raise ValueError(
                f"There are several datasets or versions under {url}. Pass one of {roots[:20]}."
            )
        self.root = roots[0]

    def file(self, name: str) -> File:
        if (path := f"{self.root}/{name}") not in self.found:
            raise FileNotFoundError(
                f"The TFDS folder lacks {self.store.address(path)}. Copy it there."
            )
        return self.store.file(path, self.found[path])

    def text(self, name: str) -> str:
        file = self.file(name)
        return Format().explained(lambda file: file.read(0, file.size).decode(), file)

    def json(self, name: str) -> Any:
        return Format().explained(lambda _: json.loads(self.text(name)), self.file(name))

    def open(self, split: str) -> list[tuple[FileSource, range]]:
        "Each of the splits or slices that `split` adds up."
        if split == "all":
            split = "+".join(each["name"] for each in self.json(_INFO).get("splits", ()))
        return [self._open_one(part) for part in str(split).split("+")]

    def _open_one(self, split: str) -> tuple[FileSource, range]:
        "The shards that a split or a slice of it touches, and its rows among theirs."
        info = self.json(_INFO)
        splits = {each["name"]: each for each in info.get("splits", ())}
        suffix = info.get("fileFormat", "tfrecord")
        found = re.fullmatch(r"([\w-]+)(?:\[([^]]*)\])?", str(split).replace(" ", ""))
        if not found or found[1] not in splits:
            raise ValueError(f"There is no split {split!r}. The splits are {list(splits)}.")
        name, brackets = found.groups(default=":")
        if suffix not in _FORMATS:
            raise ValueError(f"The shards are in {suffix}, but must be in one of {list(_FORMATS)}.")
        lengths = list(map(int, splits[name].get("shardLengths", ())))
        firsts = [0, *itertools.accumulate(lengths)]
        rows = _slice(brackets, firsts[-1])
        used = _shards_with(rows, firsts)
        template = splits[name].get("filepathTemplate") or _TEMPLATE
        fields = {"DATASET": info["name"], "SPLIT": name, "FILEFORMAT": suffix}
        names = [template.format(**fields, **_shard_fields(i, len(lengths))) for i in used]
        files = list(map(self.file, names))
        lengths = [lengths[i] for i in used]
        listed = len(files) >= _ENOUGH_SHARDS or suffix == "array_record"
        source = open_files(files, _FORMATS[suffix](), _Lengths(lengths) if listed else None)
        for file, has, should in zip(files, np.diff(source.firsts), lengths):
            if has != should:
                raise ValueError(f"{file.url} has {has} rows, but {_INFO} lists {should}.")
        return source, range(rows.start - firsts[used[0]], rows.stop - firsts[used[0]])
