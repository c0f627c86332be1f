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


def tfds_folder(folder: Path) -> Race:
    import grain
    import tensorflow as tf
    import tensorflow_datasets as tfds
    from sklearn.datasets import load_sample_image

    from tests.files.prepared import prepare

    photo, kinds = load_sample_image("china.jpg"), tfds.features
    features = {
        "image": kinds.Image(shape=(32, 32, 3)),
        "label": kinds.ClassLabel(num_classes=10),
        "id": kinds.Text(),
    }
    rows = [
        {"image": photo[top : top + 32, left : left + 32], "label": i % 10, "id": f"train_{i:05}"}
        for i, (top, left) in enumerate(rng.integers(0, (395, 608), (8192, 2)))
    ]
    records, arrays = (
        prepare(folder / name, features, {"train": rows}, name, 8, ordered=False)
        for name in ("tfrecord", "array_record")
    )

    def decoded(builder: Any) -> Any:
        return jdl.TFDSDataset(builder.data_dir, "train").map(jdl.vision.Decode(), field="image")

    theirs = records.as_dataset(
        split="train", shuffle_files=True, read_config=tfds.ReadConfig(try_autocache=False)
    )
    source = grain.MapDataset.source(arrays.as_data_source(split="train")).shuffle(0)
    contenders = {
        **ours(decoded(records), 128, num_workers=2),
        "jdl jax, processes": jdl.DataLoader(
            decoded(records), "jax", 128, True, num_workers=2, worker_type="process"
        ).__iter__,
        "jdl jax, ArrayRecord": jdl.DataLoader(
            decoded(arrays), "jax", 128, True, num_workers=2
        ).__iter__,
        "tf.data": theirs.shuffle(10_000).batch(128).prefetch(tf.data.AUTOTUNE).as_numpy_iterator,
        "Grain": source.batch(128).to_iter_dataset(grain.ReadOptions(0, 0)).__iter__,
        "Grain, threads": source.batch(128).to_iter_dataset(grain.ReadOptions(2, 4)).__iter__,
    }
    return Race(128, contenders, cut_after=30, turn=1)


ALL = {"tokens": tokens, "imagenet-saved": imagenet_saved, "saving": saving, "tfds": tfds_folder}
