"""Workloads of windows over episodes, and of graphs."""

from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import jax_dataloader as jdl
from benchmarks.timing import Race, Timed
from benchmarks.workloads import rng

LENGTH, BATCH = 16, 256


def frames(count: int) -> dict[str, np.ndarray]:
    return {
        "state": rng.random((count, 64), np.float32),
        "action": rng.random((count, 14), np.float32),
    }


def epoch(dataset: Any) -> Any:
    return jdl.DataLoader(dataset, "jax", BATCH, True, True).__iter__


def windows(_: Path) -> Race:
    data, ids = frames(200_000), np.arange(200_000) // 200
    contenders = {
        "floor": epoch(jdl.WindowDataset(data, LENGTH)),
        "jdl, by= and pad=": epoch(jdl.WindowDataset(data, LENGTH, by=ids, pad=(1, 7))),
        "jdl, Subset": epoch(
            jdl.WindowDataset(jdl.random_split(data, [0.9, 0.1], by=ids)[0], LENGTH, by=False)
        ),
    }
    return Race(BATCH, contenders)


def windows_hdf5(folder: Path) -> Race:
    import h5py

    for i in range(100):
        with h5py.File(folder / f"{i}.h5", "w") as file:
            file.update(frames(200))
    episodes = [dict(h5py.File(folder / f"{i}.h5")) for i in range(100)]
    starts = [(episode, start) for episode in episodes for start in range(200 - LENGTH + 1)]

    def by_hand() -> Iterator[dict[str, np.ndarray]]:
        for picks in rng.permutation(len(starts))[: len(starts) // BATCH * BATCH].reshape(
            -1, BATCH
        ):
            chosen = [starts[i] for i in picks.tolist()]
            yield {
                k: np.stack([episode[k][at : at + LENGTH] for episode, at in chosen])
                for k in episodes[0]
            }

    ids = np.arange(100).repeat(200)
    contenders = {
        "floor": by_hand,
        "jdl, windows joined": epoch(
            jdl.ConcatDataset(jdl.WindowDataset(each, LENGTH) for each in episodes)
        ),
        "jdl, by=": epoch(jdl.WindowDataset(jdl.ConcatDataset(episodes), LENGTH, by=ids)),
    }
    return Race(BATCH, contenders)


def budgets(_: Path) -> Race:
    """Graphs planned per second."""
    nodes = rng.lognormal(3.1, 0.4, 10**6).astype(int).clip(2, 200)

    def rate() -> float:
        start = perf_counter()
        sampler = jdl.BudgetBatchSampler(
            {"nodes": nodes, "edges": 2 * nodes}, {"nodes": 512, "edges": 1280}
        )
        next(jdl.DataLoader(range(10**6), batch_sampler=sampler, num_shards=16, shard_index=0))
        return 10**6 / (perf_counter() - start)

    return Race(1, {"graphs": Timed(rate)})


ALL = {"windows": windows, "windows-hdf5": windows_hdf5, "budgets": budgets}
