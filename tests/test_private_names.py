"""Other libraries' private names that the adapters use. These tests fail when one changes."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor, wait
from configparser import ConfigParser

import datasets
import h5py
import pytest
import torch
from datasets import iterable_dataset

import jax_dataloader as jdl
from jax_dataloader._base.tasks import Task
from jax_dataloader._runners.base import Cargo, Job, Lease, Runners, Workers
from jax_dataloader._runners.torch import TorchProcesses, checked_context
from jax_dataloader._streams import huggingface
from tests.support import ROOT


def test_the_lowest_torch_that_is_allowed_is_the_one_tested():
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    assert torch.__version__.startswith(settings["extras"]["torch"].removeprefix("torch>=") + ".")


def test_torchs_processes_wake_us_and_take_tasks_by_number():
    def work(task):
        import torch

        time.sleep(task.rows)
        return torch.utils.data.get_worker_info().id

    workers = Workers(2, "process", 1, 0, True)
    runners = Runners(lambda: TorchProcesses(workers, checked_context(None)), workers)
    lease, job = Lease(runners, Cargo([], None, None), (0,), True), Job([work], pinned=True)
    tasks = [Task(0, 0, 0, worker, 0) for worker in (1, 1, 0, 1)]
    assert [number for _, number in lease.map(job, iter(tasks))] == [1, 1, 0, 1]
    with pytest.raises(queue.Empty):  # without `_timeout`, this would give the result
        lease.runner.submit(job, Task(0, 0, 0, 0, 5))()
    lease.release()


def test_h5py_reads_under_the_lock_that_we_take(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file, ThreadPoolExecutor(1) as pool:
        data = file.create_dataset("x", data=[1, 2])
        with h5py._objects.phil:
            reading = pool.submit(data.__getitem__, 1)
            assert not wait([reading], 0.2).done
        assert reading.result() == 2


def test_hugging_face_names():
    for name in (*huggingface._WHOLE_STATE, *huggingface._CUTS, huggingface._BUFFER):
        assert issubclass(getattr(iterable_dataset, name), iterable_dataset._BaseExamplesIterable)
    table = datasets.Dataset.from_dict({"i": [1, 2]}).select([1, 0])
    assert table._indices.column(0).to_pylist() == [1, 0]
    assert table.features._column_requires_decoding == {"i": False}
    stream = datasets.interleave_datasets([table.to_iterable_dataset().shuffle().skip(1)] * 2)
    assert jdl.DataLoader(stream).element_spec["i"].shape == (1,)
    kinds = huggingface.HuggingFaceStream(stream).kinds
    assert {"SkipExamplesIterable", huggingface._BUFFER, "ArrowExamplesIterable"} <= kinds
