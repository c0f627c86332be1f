"""Find the leaves of a batch that JAX can hold, and put others in their place.

`jax.tree` would sort the keys of dicts, so it is asked only about classes that are registered with
it.
"""

from __future__ import annotations

import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from jax_dataloader._base.checks import is_a
from jax_dataloader._columns.tree import (
    Path,
    children,
    is_array,
    is_list,
    leaves,
    rebuild,
    to_numpy,
    tree_map,
)
from jax_dataloader.batch import Batch


def _stays_on_host(node: Any) -> bool:
    return is_list(node) and not any(is_array(leaf) for leaf, _ in leaves(node))


@cache
def _pytree_subclass(kind: Any) -> Any:
    "A subclass of a mapping such as `BatchEncoding` that `jit` accepts. The class itself is left alone."
    import jax

    def pickled(node: Any, protocol: int) -> tuple[Any, ...]:
        "As the user's class, since this one can't be imported."
        return with_pytrees, (rebuild(_empty_as(kind, node), dict(node)),)

    members = {"__module__": kind.__module__, "__reduce_ex__": pickled}
    subclass: Any = type(kind.__name__, (kind,), members)
    empty = _new(subclass)
    jax.tree_util.register_pytree_node(
        subclass,
        lambda node: (list(node.values()), tuple(node)),
        lambda keys, values: rebuild(empty, dict(zip(keys, values))),
    )
    return subclass


def _new(kind: Any) -> Any:
    new = kind.__new__(kind)
    if isinstance(new, UserDict):
        vars(new)["data"] = {}
    return new


def _empty_as(kind: Any, mapping: Any) -> Any:
    "An empty mapping of this class, with the attributes of `mapping`."
    new = _new(kind)
    old = getattr(mapping, "__dict__", {})
    if old is mapping:
        object.__setattr__(new, "__dict__", new)
    else:
        vars(new).update({**old, **vars(new)})
    return new


def _as_pytree(mapping: Any) -> Any:
    return _empty_as(_pytree_subclass(mapping.__class__), mapping)


def with_pytrees(node: Any) -> Any:
    "The batch, with a subclass that `jit` accepts for each mapping that it would refuse."
    if type(node) is np.ndarray:
        return node
    if type(node) is tuple:
        return tuple(map(with_pytrees, node))
    if not isinstance(node, dict | UserDict):
        return node
    fields = {key: with_pytrees(value) for key, value in node.items()}
    if type(node) is dict:
        return fields
    import jax

    return rebuild(_as_pytree(node) if jax.tree_util.all_leaves([node]) else node, fields)


Build: TypeAlias = Callable[[Iterator[Any]], Any]


def flatten(node: Any, path: Path, found: list[tuple[Any, Path]]) -> Build:
    """Add the node's numeric leaves to `found`. Returns the function that builds the node again,
    from an iterator of new leaves."""
    kind = type(node)
    if kind is np.ndarray and node.dtype.kind in "biuf":
        found.append((node, path))
        return next
    if kind is tuple:
        builds = [flatten(value, (*path, i), found) for i, value in enumerate(node)]
        return lambda new: tuple([build(new) for build in builds])
    if kind is dict:
        return _flatten_fields(node, node, path, found)
    if node is None or _stays_on_host(node):
        return lambda _: node
    if is_array(node) or isinstance(node, int | float | complex | np.generic):
        return _flatten_leaf(node, path, found)
    return _flatten_object(node, path, found)


def _flatten_leaf(node: Any, path: Path, found: list[tuple[Any, Path]]) -> Build:
    "An array or a number. Text, times, objects and records stay where they are."
    leaf = node if is_a(node, "jax", "Array") else to_numpy(node)
    if isinstance(leaf, np.ndarray) and (leaf.dtype.kind in "OSUTMm" or leaf.dtype.names):
        return lambda _: node
    found.append((leaf, path))
    return next


def _flatten_fields(
    like: Any, fields: Mapping[Any, Any], path: Path, found: list[tuple[Any, Path]]
) -> Build:
    "A container's fields, which are built again into one that is `like` it."
    named = {key: flatten(value, (*path, key), found) for key, value in fields.items()}
    return lambda new: rebuild(like, {key: build(new) for key, build in named.items()})


def _flatten_object(node: Any, path: Path, found: list[tuple[Any, Path]]) -> Build:
    "A class that is registered with JAX, another container, or an object that stays as it is."
    trees = sys.modules["jax"].tree_util
    registered = not trees.all_leaves([node])
    if registered and not isinstance(node, dict | list | tuple):
        pairs, shape = trees.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
        keys = [str(keys[0]).strip(".[]'") for keys, _ in pairs]
        builds = [flatten(value, (*path, key), found) for key, (_, value) in zip(keys, pairs)]
        return lambda new: shape.unflatten([build(new) for build in builds])
    if (fields := children(node)) is None:
        return lambda _: node
    like = _as_pytree(node) if isinstance(node, dict | UserDict) and not registered else node
    return _flatten_fields(like, fields, path, found)


def goes_to_device(columns: object) -> bool:
    "Whether every leaf of some columns is an array that JAX can hold."
    found: list[tuple[Any, Path]] = []
    flatten(columns, (), found)
    return len(found) == sum(1 for _ in leaves(columns))


def spec_of(batch: object) -> Any:
    "A `jax.ShapeDtypeStruct` for each array or number of a batch, and `None` for other leaves."
    import jax

    def spec(leaf: Any, path: Path) -> Any:
        if isinstance(batch, Batch) and path == ("bucket_key",):
            return leaf
        if isinstance(leaf, jax.Array):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        if is_array(leaf) or isinstance(leaf, int | float | complex | np.number):
            array = to_numpy(leaf)
            return jax.ShapeDtypeStruct(array.shape, array.dtype)
        if leaf is None or is_list(leaf) or jax.tree_util.all_leaves([leaf]):
            return None
        return jax.tree.map(lambda each: spec(each, path), leaf)

    return tree_map(spec, batch, is_leaf=_stays_on_host)
