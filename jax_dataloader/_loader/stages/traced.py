"""Trace an `on_tensors` function into a `tf.data` map."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_dataloader._base.draws import Draws
from jax_dataloader._columns.tree import Path, field_name, is_list, leaves, tree_map
from jax_dataloader._runners.tensorflow import on_demand
from jax_dataloader.collate import Collate


class _Graph:
    "A function traced for batches of one structure, dtypes and trailing shapes."

    def __init__(self, fn: Callable[[Any], Any], batch: Any, arrays: dict[Path, Any]) -> None:
        import tensorflow as tf

        self.inputs = inputs = list[Any]()
        self.outputs = outputs = list[Any]()  # holds the tree of tensors that `fn` returned
        dtypes = [
            tf.string if a.dtype.kind in "OSU" else tf.as_dtype(a.dtype) for a in arrays.values()
        ]
        untraced = tf.autograph.experimental.do_not_convert

        def unflatten(tensors: Any) -> Any:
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
                return tf.function(converted)(*tensors)

        self.steps = on_demand(step)

    def __call__(self, arrays: dict[Path, Any]) -> Any:
        self.inputs[:] = arrays.values()
        tensors = iter(next(self.steps))

        def fetch(leaf: Any, _: Path) -> Any:
            value = None if leaf is None else next(tensors).numpy()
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
                self.graphs[signature] = _Graph(self.fn, data, arrays)
            return self.graphs[signature](arrays)
