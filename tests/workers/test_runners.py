"""The smallest use of each module in `_runners/`."""

import time
from functools import partial
from operator import attrgetter

import numpy as np

from jax_dataloader._base.tasks import Task
from jax_dataloader._runners.base import (
    EpochResources,
    Job,
    LoaderResources,
    Payload,
    Runner,
    WorkerOptions,
)
from jax_dataloader._runners.generators import seeded_by
from jax_dataloader._runners.pools import ThreadPool, run_ahead
from jax_dataloader._runners.tensorflow import TensorFlowLoop
from jax_dataloader._runners.torch import TorchLoop
from jax_dataloader._runners.transport import dumps, loads


def test_base():
    tasks = (Task(0, 0, step, 0, rows=step) for step in range(3))
    results = Runner().map(Job([attrgetter("rows"), str]), tasks)
    assert [result for _, result in results] == ["0", "1", "2"]


def test_pools():
    def slow_double(task):
        time.sleep(0.01 * (task.step % 3))
        return 2 * task.step

    loader_resources = LoaderResources(
        partial(ThreadPool, WorkerOptions(3, "thread", 2, 0, True)), None
    )
    resources = EpochResources(loader_resources, Payload([], None, None), key=(0,), temporary=True)
    results = resources.map(Job([slow_double]), (Task(0, 0, step, 0, None) for step in range(10)))
    assert [result for _, result in results] == list(range(0, 20, 2))
    resources.release()
    assert list(run_ahead((i for i in range(5)), 2, resources)) == [0, 1, 2, 3, 4]


def test_settings():
    assert seeded_by(lambda: np.random.seed(0)) == ["NumPy"]


def test_tensorflow():

    resources = EpochResources(
        LoaderResources(TensorFlowLoop, None), Payload([], None, None), key=(0,), temporary=True
    )
    results = resources.map(
        Job([attrgetter("rows"), sum], group=1), iter([Task(0, 0, 0, 0, [1, 2])])
    )
    assert [result for _, result in results] == [3]


def test_torch():
    results = TorchLoop().map(
        Job([attrgetter("rows"), sum], group=1), iter([Task(0, 0, 0, 0, [1, 2])])
    )
    assert [result for _, result in results] == [3]


def test_transport():
    assert loads(dumps({"x": np.arange(3), "f": lambda: 7}, outward=False))["f"]() == 7
