"""The data of each workload, and who reads it. Values are random, as they don't affect the speed."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import jax_dataloader as jdl
from benchmarks import peers
from benchmarks.timing import Race, Timed

rng = np.random.default_rng(0)


def ours(dataset: Any, batch_size: int, **options: Any) -> dict[str, peers.Epoch]:
    return {
        f"jdl {backend}": jdl.DataLoader(
            dataset, backend, batch_size, True, True, **options
        ).__iter__
        for backend in ("jax", "pytorch", "tensorflow")
    }


def arrays(shape: tuple[int, ...], dtype: str, batch_size: int, _: Path) -> Race:
    data = rng.integers(0, 256, shape, np.uint8).astype(dtype), rng.integers(0, 10, shape[0])
    contenders = {
        "floor": peers.floor(*data, batch_size),
        **ours(data, batch_size),
        "jdl jax, pad_batches": jdl.DataLoader(
            data, "jax", batch_size, True, True, pad_batches=True
        ).__iter__,
        "jdl jax, batched map": jdl.DataLoader(
            jdl.as_dataset(data).map(lambda batch: batch, batched=True),
            "jax",
            batch_size,
            True,
            True,
        ).__iter__,
        "jdl jax, select_columns": jdl.DataLoader(
            jdl.as_dataset(dict(zip("xy", data))).select_columns("x", label="y"),
            "jax",
            batch_size,
            True,
            True,
        ).__iter__,
        "jax-dataloader 0.1.4": peers.previous_package(data, batch_size),
        "torch": peers.torch_loader(data, batch_size),
        "tf.data": peers.tf_data(data, batch_size, prefetch=False),
        "tf.data, prefetch": peers.tf_data(data, batch_size, prefetch=True),
        "Grain": peers.grain_loader(data, batch_size),
    }
    return Race(batch_size, contenders)


def chunked(columns: dict[str, Any]) -> Any:
    """A Hugging Face dataset whose chunks of 1,000 rows have their own buffers."""
    import datasets
    import pyarrow as pa

    table = pa.table(columns)
    chunks = [
        table.take(np.arange(start, min(start + 1000, len(table))))
        for start in range(0, len(table), 1000)
    ]
    return datasets.Dataset(pa.concat_tables(chunks), fingerprint="benchmark")


def float_table(size: int) -> tuple[np.ndarray, np.ndarray, Any]:
    import pyarrow as pa

    x, y = rng.random((size, 784), np.float32), rng.integers(0, 10, size)
    lists = pa.ListArray.from_arrays(np.arange(size + 1, dtype=np.int32) * 784, x.ravel())
    return x, y, chunked({"x": lists, "y": y})


def token_table(size: int) -> Any:
    import pyarrow as pa

    lengths = rng.lognormal(np.log(90), 0.7, size).clip(1, 512).astype(int)
    offsets = np.cumsum([0, *lengths]).astype(np.int32)
    tokens = rng.integers(0, 50257, offsets[-1], np.int32)
    return chunked({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})


def hf_table(_: Path) -> Race:
    x, y, dataset = float_table(60_000)
    as_numpy = dataset.with_format("numpy")
    contenders = {
        "floor": peers.floor(x, y, 128),
        **ours(dataset, 128),
        "jax-dataloader 0.1.4": peers.previous_package(dataset, 128),
        "Dataset.iter": lambda: as_numpy.shuffle(keep_in_memory=True).iter(
            128, drop_last_batch=True
        ),
        "torch": peers.torch_loader(dataset.with_format("torch"), 128),
        "torch, NumPy format": peers.torch_loader(as_numpy, 128),
        "Grain": peers.grain_loader(as_numpy, 128),
    }
    return Race(128, contenders)


def pad(rows: Any) -> np.ndarray:
    out = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for line, row in zip(out, rows):
        line[: len(row)] = row
    return out


def pad_samples(samples: Any) -> np.ndarray:
    return pad([sample["input_ids"] for sample in samples])


def hf_tokens(_: Path) -> Race:
    dataset = token_table(100_000)
    as_numpy = dataset.with_format("numpy")
    contenders = {
        **ours(dataset, 64, collate_fn=jdl.PadCollate()),
        "Dataset.iter": lambda: (
            pad(b["input_ids"]) for b in as_numpy.shuffle(keep_in_memory=True).iter(64, True)
        ),
        "torch": peers.torch_loader(as_numpy, 64, collate_fn=pad_samples),
        "Grain": peers.grain_loader(as_numpy, 64, batch_fn=pad_samples),
    }
    return Race(64, contenders)


def hf_stream(folder: Path) -> Race:
    import datasets

    table = float_table(60_000)[2]
    files = [str(folder / f"{i}.parquet") for i in range(4)]
    for i, file in enumerate(files):
        table.shard(4, i).to_parquet(file, batch_size=1000)
    stream = datasets.IterableDataset.from_parquet(files)
    contenders = {
        **ours(stream, 128),
        "torch": peers.torch_loader(stream.with_format("torch").shuffle(buffer_size=10_000), 128),
        "torch, NumPy format": peers.torch_loader(
            stream.with_format("numpy").shuffle(buffer_size=10_000), 128
        ),
    }
    return Race(128, contenders)


class Photographs:
    def __init__(self) -> None:
        from PIL import Image
        from sklearn.datasets import load_sample_image

        Image.fromarray(load_sample_image("china.jpg")).resize((500, 375)).save(
            file := io.BytesIO(), "JPEG", quality=90
        )
        self.jpeg = file.getvalue()

    def __len__(self) -> int:
        return 1024

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        from PIL import Image

        return np.array(Image.open(io.BytesIO(self.jpeg)).resize((224, 224))), row


class PurePython:
    """A fixed amount of work for each sample, calibrated once to 0.25 ms."""

    def __init__(self) -> None:
        from timeit import repeat

        self.loops = 10_000
        self.loops = int(self.loops * 0.25e-3 / min(repeat(lambda: self[0], number=1, repeat=200)))

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        total = 0
        for i in range(self.loops):
            total += i % 7
        return np.full(16, total, np.float32), row


def with_workers(make: Any, batch_size: int, kind: str, _: Path) -> Race:
    dataset = make()
    contenders = {
        "one core": jdl.DataLoader(dataset, "jax", batch_size, True).__iter__,
        **ours(dataset, batch_size, num_workers=2, worker_type=kind),
        "torch": peers.torch_loader(dataset, batch_size, num_workers=2, persistent_workers=True),
        "Grain, threads": peers.grain_loader(dataset, batch_size, threads=2),
        "Grain, processes": peers.grain_loader(dataset, batch_size, processes=2),
        "SPDL": peers.spdl_loader(dataset, batch_size, processes=kind == "process"),
    }
    return Race(batch_size, contenders, cut_after=10, lead_in=True)


def mixture(_: Path) -> Race:
    import grain

    sources = [rng.integers(0, 50257, (size, 1024), np.uint16) for size in (60_000, 20_000, 300)]
    weights, steps = [0.7, 0.2, 0.1], 1250

    def floor() -> Iterator[np.ndarray]:
        rows = [
            rng.integers(0, len(source), (steps, count))
            for source, count in zip(sources, (45, 13, 6))
        ]
        for picks in zip(*rows):
            yield np.concatenate([source.take(each, 0) for source, each in zip(sources, picks)])

    parts = [
        grain.MapDataset.source(source).shuffle(i).repeat() for i, source in enumerate(sources)
    ]
    theirs = grain.MapDataset.mix(parts, weights).batch(64).to_iter_dataset(grain.ReadOptions(0, 0))
    endless = {
        name: start() for name, start in ours(jdl.MixedDataset(sources, weights), 64).items()
    }
    contenders = {
        "floor": floor,
        **{name: partial(islice, batches, steps) for name, batches in endless.items()},
        "jdl jax, ConcatDataset": jdl.DataLoader(
            jdl.ConcatDataset(sources), "jax", 64, True, True
        ).__iter__,
        "Grain": partial(islice, iter(theirs), steps),
    }
    return Race(64, contenders)


def small_steps(_: Path) -> Race:
    """Steps per second of a jitted linear model."""
    import jax

    data = rng.random((204_800, 32), np.float32), rng.integers(0, 10, 204_800, np.int32)

    def update(weights: Any, batch: Any) -> tuple[Any, None]:
        x, y = batch
        return weights + 0.01 * x.T @ (jax.nn.one_hot(y, 10) - jax.nn.softmax(x @ weights)), None

    one = jax.jit(lambda weights, batch: update(weights, batch)[0])
    many = jax.jit(lambda weights, batches: jax.lax.scan(update, weights, batches)[0])

    def training(step: Any, batches: Any) -> Timed:
        def rate() -> float:
            start, weights = (
                perf_counter(),
                jax.device_put(np.zeros((32, 10), np.float32), jax.devices()[0]),
            )
            for batch in batches:
                weights = step(weights, batch)
            weights.block_until_ready()
            return 1600 / (perf_counter() - start)

        return Timed(rate)

    load = partial(jdl.DataLoader, shuffle=True, drop_last=True)
    resident = jax.device_put(data, jax.devices()[0])
    contenders = {
        "floor": training(
            many, [jax.tree.map(lambda a: a.reshape(1600, 128, *a.shape[1:]), resident)]
        ),
        "NumPy batches": training(one, load(data, batch_size=128)),
        "jdl jax, device=": training(one, load(data, batch_size=128, device="cpu")),
        "jdl jax, resident": training(one, load(resident, batch_size=128, device="cpu")),
        "jdl jax, microbatches": training(
            many, load(data, batch_size=64 * 128, microbatches=64, device="cpu")
        ),
    }
    return Race(1, contenders)


ALL = {
    "mnist": partial(arrays, (60_000, 28, 28), "uint8", 128),
    "tabular": partial(arrays, (1_000_000, 32), "float32", 256),
    "images": partial(arrays, (2048, 224, 224, 3), "uint8", 256),
    "hf-table": hf_table,
    "hf-tokens": hf_tokens,
    "hf-stream": hf_stream,
    "jpeg": partial(with_workers, Photographs, 32, "thread"),
    "python": partial(with_workers, PurePython, 64, "process"),
    "mixture": mixture,
    "small-steps": small_steps,
}
