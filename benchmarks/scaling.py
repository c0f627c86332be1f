"""Costs that must not grow with the dataset, the step or the number of shards. Rates are per second."""

import os
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import jax_dataloader as jdl
from benchmarks import workloads
from benchmarks.peers import Epoch
from benchmarks.timing import Race


class Numbers(jdl.Dataset):
    """Rows that cost nothing to read."""

    batched = True

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return rows


def imports(_: Path) -> Race:
    compiled = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # as pip leaves both packages

    def run(module: str) -> list[Any]:
        return [
            subprocess.run([sys.executable, "-c", f"import {module}"], env=compiled, check=True)
        ]

    return Race(1, {module: partial(run, module) for module in ("numpy", "jax_dataloader")})


def mapped(folder: Path) -> Race:
    import datasets

    def epoch(size: int) -> Epoch:
        workloads.float_table(size)[2].save_to_disk(folder / str(size))
        return jdl.DataLoader(
            datasets.load_from_disk(folder / str(size)), "jax", 128, True, True
        ).__iter__

    return Race(1, {"60,000 rows": epoch(60_000), "600,000 rows": epoch(600_000)})


def packing(_: Path) -> Race:
    dataset = workloads.token_table(1_000_000)
    return Race(len(dataset), {"documents": lambda: [jdl.PackedDataset(dataset, 1024, 50256)]})


def poisson(_: Path) -> Race:
    def epoch(size: int) -> Epoch:
        return jdl.DataLoader(
            Numbers(size), batch_sampler=jdl.PoissonBatchSampler(size, 1000 / size, 1000)
        ).__iter__

    return Race(1, {"10**6 rows": epoch(10**6), "10**9 rows": epoch(10**9)})


def restoring(dataset: Any) -> Race:
    def first_batch(step: int) -> Epoch:
        loader = jdl.DataLoader(dataset, batch_size=128, shuffle=True)
        loader.set_step(step)
        state = loader.state_dict()
        return lambda: loader.load_state_dict(state) or islice(loader, 1)

    return Race(1, {"step 1": first_batch(1), "step 10**9": first_batch(10**9)})


def mixture_of(count: int) -> jdl.MixedDataset:
    sources = [np.ones((60_000 // count, 1024), np.uint16) for _ in range(count)]
    return jdl.MixedDataset(sources, workloads.rng.random(count))


def sources(_: Path) -> Race:
    def epoch(count: int) -> Epoch:
        return partial(islice, jdl.DataLoader(mixture_of(count), batch_size=64, shuffle=True), 1024)

    return Race(1, {"3 sources": epoch(3), "1,000 sources": epoch(1000)})


def shards(_: Path) -> Race:
    def epoch(count: int) -> Epoch:
        loader = jdl.DataLoader(
            Numbers(10**12), batch_size=128, shuffle=True, num_shards=count, shard_index=count - 1
        )
        return lambda: islice(loader, 2048)

    return Race(1, {"1 shard": epoch(1), "1,024 shards": epoch(1024)})


def transport(_: Path) -> Race:
    """Batches of 32 images from two processes."""

    def as_bytes(batch: np.ndarray) -> bytes:
        """Bytes lie within the pickle, and so are copied on both sides."""
        return batch.tobytes()

    images = np.ones((2048, 224, 224, 3), np.uint8)
    load = partial(jdl.DataLoader, images, "jax", 32, True, num_workers=2, worker_type="process")
    return Race(
        32, {"shared memory": load().__iter__, "pickled": load(collate_fn=as_bytes).__iter__}
    )


ALL = {
    **{
        suite.__name__: suite
        for suite in (imports, mapped, packing, poisson, shards, sources, transport)
    },
    "restore": lambda _: restoring(Numbers(10**12)),
    "restore-mixture": lambda _: restoring(mixture_of(3)),
}
