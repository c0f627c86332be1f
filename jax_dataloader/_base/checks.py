"""Argument checks whose errors name the argument.

Whoever holds a foreign object has imported its library, so recognising one imports nothing.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeAlias, cast

import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"


def check_int(name: str, value: Any, minimum: int | None = 1) -> int:
    "`value` as a Python `int`. NumPy's integers pass; booleans and floats don't."
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return int(value)


def check_optional_int(name: str, value: Any, minimum: int = 1) -> int | None:
    "As `check_int`, letting `None` through."
    return None if value is None else check_int(name, value, minimum)


def check_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not value >= 0:
        raise ValueError(f"{name} must be a number of seconds, or 0 for none, but got {value!r}.")
    return cast(float, value)


def check_flag(name: str, value: Any) -> bool:
    "`value` as a `bool`, so that the string `'false'` can't pass for true."
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    "`value`, if it is one of `choices`."
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but got {value!r}.")
    return value


def check_callable(name: str, value: object) -> Any:
    "`value`, if it can be called."
    if not callable(value):
        raise TypeError(f"{name} must be a function, but got {value!r}.")
    return value


def option(
    default: object, check: Callable[[str, Any], object] | None = None, **rules: object
) -> Any:
    """A field of a dataclass of options. `check` converts a value that was given. `replaces` names
    the options that conflict with this one, and `needs` those of which it needs one."""
    return dataclasses.field(default=default, metadata={"check": check, **rules})


def check_ints(name: str, values: Any) -> Array:
    "`values` as a new one-dimensional int64 array."
    array = np.asarray(values if hasattr(values, "__array__") else list(values))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be a flat sequence of integers, but got {array.dtype} values of shape "
            f"{array.shape}."
        )
    return array.astype(np.int64)


def check_rows(name: str, values: Any, size: int) -> Array:
    "`values` as row numbers of a dataset of `size` rows; negative ones count from the end."
    rows = check_ints(name, values)
    if rows.size:
        low = rows.min()
        high = rows.max()
        if low < -size or high >= size:
            raise IndexError(
                f"{name} has the index {high if high >= size else low}, but the dataset has "
                f"{size} rows."
            )
        if low < 0:
            rows[rows < 0] += size
    return rows


def check_names(name: str, values: Iterable[str] | None) -> list[str] | None:
    "One name or several, as a list; letting `None` through."
    if values is None:
        return None
    names = [values] if isinstance(values, str) else list(values)
    if not (names and all(isinstance(each, str) for each in names)):
        raise ValueError(f"{name} must list one or more names, but got {names!r}.")
    return names


def check_widths(name: str, values: object) -> tuple[int, ...]:
    "Bucket widths, as an increasing tuple."
    if not np.iterable(values) or not (widths := {check_int(name, v) for v in values}):
        raise ValueError(f"{name} must list at least one length, but got {values!r}.")
    return tuple(sorted(widths))


def is_a(value: Any, module: str, name: str) -> bool:
    "Whether `value` is an instance of `module.name`, without importing `module`."
    found: Any = sys.modules.get(module)
    if found is None:
        return False
    for part in name.split("."):
        found = getattr(found, part, ())
    return isinstance(value, found)


def reads_like(dataset: Any, module: str, name: str) -> bool:
    "As `is_a`, but false for a subclass that overrides how rows are read or counted."
    if not is_a(dataset, module, name):
        return False
    parent = attrgetter(name)(sys.modules[module])
    indexed = hasattr(parent, "__len__") or hasattr(parent, "shape")
    methods = ["__getitem__", "__getitems__", "__len__"]
    if not indexed:
        methods.append("__iter__")
    return all(getattr(type(dataset), m, None) is getattr(parent, m, None) for m in methods)


def require(module: str, extra: str) -> Any:
    "Import an optional dependency, or say which extra installs it."
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"This needs {module}, which is not installed. "
            f"Install the extra jax_dataloader[{extra}]: "
            f'run pip install ".[{extra}]" in your clone of jax_dataloader.',
            name=module,
        ) from None
