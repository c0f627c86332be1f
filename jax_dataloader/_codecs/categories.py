"""From a column of text to int32. A gap is the empty text, so that CSV and Parquet agree."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array, check_int
from jax_dataloader._base.failures import Misuse
from jax_dataloader._base.gaps import MISSING
from jax_dataloader._codecs.murmur import murmur3
from jax_dataloader._columns.columns import Texts, unstack

Numbering: TypeAlias = Callable[[Any], Array]
_MOST_BUCKETS = 2**31
_NUMBERS = frozenset({int, float, bool})
_NAN_IN_PANDAS = (*MISSING, "<NA>", "#NA", "#N/A N/A", "-NaN", "-nan")
_STRIPPED = (
    "which its categories have only with a space before it. FileDataset drops the space after a "
    "CSV's delimiters, and pandas keeps it. Strip the categories, or if these are two values, list "
    "both."
)
_READ_AS_NAN = (
    "and its categories have NaN but not that word. pandas reads the word as NaN, and FileDataset "
    "keeps it as text. Take the categories from pd.read_csv(..., keep_default_na=False), or if these "
    "are two values, list both."
)


class NotText(ValueError):
    "Its argument is the value. How a number was spelled in its file, as 1.0 or +1, isn't known."

    def advice(self, name: str) -> str:
        value = self.args[0]
        if isinstance(value, list | tuple | set) or getattr(value, "ndim", 0) > 0:
            return (
                "Categories takes one value for each row. Number a list with a dict of your own: "
                f"map(lambda values: [numbers[value] for value in values], field={name!r})."
            )
        if isinstance(value, float):
            return f"{_for_floats(name)} For whole numbers, you may also give a list of such."
        return (
            f"For a column of CSV, pass csv={{'dtypes': {{{name!r}: 'text'}}}}. For whole numbers or "
            "truth values, give a list of such."
        )


def _for_floats(name: str) -> str:
    "As a string, 7.0 would be hashed as '7.0', and so into another bucket than 7."
    return (
        f"For CSV, pass csv={{'dtypes': {{{name!r}: 'text'}}}}. For a DataFrame, or before writing "
        f"Parquet, call astype({{{name!r}: 'Int64'}}) if these are whole numbers, as after a left "
        f"join, and otherwise astype({{{name!r}: 'string'}})."
    )


def _is_pandas_gap(value: object) -> bool:
    return "pandas" in sys.modules and value is sys.modules["pandas"].NA


def _is_nan(value: object) -> bool:
    return _is_pandas_gap(value) or (isinstance(value, float | np.floating) and np.isnan(value))


def _as_bytes(value: Any, numbers: Set[type]) -> bytes:
    "`numbers` are the types that count as their digits."
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        value = value.item() if value.dtype.kind in "biufSU" else value
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes):
        return value
    if value is None or _is_pandas_gap(value) or (type(value) is float and np.isnan(value)):
        return b""
    if type(value) in numbers and float(value).is_integer():
        return b"%d" % value
    raise NotText(value)


def _cells(column: Any, numbers: Set[type]) -> list[bytes]:
    is_plain = isinstance(column, np.ndarray) and column.dtype.kind not in "Mm"
    values = column.tolist() if is_plain else unstack(column)
    return [value.encode() if type(value) is str else _as_bytes(value, numbers) for value in values]


def _runs_in_arrow(array: Any) -> tuple[bytes, Array, Array]:
    import pyarrow as pa

    array = array.fill_null("") if array.null_count else array
    _, offsets, data = array.buffers()
    width = np.int64 if pa.types.is_large_string(array.type) else np.int32
    bounds = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :]
    bounds = bounds.astype(np.intp)
    first, last = int(bounds[0]), int(bounds[-1])
    text = data[first:last].to_pybytes() if last > first else b""
    return text, bounds[:-1] - first, np.diff(bounds)


def _runs(column: Any) -> tuple[bytes, Array, Array]:
    "The bytes of all cells, with each one's start and length."
    if isinstance(column, Texts) and len(column):
        return _runs_in_arrow(column.array)
    cells = _cells(column, {int})
    lengths = np.fromiter(map(len, cells), np.intp, len(cells))
    return b"".join(cells), lengths.cumsum() - lengths, lengths


def _hashed(buckets: int, column: Any) -> Array:
    hashes = murmur3(*_runs(column))
    hashes -= hashes // np.uint32(buckets) * np.uint32(buckets)  # NumPy's `%` is much slower
    return hashes.view(np.int32)


def _looked_up(places: dict[bytes, int], other: int, numbers: Set[type], column: Any) -> Array:
    if isinstance(column, Texts):  # each distinct value is looked up once
        coded = column.array.dictionary_encode(null_encoding="encode")
        distinct = np.array(coded.dictionary.to_pylist(), object)
        codes: Array = coded.indices.to_numpy()
        return _looked_up(places, other, numbers, distinct).take(codes)
    return np.array([places.get(cell, other) for cell in _cells(column, numbers)], np.int32)


def _unless_nan(name: str, number: Numbering, column: Any) -> Array:
    "For where the words that a CSV may have for NaN would get another number than a gap."
    if isinstance(column, np.ndarray) and column.dtype.kind == "f" and np.isnan(column).any():
        raise ValueError(
            f"the field {name!r} is a column of floats, whose NaN may have been a gap or a word such "
            f"as 'NA'. {_for_floats(name)}"
        )
    return number(column)


def _unless_unclear(name: str, unclear: dict[bytes, str], number: Numbering, column: Any) -> Array:
    "`number` gives -1 for the first of `unclear`, -2 for the second, and so on."
    places = number(column)
    if (lowest := places.min(initial=0)) < 0:
        cell, why = list(unclear.items())[-1 - lowest]
        raise Misuse(f"The field {name!r} has {cell.decode(errors='replace')!r}, {why}")
    return places


def _unclear(values: list[Any], places: dict[bytes, int]) -> dict[bytes, str]:
    "The cells that aren't listed, but that pandas would have read as a listed value, and why."
    unclear = dict.fromkeys(sorted({cell.lstrip(b" ") for cell in places} - {b""}), _STRIPPED)
    if any(map(_is_nan, values)):
        unclear |= {word.encode(): _READ_AS_NAN for word in _NAN_IN_PANDAS if word}
    return {cell: why for cell, why in unclear.items() if cell not in places}


def _listed(name: str, values: list[Any]) -> Numbering:
    places = _places(name, values)
    has_text = any(isinstance(value, str | bytes) and value for value in values)
    unclear = _unclear(values, places)
    marked = places | {cell: -1 - place for place, cell in enumerate(unclear)}
    number: Numbering = partial(
        _looked_up, marked, len(places), frozenset() if has_text else _NUMBERS
    )
    if unclear:
        number = partial(_unless_unclear, name, unclear, number)
    if any(word and word.encode() in places for word in MISSING):
        number = partial(_unless_nan, name, number)
    return number


def _places(name: str, values: Any) -> dict[bytes, int]:
    places: dict[bytes, int] = {}
    for place, value in enumerate(values):
        try:
            cell = _as_bytes(value, _NUMBERS)
        except NotText:
            raise ValueError(
                f"The categories of {name!r} must be text or whole numbers, but have {value!r:.60}."
            ) from None
        if places.setdefault(cell, place) != place:
            raise ValueError(f"The categories of {name!r} have {value!r:.60} twice. List it once.")
    if not places:
        raise ValueError(f"The categories of {name!r} are empty. List them, or give a number.")
    return places


def numbering(name: str, given: object) -> Numbering:
    "For a number of buckets, or a list of values."
    if isinstance(given, int | np.integer):
        buckets = check_int(f"The number of buckets for {name!r}", given)
        if buckets > _MOST_BUCKETS:
            raise ValueError(f"int32 holds 2**31 buckets at most, but {name!r} has {buckets}.")
        return partial(_unless_nan, name, partial(_hashed, buckets))
    if isinstance(given, str | bytes | Set | Mapping) or not np.iterable(given):
        raise TypeError(
            f"The categories of {name!r} must be a whole number of buckets, or a list of values in "
            f"the order of their numbers, but got {given!r:.60}."
        )
    return _listed(name, list(given))
