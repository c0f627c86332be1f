"""`num_workers="auto"`, and the default. A larger host is a larger answer from `count_cores`."""

import os
import threading
import time
from itertools import islice

import fsspec
import numpy as np
import psutil
import pytest
from PIL import Image

import jax_dataloader as jdl
from jax_dataloader._base import threads
from jax_dataloader._runners import auto, cores
from tests.support import Items, Rows, assert_same_tree, eventually, notes, python
from tests.workers.rows import slow_pid

CROP = jdl.vision.RandomResizedCrop(96)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "a").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (48, 200, 200, 3), "u1")):
        Image.fromarray(pixels).save(folder / f"a/{i}.jpg")
    return folder


@pytest.fixture
def crops(photos):
    return jdl.vision.ImageFolder(photos).map(CROP, field="image")


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Gives the host so many cores, and these files under its root."""

    def pretend(count, files=()):
        monkeypatch.setattr(threads, "count_cores", lambda: count)
        monkeypatch.setattr(cores, "SYSTEM", tmp_path / "root")
        for name, text in dict(files).items():
            (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "root" / name).write_text(text)

    return pretend


@pytest.fixture
def workers():
    """Counts the worker threads and processes that the test has started."""

    def found():
        children = [p for p in psutil.Process().children() if "popen_loky" in str(p.cmdline())]
        return {t for t in threading.enumerate() if t.name.startswith("jdl-worker")}, set(children)

    before = found()
    return lambda: tuple(len(now - old) for now, old in zip(found(), before))


def chosen(dataset, backend="jax", **options):
    found = jdl.DataLoader(dataset, backend, **options).dataloader._parts.workers
    return found and (found.count, found.kind)


def test_only_media_without_the_users_code_has_workers_by_default(backend, crops, host):
    host(16)
    assert chosen(crops, backend) == chosen(crops, collate_fn=jdl.PadCollate()) == (16, "either")
    assert chosen(crops, num_workers=0) is None
    for dataset in (np.arange(9), crops.map(dict), crops.filter(bool), Rows(9)):
        assert chosen(dataset, backend) is None
    assert chosen(crops, collate_fn=jdl.on_batch(dict)) is chosen(crops, sampler=iter([0])) is None
    assert chosen(jdl.as_dataset(np.zeros((9, 99, 99, 3), np.uint8)).map(CROP)) is None
    assert (
        chosen(jdl.as_dataset({"image": ["a.jpg"], "y": np.ones(1)}).map(CROP, field="image"))
        is None
    )
    assert chosen(jdl.as_dataset(Items(9)).map(CROP)) is None


def test_the_kind_of_workers(crops, host):
    host(16)
    assert chosen(np.arange(9), num_workers="auto") is None
    assert chosen(crops.map(dict), num_workers="auto") == (16, "process")
    assert chosen(crops, num_workers="auto", worker_type="thread") == (16, "thread")
    assert chosen(crops, num_workers=4) == (4, "thread")
    assert chosen(crops, num_workers=5) == (5, "either")
    assert chosen(crops.map(dict), num_workers=5) == (5, "thread")


def test_refusals():
    with pytest.raises(ValueError, match="a number or 'auto'"):
        jdl.DataLoader([0], num_workers="all")
    with pytest.raises(ValueError, match="depends on the number of workers.*Pass a number"):
        jdl.DataLoader(Items(9), num_workers="auto", presplit="workers")
    with pytest.raises(ValueError, match="timeout has no effect without num_workers"):
        jdl.DataLoader([0], num_workers=0, timeout=1)


@pytest.mark.parametrize(
    "groups, files, expected",
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "600000 100000", "job/step/cpu.max": "max 100000"}, 6),
        (
            "3:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"},
            64,
        ),
        (
            "3:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "45", "cpu/cpu.cfs_period_us": "9"},
            5,
        ),
    ],
)
def test_a_containers_quota(host, groups, files, expected):
    host(64, {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()})
    assert chosen(Rows(9), num_workers="auto") == (expected, "process")


def test_the_jax_processes_of_a_host_share_its_cores(host, monkeypatch):
    files = {f"proc/{pid}/maps": "/lib/jaxlib/x.so" if pid < 5 else "/lib/c.so" for pid in range(7)}
    files |= {f"proc/{pid}/cmdline": "python -m loky" if pid == 0 else "python" for pid in range(7)}
    host(512, files)
    assert chosen(Rows(9), num_workers="auto") == (512, "process")
    monkeypatch.setattr("jax.distributed.is_initialized", lambda: True)
    assert chosen(Rows(9), num_workers="auto") == (128, "process")


def test_a_process_keeps_to_its_affinity_and_each_worker_to_one_core():
    script = """
import os, jax_dataloader as jdl
from tests.support import Rows
from tests.workers.rows import pools, slow_pid
before = pools(0), dict(os.environ)
print(*next(jdl.DataLoader(Rows(1, pools), num_workers="auto")).ravel())
assert before == (pools(0), dict(os.environ))
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(len({int(pid) for batch in jdl.DataLoader(Rows(200, slow_pid), "jax", 16, num_workers="auto") for pid in batch}))
"""
    assert python("-c", script) == "1 1 1 0\n1\n"


def test_a_small_job_and_a_first_batch_start_no_workers(crops, host, workers, monkeypatch):
    host(16)
    monkeypatch.setattr(auto, "_THREADS_AFTER", 60)  # small, however busy this machine is
    monkeypatch.setattr(auto, "_PROCESSES_AFTER", 60)
    loader = jdl.DataLoader(crops, batch_size=48)
    assert len(list(loader)) == 1 and workers() == (0, 0)
    assert len(list(jdl.DataLoader(jdl.Subset(crops, range(2))))) == 2 and workers() == (0, 0)


def test_up_to_four_cores_get_threads(crops, host, workers, monkeypatch):
    host(3)
    monkeypatch.setattr(auto, "_PROCESSES_AFTER", 0)
    options = {"batch_size": 16, "shuffle": True}
    with jdl.DataLoader(crops.repeat(), **options) as loader:
        expected = list(islice(jdl.DataLoader(crops.repeat(), num_workers=0, **options), 20))
        assert_same_tree(list(islice(loader, 20)), expected)
        assert workers() == (3, 0)


def until_processes_serve(dataset, workers):
    """Compares batches until one is a view of shared memory, or the processes were given up."""
    serial = jdl.DataLoader(dataset.repeat(), batch_size=16, num_workers=0)
    with jdl.DataLoader(dataset.repeat(), batch_size=16) as loader:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            batches = [next(loader) for _ in range(8)]
            assert_same_tree(batches, [next(serial) for _ in range(8)])
            (pool,) = [p for p in loader.dataloader._resources.all if isinstance(p, auto.AutoPool)]
            shared = isinstance(batches[-1]["image"].base, np.ndarray) and pool.ready
            if shared or not pool.may_have_processes:
                return pool.may_have_processes, workers()
    raise AssertionError("the processes never took over")


def test_threads_serve_until_processes_are_ready(crops, host, workers, monkeypatch):
    host(3)
    monkeypatch.setattr(auto, "MOST_THREADS", 2)
    monkeypatch.setattr(auto, "_PROCESSES_AFTER", 0.1)
    assert until_processes_serve(crops, workers) == (True, (2, 3))


def test_threads_stay_where_processes_cant_reach_the_files(photos, host, workers, monkeypatch):
    host(2)
    monkeypatch.setattr(auto, "MOST_THREADS", 1)
    monkeypatch.setattr(auto, "_PROCESSES_AFTER", 0.1)
    memory = fsspec.filesystem("memory")
    memory.put(str(photos), "/auto-photos", recursive=True)
    crops = jdl.vision.ImageFolder("memory://auto-photos").map(CROP, field="image")
    assert not until_processes_serve(crops, workers)[0]
    memory.rm("/auto-photos", recursive=True)


def test_processes_are_added_only_while_the_loop_waits_and_within_memory(host, workers):
    host(64, {"proc/meminfo": f"MemAvailable: {800 << 10} kB"})  # half of that holds three
    with jdl.DataLoader(jdl.as_dataset(Rows(99, slow_pid)).repeat(), num_workers="auto") as loader:
        for _ in range(12):
            next(loader)
            time.sleep(0.1)
        assert workers() == (0, 2)
        eventually(lambda: len({int(next(loader)[0]) for _ in range(60)}) == 3, 120)
        assert len(list(islice(loader, 200))) == 200 and workers() == (0, 3)


def test_a_save_is_the_same_with_any_workers(crops, tmp_path):
    ways = {
        "default": {},
        "none": {"num_workers": 0},
        "many": {"num_workers": 7, "worker_type": "thread"},
    }
    for name, options in ways.items():
        crops.save(tmp_path / name, **options)
    assert (
        len({(tmp_path / name / os.listdir(tmp_path / name)[0]).read_bytes() for name in ways}) == 1
    )


def test_packing_has_its_next_window_ready():
    read = []

    def tokenize(i):
        read.append(i)
        return {"input_ids": [1] * 15}

    rows = jdl.as_dataset(range(10**6)).map(tokenize).pack(256, 0)  # a window has 2,200 documents
    with jdl.DataLoader(rows, batch_size=2, num_workers=2, worker_type="thread") as loader:
        next(loader)
        assert len(read) < 3500
        for _ in range(50):
            next(loader)
            time.sleep(0.02)
        assert 2 * 2200 < len(read) < 2.5 * 2200


def test_a_forked_process_goes_on_with_a_default_iterator(photos):
    script = f"""
import os, jax_dataloader as jdl
crops = jdl.vision.ImageFolder("{photos}").map(jdl.vision.Resize((300, 300)), field="image")
batches = iter(jdl.DataLoader(crops.repeat(3), batch_size=8))
for _ in range(9):
    next(batches)
if not os.fork():
    os._exit(len(list(batches)))
print(os.waitstatus_to_exitcode(os.wait()[1]), len(list(batches)))
"""
    assert python("-c", script) == "9 9\n"


def test_a_damaged_row_gets_no_advice_on_batches():
    with pytest.raises(IndexError) as caught:
        list(jdl.DataLoader(Rows(4, lambda i: [0, 1][i])))
    assert "row 2" in notes(caught) and "batched" not in notes(caught)
