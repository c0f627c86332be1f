"""The one walker for nested samples and batches.

`jax.tree` sorts keys and torch transposes lists of numbers, so neither will do.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array, is_a
from jax_dataloader._columns.typed import TypedList

Path: TypeAlias = tuple[Any, ...]
COMMON_LEAVES = frozenset({np.ndarray, int, float, bool, str, bytes, np.int64, type(None)})


def is_number_type(kind: type) -> bool:
    "Whether values of this type are scalars that NumPy can stack."
    return issubclass(kind, int | float | complex | np.generic) and not issubclass(
        kind, str | bytes
    )


def is_numbers(value: list[Any]) -> bool:
    "Whether a list holds only numbers, or nested lists of numbers: it is then one array."
    if len(value) > 16 and type(value[0]) is int:
        # For a list of tokens, a sum is thrice as quick as looking at types.
        with suppress(Exception):
            if type(sum(value)) is int:
                return True
    kinds = set(map(type, value))
    if kinds and kinds <= {list, TypedList}:
        return all(map(is_numbers, value))
    return all(map(is_number_type, kinds))


@lru_cache(256)
def _may_have_fields(kind: Any) -> bool:
    return issubclass(kind, tuple | list | Mapping) or dataclasses.is_dataclass(kind)


def children(node: Any) -> Mapping[Any, Any] | None:
    "The fields of a node in their own order, or `None` for a leaf."
    kind: Any = type(node)
    if kind is dict:
        return dict(node)
    if not _may_have_fields(kind):
        return None
    if isinstance(node, tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node))
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list):
        return None if is_numbers(node) else dict(enumerate(node))
    declared = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    # What `__post_init__` has set belongs to the sample as much as its fields do.
    return declared | {
        name: value
        for name, value in getattr(node, "__dict__", {}).items()
        if not (name.startswith("__") or isinstance(getattr(kind, name, None), cached_property))
    }


def attributes(mapping: Any) -> dict[str, Any]:
    "The attributes that a subclass of `dict` or `UserDict` has besides its items."
    found = getattr(mapping, "__dict__", None) if isinstance(mapping, dict | UserDict) else None
    if not found or found is mapping:
        return {}
    storage = mapping.data if isinstance(mapping, UserDict) else mapping
    return {k: v for k, v in found.items() if v is not storage and k not in storage}


def _other_mapping(node: object, fields: dict[Any, Any]) -> Any:
    "For a mapping that is no dict: one of its type where that is safe, and else a dict."
    kind: Any = type(node)
    may_share_storage = isinstance(node, MutableMapping) and not hasattr(kind, "__copy__")
    if may_share_storage or is_a(node, "numpy", "lib.npyio.NpzFile"):
        return fields
    with suppress(Exception):  # most such types are built from a dict, but not all
        new = kind(fields)
        if list(new) == list(fields):
            return new
    return fields


def _new_mapping(node: object, fields: dict[Any, Any]) -> Any:
    "Never assigns through the mapping's own `__setitem__`, which may write to shared storage."
    kind: Any = type(node)
    if not isinstance(node, dict | UserDict):
        return _other_mapping(node, fields)
    if isinstance(node, UserDict):
        new = object.__new__(kind)
        vars(new)["data"] = fields
    else:
        base: Any = OrderedDict if isinstance(node, OrderedDict) else dict
        new = base.__new__(kind)
        for key, value in fields.items():
            base.__setitem__(new, key, value)
    if isinstance(node, defaultdict):
        new.default_factory = node.default_factory
    old = getattr(node, "__dict__", None)
    if old is node:
        object.__setattr__(new, "__dict__", new)
    elif old:
        mirrored = {key: value for key, value in fields.items() if key in old}
        vars(new).update({**mirrored, **attributes(node), **vars(new)})
    return new


def rebuild(node: Any, fields: dict[Any, Any]) -> Any:
    """A new node like `node` that holds `fields`, and shares no storage with it. A mapping that
    can't be built anew, such as a Zarr group, becomes a dict."""
    kind: Any = type(node)
    if kind is dict:
        return fields
    if is_a(node, "torch", "Size") and not all(type(v) is int for v in fields.values()):
        return tuple(fields.values())
    if isinstance(node, tuple | list):
        return getattr(kind, "_make", kind)(fields.values())
    if isinstance(node, Mapping):
        return _new_mapping(node, fields)
    # Constructors are not run, as they may validate what is now a batch.
    new = object.__new__(type(node)) if dataclasses.is_dataclass(kind) else copy.copy(node)
    if hasattr(node, "__dict__") and vars(new) is vars(node):
        object.__setattr__(new, "__dict__", {})
    for key, value in fields.items():
        object.__setattr__(new, key, value)
    return new


def tree_map(
    fn: Callable[[Any, Path], Any],
    node: Any,
    path: Path = (),
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    "Replace each leaf with `fn(leaf, path)`."
    fields = None if is_leaf and is_leaf(node) else children(node)
    if fields is None:
        return fn(node, path)
    return rebuild(node, {k: tree_map(fn, v, (*path, k), is_leaf) for k, v in fields.items()})


def leaves(
    node: Any, path: Path = (), is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[tuple[Any, Path]]:
    "Each leaf with its path."
    fields = None if is_leaf and is_leaf(node) else children(node)
    if fields is None:
        yield node, path
    else:
        for key, value in fields.items():
            yield from leaves(value, (*path, key), is_leaf)


def is_list(node: Any) -> bool:
    "An `is_leaf` for trees in which a list holds one value for each row."
    return isinstance(node, list)


def dotted(path: Path) -> str:
    "A path as users write it."
    return ".".join(map(str, path))


def field_name(path: Path) -> str:
    "A path as errors name it."
    return f"field {dotted(path)!r}" if path else "the data"


def is_array(value: Any) -> bool:
    "Whether `value` is a NumPy, torch, JAX or TensorFlow array."
    return isinstance(value, np.ndarray) or (
        type(value) not in COMMON_LEAVES
        and (
            is_a(value, "torch", "Tensor")
            or is_a(value, "jax", "Array")
            or is_a(value, "tensorflow", "Tensor")
        )
    )


def is_array_like(value: Any) -> bool:
    "Whether `value` converts itself to an array, as tensors and PIL images do."
    kind = type(value)
    convertible = hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")
    return convertible and not isinstance(value, str | bytes)


def to_numpy(value: Any) -> Array:
    "`value` as a NumPy array of the same dtype, sharing its memory where it can."
    if type(value) is np.ndarray:
        return value
    if is_a(value, "numpy.ma", "MaskedArray") and np.ma.is_masked(value):
        first = np.argwhere(np.ma.getmaskarray(value))[0].tolist()
        raise TypeError(
            f"A masked array would lose its mask, which first hides the entry {first}. Pass "
            "x.filled(value) and x.mask instead."
        )
    if is_a(value, "torch", "Tensor"):
        name = str(value.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):  # NumPy knows these only through ml_dtypes
            import ml_dtypes
            import torch

            bits = value.detach().view(getattr(torch, f"int{8 * value.element_size()}"))
            return np.asarray(to_numpy(bits).view(getattr(ml_dtypes, name)))
        value = value.numpy(force=True)
    elif is_a(value, "jax", "Array"):  # an explicit transfer, which jax.transfer_guard allows
        value = sys.modules["jax"].device_get(value)
    return np.asarray(value)


def _copy_numbers(values: list[Any]) -> list[Any]:
    return list(map(_copy_numbers, values)) if values and is_list(values[0]) else values.copy()


def snapshot(sample: Any, convert: bool = False, deep: bool = False) -> Any:
    """Copy what a dataset could overwrite later. With `convert`, tensors and images become NumPy.
    With `deep`, objects of unknown types are copied too, where they allow it."""
    if isinstance(sample, np.ndarray):
        return sample.copy()
    if type(sample) in COMMON_LEAVES or isinstance(sample, np.generic):
        return sample
    if type(sample) is tuple:  # this runs for every sample
        return tuple([snapshot(value, convert, deep) for value in sample])
    if (fields := children(sample)) is not None:
        return rebuild(sample, {k: snapshot(value, convert, deep) for k, value in fields.items()})
    if isinstance(sample, list):
        copied = _copy_numbers(sample)
        return TypedList(copied, sample.empty) if type(sample) is TypedList else copied
    if convert and is_array_like(sample):
        return to_numpy(sample).copy()
    if is_a(sample, "torch", "Tensor"):
        return sample.detach().clone().requires_grad_(sample.requires_grad)
    if deep and not is_array(sample):
        with suppress(Exception):
            return copy.deepcopy(sample)
    return sample
