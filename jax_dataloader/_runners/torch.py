"""Read as the dataset, and collate as the `collate_fn`, of a `torch.utils.data.DataLoader`.

Each item that torch fetches is a group of whole batches. With workers, this package's own pools
take its place. torch has no public way to set what `get_worker_info()` returns, so that one private
name is used.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jax_dataloader._base.tasks import Task
from jax_dataloader._columns.tree import tree_map
from jax_dataloader._runners.base import Job, Results, Runner, grouped


def introduce_worker(number: int, count: int, seed: int, dataset: object) -> None:
    "Make torch's `get_worker_info()` describe this process."
    from torch.utils.data._utils import worker

    worker._worker_info = worker.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )


def pinned(batch: Any) -> Any:
    "The batch, with its torch tensors in page-locked memory. As in torch, a class may pin itself."

    def pins(node: object) -> bool:
        return hasattr(node, "pin_memory")

    return tree_map(lambda leaf, _: leaf.pin_memory() if pins(leaf) else leaf, batch, is_leaf=pins)


class _Reads:
    "A job's first stage as torch's dataset."

    def __init__(self, job: Job) -> None:
        self.job = job

    def __getitem__(self, group: list[Task]) -> list[tuple[Task, object]]:
        return [(task, self.job.read(task)) for task in group]


class TorchLoop(Runner):
    "torch's loop without workers."

    def map(self, job: Job, tasks: Iterator[Task]) -> Results:
        import torch

        if not job.group:
            return super().map(job, tasks)
        groups = torch.utils.data.DataLoader(
            _Reads(job),
            batch_size=None,
            sampler=grouped(tasks, job.group),
            collate_fn=lambda reads: [(task, job.finish(read)) for task, read in reads],
            generator=torch.Generator(),  # or each epoch would draw from the global one
        )
        return (result for group in groups for result in group)
