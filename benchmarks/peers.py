"""Other loaders, each with its best documented settings."""

import importlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.timing import Timed

Epoch = Callable[[], Iterable[Any]]
ROOT = Path(__file__).parent.parent
PREVIOUS, CONVERTED = ROOT / ".peers/previous", ROOT / ".peers/converted"


def wait_until_idle(pid: int) -> None:
    def seconds() -> float:
        total, parent = 0.0, psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
        return total

    for _ in range(300):
        before = seconds()
        time.sleep(0.2)
        if 0 <= seconds() - before < 0.03:
            return
    raise RuntimeError("A peer is still busy a minute after its turn.")


def converting(files: Path, batch_size: int, name: str, workers: str = "") -> Timed:
    """A peer of `benchmarks.converted`, in a process that waits for its turns."""
    python = CONVERTED / "bin/python"
    if not (CONVERTED / "ready").exists():
        packages = [
            "torch==2.14.1",
            "torchvision==0.29.1",
            "litdata==0.2.78",
            "mosaicml-streaming==0.13.0",
            "pyarrow",
        ]
        subprocess.run([sys.executable, "-m", "venv", CONVERTED], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (CONVERTED / "ready").touch()
    arguments = [name, files, files / f"_{name}-{workers}", str(batch_size), workers]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    peer: Any = subprocess.Popen(
        [python, "-m", "benchmarks.converted", *arguments], cwd=ROOT, **pipes
    )
    if peer.stdout.readline() != "ready\n":
        raise RuntimeError(f"{name} did not start.")

    def rate() -> float:
        print(file=peer.stdin, flush=True)
        found = float(peer.stdout.readline())
        wait_until_idle(peer.pid)  # after a cut epoch, MosaicML keeps a core busy for seconds
        return found

    return Timed(rate)


def install_previous_package() -> None:
    """jax-dataloader 0.1 has our import name, so it gets a folder of its own."""
    if not PREVIOUS.exists():
        options = ["--quiet", "--no-deps", "--target", str(PREVIOUS)]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, "jax-dataloader==0.1.4"], check=True
        )


def previous_package(dataset: Any, batch_size: int) -> Epoch:
    def unload() -> dict[str, Any]:
        return {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name.split(".")[0] == "jax_dataloader"
        }

    install_previous_package()
    ours = unload()
    sys.path.insert(0, str(PREVIOUS))
    try:
        theirs = importlib.import_module("jax_dataloader")
        assert PREVIOUS in Path(theirs.__file__).parents
        dataset = theirs.ArrayDataset(*dataset) if isinstance(dataset, tuple) else dataset
        return theirs.DataLoader(
            dataset, "jax", batch_size=batch_size, shuffle=True, drop_last=True
        ).__iter__
    finally:
        sys.path.pop(0)
        unload()
        sys.modules.update(ours)


def floor(x: np.ndarray, y: np.ndarray, batch_size: int) -> Epoch:
    rng = np.random.default_rng(0)

    def epoch() -> Iterator[Any]:
        order = rng.permutation(len(x))
        for start in range(0, len(x) - batch_size + 1, batch_size):
            rows = order[start : start + batch_size]
            yield x.take(rows, 0), y.take(rows, 0)

    return epoch


def torch_loader(dataset: Any, batch_size: int, **options: Any) -> Epoch:
    import torch

    if isinstance(dataset, tuple):
        dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, dataset))
    shuffle = hasattr(dataset, "__len__")
    return torch.utils.data.DataLoader(
        dataset, batch_size, shuffle, drop_last=True, **options
    ).__iter__


def tf_data(arrays: tuple[np.ndarray, ...], batch_size: int, prefetch: bool) -> Epoch:
    import tensorflow as tf

    batches = (
        tf.data.Dataset.from_tensor_slices(arrays)
        .shuffle(len(arrays[0]))
        .batch(batch_size, drop_remainder=True)
    )
    return (batches.prefetch(tf.data.AUTOTUNE) if prefetch else batches).as_numpy_iterator


class Pairs:
    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        return self.x[row], self.y[row]


def grain_loader(
    dataset: Any, batch_size: int, threads: int = 0, processes: int = 0, batch_fn: Any = None
) -> Epoch:
    """One endless iterator, so that Grain's workers start only once. No threads is its advice for data in memory."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = Pairs(*dataset) if isinstance(dataset, tuple) else dataset
    batches = (
        grain.MapDataset.source(source).shuffle(0).repeat().batch(batch_size, batch_fn=batch_fn)
    )
    stream = batches.to_iter_dataset(
        grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    )
    if processes:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(num_workers=processes))
    return partial(islice, iter(stream), len(source) // batch_size)


def _read_batch(dataset: Any, rows: list[int]) -> list[np.ndarray]:
    return [np.stack(field) for field in zip(*(dataset[row] for row in rows))]


def spdl_loader(dataset: Any, batch_size: int, processes: bool) -> Epoch:
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    from spdl.pipeline import PipelineBuilder

    executor = ProcessPoolExecutor(2, get_context("spawn")) if processes else None

    def epoch() -> Iterator[Any]:
        order = np.random.permutation(len(dataset)).reshape(-1, batch_size).tolist()
        stages = (
            PipelineBuilder()
            .add_source(order)
            .pipe(partial(_read_batch, dataset), concurrency=2, executor=executor)
        )
        pipeline = stages.add_sink(4).build(num_threads=2)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch
