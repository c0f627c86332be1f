"""From a column's text to its type and its values.

pyarrow's casts say what some cells hold, as a set of *contents*. The union of those sets, over all
blocks and files, gives the column's type:

    "1", "2"       {int}             int64
    "3", ""        {int, gap}        float64
    "02134"        {zeros}           text
"""

from __future__ import annotations

import re
from collections.abc import Set
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.gaps import MISSING
from jax_dataloader._formats.csv.options import CsvOptions

if TYPE_CHECKING:
    import pyarrow as pa

TRUE, FALSE = ("true", "True", "TRUE"), ("false", "False", "FALSE")
# "big" is a whole number that float64 may round, and "zeros" a number with leading zeros.
# "marks" is a number with a comma or a point that the options don't explain.
Content: TypeAlias = Literal["int", "float", "bool", "text", "gap", "big", "zeros", "marks"]
_EXACT = 2**53
_TRIED_FIRST = 16  # cells; a cast that fails is slow, and goes through all that it is given
_AFTER_LEADING_ZERO = np.isin(np.arange(256), list(b"0123456789xX"))
_NOTATIONS = ((".", None), (".", ","), (",", None), (",", "."))  # decimal and thousands


def _compute() -> Any:
    return import_module("pyarrow.compute")


@cache
def arrow_type(kind: str) -> pa.DataType:
    import pyarrow as pa

    return pa.string() if kind == "text" else pa.from_numpy_dtype(np.dtype(kind))


@cache
def _texts(values: tuple[str, ...]) -> pa.Array:
    import pyarrow as pa

    return pa.array(values, pa.string())


def _grouped(thousands: str, decimal: str) -> str:
    "The pattern of 1,200,000.5, and of India's 12,00,000.5."
    mark, point = (f"\\x{{{ord(each):x}}}" for each in (thousands, decimal))
    return rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}({point}\d*)?"


_ANY_NOTATION = "|".join(
    [
        _grouped(",", "."),
        _grouped(".", ","),
        r"[-+]?((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?",
        r"[-+]?(?i:inf|infinity|nan)",
    ]
)


def _trimmed(column: pa.Array, options: CsvOptions) -> pa.Array:
    "Without spaces, and with a null for each gap."
    compute = _compute()
    column = compute.utf8_trim_whitespace(column)
    gaps = compute.is_in(column, _texts(MISSING + options.missing))
    return compute.if_else(gaps, None, column) if gaps.true_count else column


def _as_arrow_writes(column: pa.Array, options: CsvOptions) -> pa.Array:
    "Trimmed numbers in the notation that pyarrow casts."
    compute = _compute()
    if options.thousands:
        pattern = f"^{_grouped(options.thousands, options.decimal)}$"
        is_grouped = compute.match_substring_regex(column, pattern)
        bare = compute.replace_substring(column, options.thousands, "")
        column = compute.if_else(is_grouped, bare, column)
    if options.decimal != ".":
        column = compute.replace_substring(column, ".", "?")
        column = compute.replace_substring(column, options.decimal, ".")
    return compute.ascii_ltrim(column, "+")


def _cast(column: pa.Array, kind: str) -> pa.Array | None:
    try:
        if len(column) > 8 * _TRIED_FIRST:
            column[:_TRIED_FIRST].cast(arrow_type(kind))
        return column.cast(arrow_type(kind))
    except ValueError:
        return None


def _bounds(column: pa.Array) -> Array:
    "Where each cell starts among the column's bytes, and then the end."
    return np.frombuffer(column.buffers()[1], np.int32, len(column) + 1, 4 * column.offset)


def _blanks_as_nulls(column: pa.Array) -> pa.Array:
    import pyarrow as pa

    bounds = _bounds(column)
    filled = bounds[1:] > bounds[:-1]
    if column.offset or filled.all():
        return column
    valid = pa.py_buffer(np.packbits(filled, bitorder="little"))
    return pa.Array.from_buffers(column.type, len(column), [valid, *column.buffers()[1:]])


def _has_leading_zeros(numbers: pa.Array) -> bool:
    "Such as 007 and -01; and 0x1F, which pyarrow casts too. A null has no bytes."
    bounds = _bounds(numbers)
    text = np.frombuffer(numbers.buffers()[2], np.uint8)
    starts = bounds[:-1].astype(np.intp)
    starts += text.take(starts, mode="clip") == ord("-")
    is_zero = text.take(starts, mode="clip") == ord("0")
    zeros = starts[is_zero & (starts + 1 < bounds[1:])]
    return bool(_AFTER_LEADING_ZERO.take(text.take(zeros + 1)).any())


def _has_big_integers(numbers: pa.Array, values: pa.Array) -> bool:
    if np.diff(_bounds(numbers)).max() < len(str(_EXACT)):
        return False
    array = values.to_numpy(zero_copy_only=False)
    large = numbers.filter((array >= _EXACT) | (array <= -_EXACT))
    return bool(len(large) and _compute().match_substring_regex(large, r"^-?\d+$").true_count)


def _as_numbers(numbers: pa.Array) -> tuple[set[Content], pa.Array] | None:
    "`None` unless all cells are numbers as pyarrow writes them, or nulls, and some are numbers."
    if numbers.null_count == len(numbers):
        return None
    contents: set[Content] = {"int"}
    has_point = "." in (numbers[0].as_py() or "")
    if has_point or (values := _cast(numbers, "int64")) is None:
        contents = {"float"}
        if (values := _cast(numbers, "float64")) is None:
            return None
    if numbers.null_count:
        contents.add("gap")
    if _has_leading_zeros(numbers):
        contents.add("zeros")
    if _has_big_integers(numbers, values):
        contents.add("big")
    return contents, values


def _of_others(trimmed: pa.Array) -> Content:
    compute = _compute()
    cells = trimmed.drop_null()
    if not compute.is_in(cells, _texts(TRUE + FALSE)).false_count:
        return "bool"
    for some in (cells[:_TRIED_FIRST], cells):
        if compute.match_substring_regex(some, f"^({_ANY_NOTATION})$").false_count:
            return "text"
    return "marks"


def _is_plain(column: pa.Array, options: CsvOptions) -> bool:
    "Whether a cast that succeeds is right. It would make floats of +1, and of integers beside NaN."
    if not options.has_usual_numbers or options.decimal != ".":
        return False
    data = column.buffers()[2].to_pybytes()
    return not (b"+" in data or b"N" in data or b"n" in data)


def examine(column: pa.Array, options: CsvOptions) -> tuple[set[Content], pa.Array | None]:
    "What the cells hold; and their values, if they are numbers."
    if _is_plain(column, options) and (found := _as_numbers(_blanks_as_nulls(column))):
        return found
    trimmed = _trimmed(column, options)
    gaps: set[Content] = {"gap"} if trimmed.null_count else set()
    if trimmed.null_count == len(trimmed):
        return gaps, None
    return _as_numbers(_as_arrow_writes(trimmed, options)) or (gaps | {_of_others(trimmed)}, None)


def kind_of(contents: Set[str]) -> str:
    "A column's type; or `marks`, if its numbers can be read in two ways."
    if contents & {"text", "zeros"}:
        return "text"
    if "bool" in contents:
        return "bool" if contents <= {"bool", "gap"} else "text"
    if "marks" in contents:
        return "marks"
    if "big" in contents:
        return "text" if "float" in contents else "int64"
    return "int64" if contents == {"int"} else "float64"


def as_values(column: pa.Array, kind: str, options: CsvOptions) -> pa.Array | None:
    "`None` if a cell isn't of that type."
    if kind == "text":
        return column
    return _cast(_as_arrow_writes(_trimmed(column, options), options), kind)


def is_value(name: str) -> bool:
    "Whether a name in a header could as well be a number or a truth value."
    return name in TRUE + FALSE or bool(re.fullmatch(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", name))


def explain_marks(name: str, line: int, cell: str, options: CsvOptions) -> str:
    "Each way to read the cell, with its option."
    import pyarrow as pa

    readings: dict[float, str] = {}
    for decimal, thousands in _NOTATIONS:
        notation = CsvOptions(decimal=decimal, thousands=thousands)
        if (values := as_values(pa.array([cell]), "float64", notation)) is not None:
            number = values[0].as_py()
            both = {"decimal": decimal, "thousands": thousands}
            changes = {key: mark for key, mark in both.items() if mark != getattr(options, key)}
            readings.setdefault(number, f"csv={changes} to read it as {number:.15g}, ")
    return (
        f"the column {name!r} has numbers with commas or points: line {line} has {cell!r}. Pass "
        f"{''.join(readings.values())}or csv={{'dtypes': {{{name!r}: 'text'}}}}."
    )
