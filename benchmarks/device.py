"""On a GPU: how long a step of 20 ms waits for images, and how fast arrays and JPEGs reach the device."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_dataloader as jdl
from benchmarks.images import CROP, write_photographs


@jax.jit
def step(weights: jax.Array, images: jax.Array, repeats: int) -> jax.Array:
    weights += images.sum(dtype=jnp.uint32) * 1e-20
    return jax.lax.fori_loop(0, repeats, lambda _, w: jnp.tanh(w @ w), weights)


def seconds_per_step(batches: Iterable[Any], repeats: int, steps: int) -> float:
    weights, times = jnp.eye(1024), []
    for images, _ in islice(batches, steps + 3):
        weights = step(weights, images, repeats)
        weights.block_until_ready()  # as a loop that logs its loss does
        times.append(perf_counter())
    return (times[-1] - times[2]) / steps


def images_per_second(batches: Iterable[Any], wait: Callable[[Any], Any], steps: int) -> float:
    times = [(wait(images), perf_counter())[1] for images, _ in islice(batches, steps + 17)]
    return 256 * steps / (times[-1] - times[16])


def transfer_rates(data: Any, placed: Any, platform: str, steps: int) -> None:
    import torch

    target = "cpu" if platform == "cpu" else "cuda"
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, data))
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=256 * (steps + 17))
    options = {"num_workers": 8, "pin_memory": target == "cuda", "multiprocessing_context": "spawn"}
    theirs = torch.utils.data.DataLoader(
        dataset, 256, sampler=sampler, persistent_workers=True, **options
    )

    def arrive(images: Any) -> None:
        images.to(target, non_blocking=True)
        if target == "cuda":
            torch.cuda.synchronize()

    feeds = {
        "device=": (chain.from_iterable(repeat(placed)), jax.block_until_ready),
        "torch, 8 workers": (theirs, arrive),
    }
    rounds = [[images_per_second(*feed, steps) for feed in feeds.values()] for _ in range(3)]
    for name, rate in zip(feeds, map(median, zip(*rounds))):
        print(f"{name:22} {rate:9,.0f} images a second")


def decoding_rates(platform: str, steps: int) -> None:
    """The imagenet workload, placed on the device, by the kind and number of workers."""
    cores = os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as folder:
        write_photographs(Path(folder), 375, 500, 512)
        crops = jdl.vision.ImageFolder(folder).map(CROP, field="image").repeat()
        for kind, count in [("thread", 1), ("thread", 4), ("thread", cores), ("process", cores)]:
            workers = {"worker_type": kind, "num_workers": count}
            with jdl.DataLoader(crops, "jax", 256, True, device=platform, **workers) as loader:
                pairs = ((batch["image"], batch["label"]) for batch in loader)
                rate = images_per_second(pairs, jax.block_until_ready, max(1, steps * count // 16))
            print(f"{f'JPEGs, {kind} x {count}':22} {rate:9,.0f} images a second")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--platform", default="gpu", help="cpu only shows that the script runs")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    data = np.random.default_rng(0).integers(0, 256, (2048, 224, 224, 3), np.uint8), np.arange(2048)
    placed = jdl.DataLoader(data, batch_size=256, shuffle=True, device=args.platform)
    on_host, resident = jdl.DataLoader(data, batch_size=256, shuffle=True), next(iter(placed))
    repeats = 10
    for _ in range(4):
        repeats = max(1, round(repeats * 0.02 / seconds_per_step(repeat(resident), repeats, 5)))
    endless = jdl.DataLoader(
        jdl.as_dataset(data).repeat(), batch_size=256, shuffle=True, device=args.platform
    )
    feeds = {
        "already on the device": lambda: repeat(resident),
        "device=": lambda: endless,
        "device=, epochs of 8": lambda: chain.from_iterable(repeat(placed)),
        "jax.device_put": lambda: map(jax.device_put, chain.from_iterable(repeat(on_host))),
    }
    rounds = [
        [seconds_per_step(feed(), repeats, args.steps) for feed in feeds.values()] for _ in range(3)
    ]
    times = list(map(median, zip(*rounds)))
    for name, seconds in zip(feeds, times):
        print(f"{name:22} {1e3 * seconds:6.2f} ms a step, {1 - times[0] / seconds:6.1%} waiting")
    transfer_rates(data, placed, args.platform, args.steps)
    decoding_rates(args.platform, args.steps)


if __name__ == "__main__":
    main()
