"""Trace an `on_tensors` function into a `tf.data` map."""

from __future__ import annotations

import threading
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from jax_dataloader._base.draws import Draws
from jax_dataloader._columns.tree import Path, field_name, is_list, leaves, tree_map
from jax_dataloader._runners.tensorflow import on_demand
from jax_dataloader.collate import Collate


def _has_seeds(graph: Any) -> bool:
    "Whether any random op of a graph, or of the functions that it calls, has a seed."
    definition = graph.as_graph_def()
    nodes = chain(definition.node, *(each.node_def for each in definition.library.function))
    return any(node.attr["seed"].i for node in nodes if "seed" in node.attr)


def _own_seed(graph: Any, earlier: list[_Graph]) -> None:
    "Seeded ops start over in each graph, so batches of each shape would get the same draws."
    if earlier and (graph.seed is not None or earlier[0].has_seeds):
        entropy = [(graph.seed or 0) % 2**64, len(earlier)]
        graph.seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])


class _Graph:
    "A function traced for batches of one structure, dtypes and trailing shapes."

    def __init__(
        self, fn: Callable[[Any], Any], batch: Any, arrays: dict[Path, Any], earlier: list[_Graph]
    ) -> None:
        import tensorflow as tf

        self.has_seeds = False  # known only of the first graph
        self.inputs = inputs = list[Any]()
        self.outputs = outputs = list[Any]()  # holds the tree of tensors that `fn` returned
        dtypes = [
            tf.string if a.dtype.kind in "OSU" else tf.as_dtype(a.dtype) for a in arrays.values()
        ]
        untraced = tf.autograph.experimental.do_not_convert

        def unflatten(tensors: Any) -> Any:
            _own_seed(tf.compat.v1.get_default_graph(), earlier)
            by_path = dict(zip(arrays, tensors))
            return tree_map(lambda _, path: by_path[path], batch, is_leaf=is_list)

        def flatten(result: Any) -> tuple[Any, ...]:
            outputs[:] = [result]
            return tuple(leaf for leaf, _ in leaves(result) if leaf is not None)

        unflatten = untraced(unflatten)
        flatten = untraced(flatten)

        def converted(*tensors: Any) -> Any:  # AutoGraph turns an `if` in `fn` into graph code
            return flatten(fn(unflatten(tensors)))

        def step() -> Any:
            tensors = tf.numpy_function(lambda: list(inputs), [], dtypes)
            for tensor, array in zip(tensors, arrays.values()):
                tensor.set_shape((None, *array.shape[1:]))
            with Draws(None):  # a draw here would be frozen into the graph
                traced = tf.function(converted).get_concrete_function(*tensors)
            self.has_seeds = not earlier and _has_seeds(traced.graph)
            return traced(*tensors)

        self.steps = on_demand(step)

    def __call__(self, arrays: dict[Path, Any]) -> Any:
        self.inputs[:] = arrays.values()
        tensors = iter(next(self.steps))

        def fetch(leaf: Any, path: Path) -> Any:
            if leaf is None:
                return None
            if not hasattr(tensor := next(tensors), "numpy"):
                raise TypeError(
                    f"on_tensors gives NumPy arrays, but {field_name(path)} is a "
                    f"{type(tensor).__name__}. Return dense tensors, as from tf.sparse.to_dense."
                )
            value = tensor.numpy()
            if isinstance(value, np.ndarray) and value.dtype == object:
                return value.tolist()
            return value

        return tree_map(fetch, self.outputs[0])


class TracedCollate(Collate):
    form = "batch"
    builtin = False

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = fn
        self.lock = threading.Lock()
        self.graphs: dict[Any, _Graph] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return TracedCollate, (self.fn,)

    def apply(self, data: Any) -> Any:
        arrays = {}
        for leaf, path in leaves(data, is_leaf=is_list):
            if is_list(leaf) and not all(isinstance(value, str | bytes) for value in leaf):
                raise TypeError(
                    f"on_tensors needs numbers or strings of one shape, but {field_name(path)} "
                    "is neither. Use on_batch."
                )
            arrays[path] = np.array(leaf, object) if is_list(leaf) else leaf
        signature = tuple((path, array.dtype, array.shape[1:]) for path, array in arrays.items())
        with self.lock:
            if signature not in self.graphs:
                self.graphs[signature] = _Graph(self.fn, data, arrays, [*self.graphs.values()])
            return self.graphs[signature](arrays)
