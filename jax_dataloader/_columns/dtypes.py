"""Choosing or changing a dtype without changing a value in silence."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.tree import Path, field_name, is_list


def native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    "For numbers and records, in the machine's byte order. A compiled JAX function misreads any other."
    if dtype.names:  # `isnative` overlooks a field that is an array
        return dtype.newbyteorder("=")
    return dtype if dtype.isnative or dtype.kind not in "iufcMm" else dtype.newbyteorder("=")


def _has_integers(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    if any(issubclass(kind, int | np.integer) for kind in kinds):
        return True
    return any(issubclass(kind, list | np.ndarray) for kind in kinds) and any(
        _has_integers(value) if is_list(value) else np.asarray(value).dtype.kind in "iu"
        for value in values
    )


def _times_in(values: list[Any]) -> Iterator[Any]:
    "NumPy's dates and durations, and arrays of them, in nested lists."
    for value in values:
        if is_list(value):
            yield from _times_in(value)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "Mm":
            yield value


def _check_times(times: Iterable[Any], dtype: np.dtype[Any], path: Path) -> None:
    "A finer unit has a shorter range, past which NumPy wraps around."
    for time in times:
        if time.dtype == dtype or time.dtype.kind != dtype.kind:
            continue
        with suppress(OverflowError):
            back = time.astype(dtype).astype(time.dtype)
            if (back.astype(np.int64) == time.astype(np.int64)).all():  # NaT too
                continue
        raise ValueError(
            f"Cannot stack {field_name(path)}: it has both {time.dtype} and {dtype} values, and "
            f"some don't fit in the latter. Give them one unit, as with astype('{time.dtype}')."
        )


def exact_array(values: list[Any], path: Path) -> Array:
    "`np.array(values)`, except that no integer or time is changed on the way to a common dtype."
    out = np.array(values)
    out = out.astype(native_dtype(out.dtype), copy=False)  # NumPy keeps a single row's byte order
    if out.dtype.kind not in "fcOMm" or out.dtype.itemsize < 8:
        return out
    if out.dtype.kind in "Mm":
        if {getattr(value, "dtype", None) for value in values} != {out.dtype}:
            _check_times(_times_in(values), out.dtype, path)
        return out
    if out.dtype.kind != "O":
        large = np.abs(out) >= 2.0**53
        if not (large.any() and np.isfinite(out[large]).any() and _has_integers(values)):
            return out
    return _with_exact_integers(values, out, path)


def _with_exact_integers(values: list[Any], out: Array, path: Path) -> Array:
    "`out`, in which NumPy may have rounded large integers, or an array that holds them exactly."
    items = np.array(values, dtype=object).ravel()
    ints = [int(item) for item in items if isinstance(item, int | np.integer)]
    only_ints = len(ints) == len(items)
    if only_ints and min(ints) >= 0 and max(ints) < 2**64:
        return np.array(ints, np.uint64).reshape(out.shape)
    if out.dtype.kind == "O" or only_ints or any(int(float(item)) != item for item in ints):
        raise ValueError(
            f"Cannot stack {field_name(path)}: no dtype holds all its values exactly. "
            "Give them one dtype."
        )
    return out


def common_dtype(arrays: list[Array], path: Path) -> Any:
    "The dtype that NumPy would join the arrays in, provided that it changes no integer or time."
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return native_dtype(dtypes.pop())
    with suppress(TypeError):
        dtype = np.result_type(*dtypes)
        if dtype.kind in "Mm":
            _check_times(arrays, dtype, path)
        rounded = [a for a in arrays if dtype.kind in "fc" and a.dtype.kind in "iu"]
        with np.errstate(invalid="ignore"):
            if all((a.astype(dtype).real.astype(a.dtype) == a).all() for a in rounded):
                return dtype
    raise ValueError(
        f"Cannot stack {field_name(path)}: none of {sorted(map(str, dtypes))}, nor a wider dtype, "
        "holds all its values exactly. Give them one dtype."
    )


def checked_cast(array: Array, dtype: Any, path: Path, fix: str) -> Array:
    "`array.astype(dtype)`. Floats may round, but a value that wraps or overflows is an error."
    with np.errstate(over="ignore", invalid="ignore"):
        out = array.astype(dtype)
        if np.can_cast(array.dtype, out.dtype):
            return out
        if out.dtype.kind in "biu":
            lost = (out != array) | ((out < 0) != (array < 0))
        else:
            lost = np.isfinite(array) & ~np.isfinite(out)
    if lost.any():
        raise ValueError(
            f"Cannot convert {field_name(path)} from {array.dtype} to {out.dtype}: "
            f"{array[lost].flat[0]} does not fit. {fix}"
        )
    return out


def in_jax_dtype(array: Array, path: Path) -> Array:
    "In the dtype that JAX would give it, where JAX lets 64-bit values wrap or overflow."
    dtype = sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    return checked_cast(array, dtype, path, 'Set jax.config.update("jax_enable_x64", True).')


def holding(tokens: Array, *values: int, copy: bool = True) -> Array:
    "`tokens` in the narrowest dtype, from its own upwards, that also holds `values`."
    for dtype in (tokens.dtype, np.int16, np.int32):
        fits = np.iinfo(dtype).min <= min(values) <= max(values) <= np.iinfo(dtype).max
        if np.can_cast(tokens.dtype, dtype) and fits:
            return tokens.astype(dtype, copy=copy)
    return checked_cast(tokens, np.int64, ("input_ids",), "Token ids must fit in int64.")


@lru_cache(256)
def check_fits(value: Any, dtype: Any, path: Path) -> None:
    "Refuse a `pad_value` that a field's dtype would change."
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = low <= value <= high and value == int(value)
    else:
        with np.errstate(over="ignore"):
            fits = (
                dtype.kind in "Mm"
                or not np.isfinite(value)
                or np.isfinite(np.array(value).astype(dtype))
            )
    if not fits:
        raise ValueError(
            f"Cannot pad {field_name(path)} with pad_value={value}: "
            f"its dtype {dtype} can't hold that. "
            "Choose another value for this field, with a dict as pad_value."
        )


def named_dtype(name: str) -> np.dtype[Any]:
    "Also of the types that NumPy lacks, such as bfloat16."
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # which can take over a second

        return np.dtype(getattr(ml_dtypes, name, name))
