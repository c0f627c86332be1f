"""Read a `tf.data.Dataset`, in batches of its own where its shapes are fixed.

Iterating a dataset moves its shuffles on, so whether they are seeded is read from the private
`_inputs`, `_functions` and `_seed`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_dataloader._adapters.base import (
    Adapter,
    Reading,
    chunked,
    shards_would_differ,
    splits_other_orders,
)
from jax_dataloader._base.checks import is_a
from jax_dataloader._columns.columns import nested_lists
from jax_dataloader._columns.tree import Path, leaves, tree_map
from jax_dataloader._sources.foreign import array_column
from jax_dataloader._sources.held import Columns, Items
from jax_dataloader._streams.base import Run

# For each random operation, the place of its first seed among its inputs.
_SEED_INPUT = {"ShuffleDataset": 2, "ShuffleDatasetV3": 2, "RandomDataset": 0, "RandomDatasetV2": 0}


def _has_unseeded_node(nodes: Any) -> bool:
    "In the nodes of one graph. TensorFlow writes no seed as two constant zeros."
    constants = (node for node in nodes if node.op == "Const")
    zeros = {node.name for node in constants if list(node.attr["value"].tensor.int64_val) == [0]}
    for node in nodes:
        if (first := _SEED_INPUT.get(node.op)) is not None:
            seeds = {name.partition(":")[0] for name in node.input[first : first + 2]}
            if seeds <= zeros:
                return True
    return False


def _makes_unseeded_shuffle(function: Any) -> bool:
    "The function of an `interleave` or `flat_map` keeps its datasets only as a graph."
    graph = function.function.graph.as_graph_def()
    bodies = [graph.node, *(inner.node_def for inner in graph.library.function)]
    return any(map(_has_unseeded_node, bodies))


def _reshuffles(dataset: Any) -> bool:
    if type(dataset).__name__ == "CacheDataset":  # once full, it repeats one order
        return False
    # list_files shuffles even one file.
    anew = getattr(dataset, "_reshuffle_each_iteration", False) and int(dataset.cardinality()) != 1
    anew = anew or getattr(dataset, "_rerandomize", False)
    return anew or any(map(_reshuffles, dataset._inputs()))


def _has_unseeded_shuffle(dataset: Any) -> bool:
    seeds = [getattr(dataset, name, None) for name in ("_seed", "_seed2")]
    unseeded = all(seed is not None and seed == 0 for seed in seeds)
    if unseeded or any(map(_makes_unseeded_shuffle, dataset._functions())):
        return True
    return any(map(_has_unseeded_shuffle, dataset._inputs()))


def _shards_order_that(dataset: Any, test: Callable[[Any], bool]) -> bool:
    "Whether it has a `shard` that passes the test."
    if type(dataset).__name__.lstrip("_") == "ShardDataset" and int(dataset._num_shards) > 1:
        return test(dataset)
    return any(_shards_order_that(inner, test) for inner in dataset._inputs())


def _from_tensor(leaf: Any, path: Path) -> Any:
    "A nested dataset stays as it is, for the user's `map` to unpack."
    return _unnest(leaf.numpy(), path) if hasattr(leaf, "numpy") else leaf


def _unnest(leaf: Any, _: Path) -> Any:
    "A RaggedTensor arrives as an array of arrays."
    objects = isinstance(leaf, np.ndarray) and leaf.dtype == object and leaf.size
    return nested_lists(leaf) if objects and isinstance(leaf.flat[0], np.ndarray) else leaf


class TensorStream(Adapter):
    stacked = counts_passes = True

    def __init__(self, dataset: Any) -> None:
        import tensorflow as tf

        self.iterable = dataset
        self.reshuffles = _reshuffles(dataset)
        self.splits_reshuffled = self.reshuffles and _shards_order_that(dataset, _reshuffles)
        self.batched = dict[int, Any]()
        specs = tf.nest.flatten(dataset.element_spec)
        self.fixed = all(isinstance(s, tf.TensorSpec) and s.shape.is_fully_defined() for s in specs)

        self.nested = any(isinstance(spec, tf.data.DatasetSpec) for spec in specs)

    def check_split(self, hosts: int) -> None:
        if _shards_order_that(self.iterable, _has_unseeded_shuffle):
            raise splits_other_orders(
                "this tf.data stream shuffles with no seed before its shard",
                "Seed that shuffle, or move it after shard. For list_files, pass shuffle=False.",
            )

    def check_shards(self) -> None:
        if _has_unseeded_shuffle(self.iterable) or self.iterable.options().deterministic is False:
            raise shards_would_differ(
                "this tf.data stream has another order on each host",
                "Seed its shuffles and keep it deterministic (for TFDS, pass shuffle_files=False), "
                "or split it yourself and pass presplit='hosts'.",
            )

    def read(self, iterable: Any, run: Run, size: int, state: Any) -> Reading:
        if not self.fixed:
            elements = self.iterable if self.nested else self.iterable.as_numpy_iterator()
            items = (tree_map(_from_tensor if self.nested else _unnest, item) for item in elements)
            return (Items(chunk, True, "values") for chunk in chunked(items, size)), None
        if size not in self.batched:
            self.batched[size] = self.iterable.batch(size)
        trees = (
            tree_map(lambda leaf, _: array_column(leaf), batch)
            for batch in self.batched[size].as_numpy_iterator()
        )
        return (Columns(tree, len(next(leaves(tree))[0])) for tree in trees), None


def open_tf_data(dataset: object) -> Adapter | None:
    return TensorStream(dataset) if is_a(dataset, "tensorflow", "data.Dataset") else None
