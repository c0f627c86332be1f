"""From a column's text to its type and its values."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array

if TYPE_CHECKING:
    import pyarrow as pa

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"]
TRUE, FALSE = ["true", "True", "TRUE"], ["false", "False", "FALSE"]
# Leading zeros and long runs of digits would be lost in a number, so such values count as text.
_INTEGER = r"[-+]?(0|[1-9]\d{0,17}|[1-8]\d{18}|9[01]\d{17})"
_FLOAT = r"[-+]?((\d+POINT\d*|POINT\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|[iI]nf(inity)?)"
_COMMAS = r"[-+]?\d[\d.]*,[\d,.]*\d([eE][-+]?\d+)?"
# For each kind of value in a column: how many there are, and the line and the text of the first.
Census: TypeAlias = dict[str, list[Any]]


def _compute() -> Any:
    return import_module("pyarrow.compute")


def trimmed(column: pa.Array) -> pa.Array:
    return _compute().utf8_trim_whitespace(column)


def kinds_of(column: pa.Array, decimal: str) -> dict[str, Array]:
    "For each kind of value, the places where the column has one."
    compute = _compute()
    column = trimmed(column)
    places = np.arange(len(column))
    patterns = {
        "int64": _INTEGER,
        "float64": _FLOAT.replace("POINT", re.escape(decimal)),
        "missing": "|".join(map(re.escape, MISSING)),
        "bool": "|".join(TRUE + FALSE),
        "commas": _COMMAS,
    }
    found = {}
    for kind, pattern in patterns.items():
        if len(places):
            matches = compute.match_substring_regex(column, f"^({pattern})$").to_numpy(False)
            found[kind] = places[matches]
            places = places[~matches]
            column = column.filter(~matches)
    found["text"] = places
    return {kind: places for kind, places in found.items() if len(places)}


def type_of(name: str, censuses: Sequence[tuple[str, Census]]) -> str:
    "From the census of a column in each file, by the file's URL."
    counts: Counter[str] = Counter()
    for _, census in censuses:
        counts.update({kind: found[0] for kind, found in census.items()})
    numbers = counts["int64"] + counts["float64"]

    def refuse(kinds: Sequence[str], cause: str, fix: str) -> NoReturn:
        url, (_, line, value) = next(
            (url, c[kind]) for kind in kinds for url, c in censuses if kind in c
        )
        raise ValueError(
            f"Cannot read {url}: the column {name!r} {cause}: line {line} has {value!r}. {fix} pass "
            f"csv={{'dtypes': {{{name!r}: 'text'}}}}."
        )

    others = counts["text"] + counts["bool"]
    if counts["commas"] and numbers + counts["commas"] > others:
        refuse(["commas"], "has numbers with commas", "Pass csv={'decimal': ','}, or")
    if others and numbers > others:
        refuse(["text", "bool"], "is mostly numbers, but not all", "Mend that, or")
    if counts["text"] or counts["commas"] or (numbers and counts["bool"]):
        return "text"
    if counts["bool"]:
        return "bool"
    return "int64" if counts.keys() == {"int64"} else "float64"


@cache
def arrow_type(kind: str) -> pa.DataType:
    import pyarrow as pa

    return pa.string() if kind == "text" else pa.from_numpy_dtype(np.dtype(kind))


def as_values(column: pa.Array, kind: str, decimal: str) -> pa.Array:
    "Raises a `ValueError` if a value isn't of that type."
    import pyarrow as pa

    if kind == "text":
        return column
    compute = _compute()
    column = compute.utf8_ltrim(trimmed(column), "+")
    if decimal != ".":
        if compute.any(compute.match_substring(column, ".")).as_py():
            raise ValueError("a number has a point")
        column = compute.replace_substring(column, decimal, ".")
    column = compute.if_else(compute.is_in(column, pa.array(MISSING)), None, column)
    return column.cast(arrow_type(kind))
