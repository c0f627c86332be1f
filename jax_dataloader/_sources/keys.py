"""The value that `by=` gives each row, read a block at a time."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.naming import common_folder
from jax_dataloader._base.permute import hash_key, uniform
from jax_dataloader._columns.columns import find_field, split, stack
from jax_dataloader._columns.joining import keep_fields
from jax_dataloader._columns.tree import is_array_like, to_numpy
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.origins import Origins
from jax_dataloader._sources.visits import first_visit

_BLOCK = 65536
_ONE_COLUMN = (
    "by takes one column. For several, pass an array that numbers their combinations, such as "
    "pandas' frame.groupby(columns).ngroup()."
)


def _column(source: Source, name: str, chosen: Array | None = None) -> Iterator[Any]:
    only = frozenset({name, name.partition(".")[0]})
    read = source.reader(Want("columns", only=only))
    size = 256 if source.traits.code else _BLOCK
    count = source.size if chosen is None else len(chosen)
    for start in range(0, count, size):
        rows = np.arange(start, min(start + size, count))
        rows = rows if chosen is None else chosen[rows]
        columns = keep_fields(read(rows, first_visit(rows)), only)
        found = set(map(str, split(columns)[1] or ()))
        if not only & found:  # the error should list all the fields
            columns = source.reader(Want("columns"))(rows[:1], first_visit(rows[:1]))
        try:
            field = find_field(columns, name)
        except ValueError as error:
            raise ValueError(
                f"{error} by= reads it from the rows: if columns= or a step leaves it out, add it there."
            ) from None
        yield stack(field, (name,))


def _distinct_files(source: Source) -> Iterator[Array]:
    "Paths under the folder given. Files that share one, as `a/data.npy` and `b/data.npy`, get more."
    named: dict[str, set[str]] = {}
    for keys, names in zip(_files(source, False), _files(source, True)):
        for key, name in dict(zip(keys, names)).items():
            named.setdefault(name, set()).add(key)
    values: dict[str, str] = {}
    for name, alike in named.items():
        shared = len(common_folder(alike))
        values |= {key: key[shared:] if len(alike) > 1 else name for key in alike}
    return (np.array([values[key] for key in keys], object) for keys in _files(source, False))


def _files(source: Source, relative: bool) -> Iterator[Array]:
    for start in range(0, source.size, _BLOCK):
        rows = np.arange(start, min(start + _BLOCK, source.size))
        if (names := source.file_names(rows, relative)) is None:
            raise ValueError(
                "by='__file__' needs a dataset of files, other than a save, which doesn't keep the "
                "files that its rows came from. Pass a column's name, or an array."
            )
        yield names


def _plain(keys: Array) -> Iterator[object]:
    return (value.item() if isinstance(value, np.generic) else value for value in keys.tolist())


def _parts(source: Source) -> Iterator[Array]:
    origins = Origins(source)
    if not origins.is_joined:
        raise ValueError("by='__part__' needs a ConcatDataset. Pass a column's name, or an array.")
    for start in range(0, source.size, _BLOCK):
        yield origins.parts(np.arange(start, min(start + _BLOCK, source.size)))


def _hint(by: Any, size: int) -> str:
    "For a `by` that has no value for each row."
    if isinstance(by, list | tuple) and all(isinstance(each, str) for each in by):
        return f" If these are names of columns: {_ONE_COLUMN}"
    values = to_numpy(by) if is_array_like(by) else by
    is_sequence = isinstance(values, list | tuple | np.ndarray) and len(values)
    if is_sequence and isinstance(values[-1], int | np.integer) and values[-1] == size:
        return (
            " If these are the episodes' ends, pass "
            f"by=np.searchsorted(ends, np.arange({size}), 'right')."
        )
    return ""


def _blocks(source: Source, by: object, relative: bool) -> Iterable[Any]:
    if isinstance(by, str) and by == "__file__":
        return _distinct_files(source) if relative else _files(source, False)
    if isinstance(by, str) and by == "__part__":
        return _parts(source)
    if isinstance(by, str | int) and not isinstance(by, bool):
        return _column(source, str(by))
    if not hasattr(by, "__len__"):
        raise TypeError(
            f"by must be a column's name, an array, '__file__' or '__part__', but got {by!r:.60}."
        )
    if len(by) != source.size:
        hint = _hint(by, source.size)
        raise ValueError(
            f"by has {len(by):,} values, but the dataset has {source.size:,} rows.{hint}"
        )
    return [by] if source.size else []


def read_keys(source: Source, by: object, relative: bool) -> Iterator[Array]:
    "Blocks of one value for each row. With `relative`, a file's value is its path under the folder given."
    start = 0
    for block in _blocks(source, by, relative):
        keys = to_numpy(block) if is_array_like(block) else np.array(block, object)
        keys = keys[:, 0] if keys.shape[1:] == (1,) else keys
        if keys.ndim != 1 or np.ndim(keys[0]):
            raise ValueError(
                f"by must give each row one value, but gives {keys[0]!r:.60}. If the rows are "
                f"windows, use it on the data before you take them. {_ONE_COLUMN}"
            )
        # pandas' NA can't be compared, so objects are looked at one by one.
        if keys.dtype == object:
            absent = [v is None or (v == v) is not True for v in _plain(keys)]
        else:
            absent = keys != keys
        if np.any(absent):
            row = start + np.argmax(absent)
            raise ValueError(f"by has no value for row {row}. Fill it in, or leave the row out.")
        yield keys
        start += len(keys)


def runs_of_keys(source: Source, by: object) -> tuple[Array, Array]:
    "The row at which each run of equal values starts, and then the end; and each run's value."
    bounds = []
    values = []
    start = 0
    last = None
    for keys in read_keys(source, by, False):
        is_new = np.append(not start or keys[0] != last, keys[1:] != keys[:-1])
        firsts = np.flatnonzero(is_new)
        bounds.append(firsts + start)
        values.append(keys[firsts])
        start += len(keys)
        last = keys[-1]
    kind = None if len({each.dtype for each in values}) == 1 else object
    return np.concatenate([*bounds, [source.size]]), np.concatenate(values, dtype=kind)


def checksum_of_keys(source: Source, by: str | int, rows: Array) -> int:
    "Of the values that a column, or `__part__`, gives some rows."
    blocks = [Origins(source).parts(rows)] if by == "__part__" else _column(source, str(by), rows)
    values = [to_numpy(each).tolist() if is_array_like(each) else list(each) for each in blocks]
    return zlib.crc32(ascii(values).encode())


def _word(value: object) -> int:
    "64 bits that stand for a value, and are the same for a whole number of any type."
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int | float) and abs(value) < 2**64 and value == int(value):
        return int(value) % 2**64
    text = value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def hashed(source: Source, by: object, seed: int) -> Iterator[Array]:
    "Blocks of a number between 0 and 1 for each row, which depends only on the seed and the row's value."
    for keys in read_keys(source, by, True):
        if keys.dtype.kind not in "biu":
            values = (
                keys.astype(f"{keys.dtype.kind}8[us]") if keys.dtype.kind in "mM" else keys
            ).tolist()
            words = {value: _word(value) for value in set(values)}
            keys = np.fromiter(map(words.get, values), np.uint64, len(values))
        yield uniform(hash_key(seed, "split by"), keys)
