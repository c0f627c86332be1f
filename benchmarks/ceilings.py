"""A large host, measured on a small one.

**Ceilings.** Two worker processes feed a loop that does nothing. All their CPU time and the
loader's, divided by that of the busiest thread of the loader's own process, is the most cores that
the pipeline can keep busy. Only one thread at a time holds the GIL, so the time of all that
process's threads together is given too: the time under the GIL is no more than that.

**Scheduling.** Rows that sleep let 32 threads run side by side on any machine.

    python -m benchmarks.ceilings [workload ...]
"""

import io
import os
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import jax_dataloader as jdl
from benchmarks.images import CROP, write_photographs
from benchmarks.timing import Race, Timed

FILES = 32
ROWS = 8192  # of each dataset of photographs
DISTINCT = 256  # photographs among those


class Load(NamedTuple):
    dataset: Any
    batch_size: int = 256
    steps: int = 32  # that are measured at a time: whole shuffle buffers, where there are any
    options: dict[str, Any] = {}


class Cost(NamedTuple):
    """Seconds of CPU time for each row."""

    busiest: float  # thread of the loader's process
    loader: float  # all threads of that process
    total: float  # with the workers


def thread_times(pid: int) -> dict[str, float]:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return {task.name: int((task / "schedstat").read_text().split()[0]) / 1e9 for task in tasks}


def measure(batches: Any, load: Load) -> Cost:
    def of_workers() -> float:
        return sum(sum(thread_times(child.pid).values()) for child in psutil.Process().children())

    workers, loader, threads = of_workers(), time.process_time(), thread_times(os.getpid())
    for _ in islice(batches, load.steps):
        pass
    busiest = max(now - threads.get(name, 0) for name, now in thread_times(os.getpid()).items())
    loader = time.process_time() - loader
    total = loader + of_workers() - workers
    return Cost(*(seconds / (load.steps * load.batch_size) for seconds in (busiest, loader, total)))


def started(load: Load) -> Any:
    """Endless batches. Each is cut into as many parts as on a large host."""
    from jax_dataloader._runners import pools

    pools.count_shares = lambda workers, first: 32
    options = {"num_workers": 2, "worker_type": "process", "prefetch_factor": 32, **load.options}
    batches = iter(jdl.DataLoader(load.dataset.repeat(), "jax", load.batch_size, True, **options))
    measure(batches, load)
    return batches


def photographs(folder: Path) -> list[bytes]:
    write_photographs(folder / "distinct", 375, 500, DISTINCT)
    return [path.read_bytes() for path in sorted(folder.glob("distinct/*/*.jpg"))]


def class_folders(folder: Path) -> Load:
    write_photographs(folder, 375, 500, DISTINCT)
    for path in list(folder.glob("*/*.jpg")):
        for copy in range(1, ROWS // DISTINCT):
            os.link(path, path.with_stem(f"{path.stem}-{copy}"))
    return Load(jdl.vision.ImageFolder(folder).map(CROP, field="image"))


def shards(folder: Path, suffix: str, write: Callable[[Path, list[bytes]], None]) -> Any:
    jpegs = photographs(folder)
    (folder / "shards").mkdir()
    write(first := folder / f"shards/0.{suffix}", jpegs)
    for number in range(1, FILES):
        os.link(first, first.with_stem(str(number)))
    return jdl.FileDataset(folder / "shards")


def write_tar(path: Path, jpegs: list[bytes]) -> None:
    """As WebDataset writes them: a time with a fraction gives each member a second header."""
    with tarfile.open(path, "w") as archive:
        for row, jpeg in enumerate(jpegs):
            for suffix, data in (("cls", b"%d" % (row % 8)), ("jpg", jpeg)):
                member = tarfile.TarInfo(f"{row:06}.{suffix}")
                member.size, member.mtime = len(data), 1.7e9 + 0.5
                archive.addfile(member, io.BytesIO(data))


def write_parquet(path: Path, jpegs: list[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"jpg": jpegs, "cls": np.arange(len(jpegs)) % 8}), path, 128)


def write_tfrecord(path: Path, jpegs: list[bytes]) -> None:
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for jpeg in jpegs:
            writer.write(jpeg)


BUFFERED = {"shuffle_buffer": 2048}


def tar(folder: Path) -> Load:
    return Load(shards(folder, "tar", write_tar).map(CROP, field="jpg"), options=BUFFERED)


def filtered(folder: Path) -> Load:
    kept = shards(folder, "tar", write_tar).filter(lambda row: row["cls"] != b"0")
    return Load(kept.map(CROP, field="jpg"), steps=28, options=BUFFERED)


def parquet(folder: Path) -> Load:
    return Load(shards(folder, "parquet", write_parquet).map(CROP, field="jpg"), options=BUFFERED)


def tfrecord(folder: Path) -> Load:
    return Load(shards(folder, "tfrecord", write_tfrecord).map(CROP), options=BUFFERED)


def saved(folder: Path) -> Load:
    write_photographs(folder / "photos", 375, 500, 1024)
    photos = jdl.vision.ImageFolder(folder / "photos")
    photos.map(jdl.vision.Resize((256, 256)), field="image").save(folder / "saved")
    return Load(jdl.FileDataset(folder / "saved").map(CROP, field="image"), steps=64)


def text(folder: Path) -> Load:
    from benchmarks.files import tokenized

    return Load(
        tokenized(folder)[0].repeat().pack(2048, 50256, split=True), 32, 32, {"prefetch_factor": 2}
    )


def speech(folder: Path) -> Load:
    from benchmarks.media import write_speech

    crop = jdl.audio.RandomCrop(4, rate=16_000)
    return Load(jdl.as_dataset(write_speech(folder)).map(crop), 64, 8)


def clips(folder: Path) -> Load:
    from benchmarks.media import CLIP_CROP, write_clips

    clip = jdl.video.RandomClip(16, stride=4, crop=CLIP_CROP)
    return Load(jdl.as_dataset(write_clips(folder)).map(clip), 16, 8)


def robot(folder: Path) -> Load:
    from benchmarks.media import write_robot

    crop = jdl.vision.Resize((224, 224))
    return Load(
        jdl.LeRobotDataset(write_robot(folder)[0], offsets={"action": range(50)}, crop=crop), 64, 8
    )


LOADS = {
    "folders": class_folders,
    "tar": tar,
    "filter": filtered,
    "parquet": parquet,
    "save": saved,
    "text": text,
    "tfrecord": tfrecord,
    "speech": speech,
    "clips": clips,
    "robot": robot,
}


def from_one_run(run: Callable[[], dict[str, float]], names: list[str]) -> Race:
    """Each round runs once, and each of its figures is a contender."""
    latest: dict[str, float] = {}

    def figure(name: str) -> float:
        if name not in latest:
            latest.update(run())
        return latest.pop(name)

    return Race(1, {name: Timed(partial(figure, name)) for name in names}, turn=0)


def ceiling(make: Callable[[Path], Load], folder: Path) -> Race:
    """Rows for each second of CPU time. The ceiling is "busiest thread" over "all"."""
    load = make(folder)
    batches = started(load)
    names = ["busiest thread", "loader's process", "all"]
    return from_one_run(lambda: dict(zip(names, 1 / np.array(measure(batches, load)))), names)


class Sleeping:
    def __init__(self) -> None:
        self.read: list[int] = []

    def __len__(self) -> int:
        return 16 * 1024

    def __getitem__(self, row: int) -> int:
        time.sleep(0.002)
        self.read.append(row)
        return row


def schedule() -> dict[str, float]:
    """An epoch of 16 batches of 1,024 rows, each of which takes 64 ms at best, and steps of 192 ms."""
    dataset = Sleeping()
    held = waited = first = 0.0
    with jdl.DataLoader(dataset, "jax", 1024, True, num_workers=32, worker_type="thread") as loader:
        began = since = time.perf_counter()
        for step, _ in enumerate(loader, 1):
            waited += time.perf_counter() - since
            first = first or waited
            time.sleep(0.192)
            held = max(held, len(dataset.read) / 1024 - step)
            since = time.perf_counter()
        return {"first": first / 0.064, "held": held, "waiting": waited / (since - began)}


def scheduling(_: Path) -> Race:
    """Less is better, so each figure is compared as "one" over it."""
    return from_one_run(lambda: {**schedule(), "one": 1}, ["first", "held", "waiting", "one"])


ALL = {
    **{f"ceiling-{name}": partial(ceiling, make) for name, make in LOADS.items()},
    "scheduling": scheduling,
}


def main(name: str) -> None:
    if name == "scheduling":
        print(schedule())
        return
    with tempfile.TemporaryDirectory() as folder:
        load = LOADS[name](Path(folder))
        cost = measure(started(load), load)
    busiest, loader, total = (1e6 * seconds for seconds in cost)
    print(
        f"{name}: {total / busiest:.0f} cores. Of {total:,.0f} µs a row, the busiest thread has "
        f"{busiest:.1f}, and the loader's process {loader:.1f}."
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or [*LOADS, "scheduling"]:
        main(name)
