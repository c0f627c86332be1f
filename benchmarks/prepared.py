"""Workloads that read what was prepared once, and the cost of preparing it."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import jax_dataloader as jdl
from benchmarks import files, images
from benchmarks.timing import Race, Timed
from benchmarks.workloads import ours, rng


def tokens(folder: Path) -> Race:
    for i in range(4):
        values = rng.integers(0, 50256, 20_000_000, np.uint16)
        values[rng.random(len(values)) < 1 / 700] = 50256
        values.tofile(folder / f"{i}.bin")
    dataset = jdl.TokenDataset(folder, 1024, dtype="uint16", eos_token_id=50256)
    maps = [np.memmap(file, np.uint16, "r") for file in dataset.files]

    def slices() -> Iterator[list[np.ndarray]]:
        """nanoGPT's way, but without opening the map anew for each batch, and without torch."""
        for step in range(len(dataset) // 32):
            starts = rng.integers(0, len(data := maps[step % 4]) - 1024, 32).tolist()
            yield [
                np.stack([data[i + k : i + k + 1024].astype(np.int64) for i in starts])
                for k in (0, 1)
            ]

    return Race(32, {**ours(dataset, 32), "nanoGPT's loop": slices})


def imagenet_saved(folder: Path) -> Race:
    images.write_photographs(folder / "photos", 375, 500, 2048)
    photos = jdl.vision.ImageFolder(folder / "photos")
    photos.map(jdl.vision.Resize((256, 256)), field="image").save(folder / "saved", num_workers=2)
    crops = jdl.FileDataset(folder / "saved").map(images.CROP, field="image")
    contenders = {**ours(crops, 64, num_workers=2), "tf.data": images.flax_recipe(photos)}
    return Race(64, contenders, cut_after=30, turn=1)


def saving(folder: Path) -> Race:
    """Tokens per second."""
    chain = files.tokenized(folder / "texts")[0]

    def iterate() -> int:
        return sum(jdl.DataLoader(chain, batch_size=1024, collate_fn=jdl.on_samples(count)))

    def count(rows: list[Any]) -> int:
        return sum(len(row["input_ids"]) for row in rows)

    def rate(fn: Any) -> float:
        shutil.rmtree(folder / "saved", ignore_errors=True)
        start = perf_counter()
        fn()
        return total / (perf_counter() - start)

    total, ways = iterate(), {"floor": iterate, "jdl": lambda: chain.save(folder / "saved")}
    return Race(1, {name: Timed(lambda fn=fn: rate(fn)) for name, fn in ways.items()})


ALL = {"tokens": tokens, "imagenet-saved": imagenet_saved, "saving": saving}
