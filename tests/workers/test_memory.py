"""Batches from worker processes are views of shared memory, and they are the user's."""

import gc
import io
import os
import signal
import tarfile
import time
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from tests.support import Rows, assert_same_tree, python
from tests.workers.rows import as_array, image

IMAGE = 128 * 128 * 3


def load(size=256, count=3, **options):
    return jdl.DataLoader(Rows(size, image), "jax", 16, True, num_workers=count, **options)


def is_intact(images, labels):
    return (np.asarray(labels) % 251 == np.asarray(images).T).all()


def shared_files():
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return {path for path in paths if "memfd:jax_dataloader" in os.readlink(path)}


def shared_bytes():
    return sum(path.stat().st_blocks * 512 for path in shared_files())


def shared_maps():
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:jax_dataloader" in line]
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def test_what_is_kept_of_processes_batches_is_never_written_over():
    gc.collect()
    files, maps, in_dev_shm = shared_files(), shared_maps(), set(os.listdir("/dev/shm"))
    ways = [lambda x: x, lambda x: x[3:5, ::2], memoryview, jax.device_put, np.from_dlpack]
    with load() as loader:
        kept = []
        for step, (images, labels) in enumerate(loader):
            assert any(images.ctypes.data in span for span in shared_maps())
            assert images.flags.writeable
            way = step % len(ways)
            kept.append((ways[way](images), labels[3:5] if way == 1 else labels))
        everything = list(loader)
        for _ in range(3):
            assert all(is_intact(*batch) for batch in loader)
        assert not any(str(os.getpid()) in name for name in {*os.listdir("/dev/shm")} - in_dev_shm)
    del loader
    gc.collect()
    assert len(shared_files() - files) == 1
    assert len(kept) == len(everything) == 16
    assert all(is_intact(*batch) for batch in kept + everything)
    del kept, everything, images
    gc.collect()
    assert len(shared_maps()) <= len(maps) and shared_files() <= files


def test_batches_from_processes_that_are_on_the_device_stay_as_they_were():
    with load(device="cpu", collate_fn=jdl.on_batch(tuple)) as loader:
        kept = list(loader)
        list(loader)
    assert len(kept) == 16 and all(is_intact(*batch) for batch in kept)


def test_memory_and_descriptors_of_processes_are_flat_over_200_epochs():
    def used():
        family = [psutil.Process(), *psutil.Process().children()]
        own = [(p.memory_info().rss - p.memory_info().shared, p.num_fds()) for p in family]
        return np.array([*np.sum(own, 0), shared_bytes(), len(shared_maps())])

    labels = []
    with load(48) as loader:
        for epoch in range(230):
            if epoch == 30:
                before = used()
            labels += [each for _, each in loader] if epoch % 2 else [next(iter(loader))[1]]
        assert (used() - before <= [10e6, 0, 8 * 16 * IMAGE, 16]).all()
        many = [batch for _ in range(30) for batch in loader]
        assert shared_bytes() > len(many) * 16 * IMAGE and used()[1] == before[1]
        del many
        assert shared_bytes() - before[2] <= 12 * 16 * IMAGE


def write_tar(path, files):
    with tarfile.open(path, "w") as archive:
        for i, data in enumerate(files):
            member = tarfile.TarInfo(f"{i}.data")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def test_the_loaders_process_copies_no_pixels_and_pickles_no_files(tmp_path):
    files = [bytes([i]) * 200_000 for i in range(64)]
    write_tar(tmp_path / "all.tar", files)
    pq.write_table(pa.table({"data": files}), tmp_path / "all.parquet")
    datasets = [jdl.FileDataset(tmp_path / name) for name in ("all.tar", "all.parquet")]
    datasets.append(jdl.as_dataset([{"data": data} for data in files].__iter__()))
    for dataset in datasets:
        arrays = dataset.map(as_array, field="data")
        with jdl.DataLoader(arrays, "jax", 32, num_workers=1, worker_type="process") as loader:
            tracemalloc.start()
            batches = list(loader)
            snapshot = tracemalloc.take_snapshot()
            now, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert max(trace.size for trace in snapshot.traces) < 1e6 and peak - now < 3e6
        assert_same_tree(batches[1]["data"], np.stack(list(map(as_array, files[32:]))))


def test_a_tar_file_that_changes_before_its_members_are_read(tmp_path):
    write_tar(tmp_path / "all.tar", [bytes(9000)] * 8)
    batches = iter(jdl.DataLoader(jdl.FileDataset(tmp_path / "all.tar"), on_error="skip"))
    next(batches)
    time.sleep(0.01)
    write_tar(tmp_path / "all.tar", [b"\1" * 9000] * 8)
    with pytest.raises(ValueError, match="all.tar.*changed"):
        next(batches)


def test_a_forked_process_keeps_the_batch_that_it_was_given():
    script = """
import os, jax_dataloader as jdl
from tests.support import Rows
from tests.workers.rows import image
loader = jdl.DataLoader(Rows(256, image), "jax", 16, num_workers=1)
images, labels = next(loader)
wait, go = os.pipe()
if not os.fork():
    os.read(wait, 1)
    os._exit(0 if (images.T == labels).all() else 1)
if not os.fork():
    images += 1
    os._exit(0)
assert os.wait()[1] == 0 and (images.T == labels).all()
images += 1
del images
for _ in range(2):
    assert all((images.T == labels % 251).all() for images, labels in loader)
loader.close()
os.write(go, b".")
print(os.wait()[1])
"""
    assert python("-c", script, timeout=120) == "0\n"


@pytest.mark.parametrize("limited", ["os.getpid()", "worker"])
def test_a_process_that_runs_out_of_memory_gives_an_error(limited):
    script = f"""
import os, resource, numpy as np, psutil, jax_dataloader as jdl
from tests.support import Rows
loader = jdl.DataLoader(Rows(160, lambda i: (np.ones(2**18), os.getpid())), "jax", 4, num_workers=1)
batches = iter(loader)
worker = int(next(batches)[1][0])
limit = psutil.Process({limited}).memory_info().vms + (100 << 20)
resource.prlimit({limited}, resource.RLIMIT_AS, (limit, limit))
kept = []
try:
    kept.extend(batches)
except (MemoryError, RuntimeError) as error:
    print(len(kept) < 30, "memory" in f"{{error!r}}".lower())
loader.close()
print(psutil.pid_exists(worker))
"""
    assert python("-c", script, timeout=120) == "True True\nFalse\n"


@pytest.mark.parametrize("ending", ["a killed worker", "ctrl-c"])
def test_processes_that_end_amid_a_shared_batch_leave_nothing(ending):
    parent = os.getpid()

    def row(i):
        if i == 40 and ending == "ctrl-c":
            os.kill(parent, signal.SIGINT)
            time.sleep(600)
        elif i == 40:
            os.kill(os.getpid(), signal.SIGKILL)
        return image(i)

    gc.collect()
    files, children = shared_files(), set(psutil.Process().children())
    loader = jdl.DataLoader(Rows(64, row), "jax", 64, num_workers=2)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt if ending == "ctrl-c" else RuntimeError):
            list(loader)
    finally:
        signal.signal(signal.SIGINT, before)
    left = [
        p for p in set(psutil.Process().children()) - children if "popen_loky" in str(p.cmdline())
    ]
    assert shared_files() <= files and not left


@pytest.mark.parametrize("limit, value, advice", [("FSIZE", 10**9, "-f"), ("NOFILE", 12, "-n")])
def test_a_limit_that_forbids_processes_is_named(limit, value, advice):
    script = f"""
import resource, jax_dataloader as jdl
resource.setrlimit(resource.RLIMIT_{limit}, ({value}, {value}))
try:
    list(jdl.DataLoader(range(9), num_workers=2, worker_type="process"))
except OSError as error:
    print(error)
"""
    assert f"ulimit {advice}" in python("-c", script)
