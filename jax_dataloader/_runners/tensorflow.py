"""Collate inside `tf.data.Dataset.map`.

A plain function runs there as Python on every batch, because tracing would freeze its random draws.
Its result stays on the Python side, which keeps structure, dtypes and exception types. Rows are
read in the caller's thread, since a dataset may belong to that thread, as an SQLite connection
does.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jax_dataloader._base.tasks import Task
from jax_dataloader._runners.base import Job, Results, Runner, Start, grouped


def on_demand(step: Callable[[], Any]) -> Any:
    "An endless tf.data iterator that maps `step` once for each `next`, and never ahead."
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    untraced = tf.autograph.experimental.do_not_convert(lambda _: step())
    return iter(tf.data.Dataset.from_tensors(0).repeat().map(untraced).with_options(options))


class _Map:
    "Makes any Python calls in a `map`."

    def __init__(self) -> None:
        import tensorflow as tf

        self.calls = calls = list[Any]()  # each is replaced by its result

        def run() -> np.int64:
            calls[:] = [call() for call in calls]
            return np.int64(len(calls))

        self.steps = on_demand(lambda: tf.numpy_function(run, [], tf.int64))

    def __call__(self, calls: list[Callable[[], Any]]) -> list[Any]:
        self.calls[:] = calls
        next(self.steps)
        results = self.calls.copy()
        self.calls.clear()
        return results


# By process. A map takes 20 ms to build, so loaders share those that are not running.
_idle_maps: defaultdict[int, list[_Map]] = defaultdict(list)


def _in_a_map(calls: list[Callable[[], Any]]) -> list[Any]:
    idle = _idle_maps[os.getpid()]
    try:
        run = idle.pop()
    except IndexError:
        run = _Map()
    results = run(calls)
    idle.append(run)
    return results


class TensorFlowLoop(Runner):
    "Runs the stages after the first in a `map`."

    def begin(self, start: Start) -> bool:
        self.call = start.call
        return True

    def map(self, job: Job, tasks: Iterator[Task]) -> Results:
        if not job.rest:
            yield from super().map(job, tasks)
            return
        for group in grouped(tasks, job.group):
            results = _in_a_map([partial(self.call, job.finish, job.read(task)) for task in group])
            results.reverse()
            for task in group:
                yield task, results.pop()
