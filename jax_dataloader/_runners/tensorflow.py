"""Collate inside `tf.data.Dataset.map`.

A plain function runs there as Python on every batch, because tracing would freeze its random draws.
Its result stays on the Python side, which keeps structure, dtypes and exception types. Rows are
read in the caller's thread, since a dataset may belong to that thread, as an SQLite connection
does.
"""

from __future__ import annotations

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


class TensorFlowLoop(Runner):
    "Runs the stages after the first in a `map`."

    def __init__(self) -> None:
        import tensorflow as tf

        self.calls = calls = list[Any]()  # each is replaced by its result

        def run() -> np.int64:
            calls[:] = [call() for call in calls]
            return np.int64(len(calls))

        self.steps = on_demand(lambda: tf.numpy_function(run, [], tf.int64))

    def begin(self, start: Start) -> bool:
        self.call = start.call
        return True

    def map(self, job: Job, tasks: Iterator[Task]) -> Results:
        if not job.rest:
            yield from super().map(job, tasks)
            return
        for group in grouped(tasks, job.group):
            self.calls[:] = [partial(self.call, job.finish, job.read(task)) for task in group]
            next(self.steps)
            results = self.calls[::-1]
            self.calls[:] = []
            for task in group:
                yield task, results.pop()
