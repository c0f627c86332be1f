"""Real processes and signals. Each failure must end promptly and leave nothing behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import jax_dataloader as jdl
from tests.support import ROOT, Items, Rows, eventually, notes, pid
from tests.workers.rows import hang_at_3

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("backend", ["jax"]),  # the other backends use the same pools
]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def leftovers():
    workers = {
        p.pid
        for p in psutil.Process().children()
        if alive(p) and "resource_tracker" not in " ".join(p.cmdline())
    }
    shared = {
        fd.name
        for fd in Path("/proc/self/fd").glob("*")
        if "memfd:jax_dataloader" in os.path.realpath(fd)
    }
    return workers | shared | set(Path("/dev/shm").glob(f"*loky-{os.getpid()}-*"))


@pytest.fixture(autouse=True)
def nothing_is_left():
    gc.collect()
    before = leftovers()
    yield
    eventually(lambda: gc.collect() >= 0 and leftovers() <= before)


def load(fn, backend, **options):
    return jdl.DataLoader(Rows(50, fn), backend, num_workers=2, worker_type="process", **options)


def test_a_killed_worker(backend):
    loader = load(hang_at_3, backend)
    with pytest.raises(RuntimeError, match="died|killed"):
        for batch in loader:
            start = time.monotonic()
            os.kill(int(batch[0]), signal.SIGKILL)
    assert time.monotonic() - start < 4


@pytest.mark.parametrize("kind", ["process", "thread"])
def test_a_timeout(backend, kind):
    loader, seen = (
        jdl.DataLoader(Rows(9, hang_at_3), backend, num_workers=2, worker_type=kind, timeout=0.5),
        [],
    )
    with pytest.raises(TimeoutError, match="timeout=0.5"):
        seen.extend(time.monotonic() for _ in loader)
    assert len(seen) == 3 and time.monotonic() - seen[-1] < 4  # starting up did not count


def test_what_cannot_be_pickled(backend):
    with pytest.raises(TypeError, match="pickle") as caught:
        list(load(int, backend, collate_fn=lambda _: threading.Lock()))
    assert "what collate_fn returns" in notes(caught)
    lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle") as caught:
        list(load(lambda _: lock.locked(), backend))
    assert "worker_type='thread'" in notes(caught)


@pytest.mark.parametrize("ending", ["close", "drop"])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_an_abandoned_loader(backend, ending, device):
    loader = load(hang_at_3, backend, device=device)
    workers = [psutil.Process(int(next(loader)[0])) for _ in range(2)]
    start = time.monotonic()
    if ending == "close":
        loader.close()
    else:
        del loader
    assert not any(map(alive, workers)) and time.monotonic() - start < 5


def test_a_closed_loader_starts_again(backend):
    with load(pid, backend) as loader:
        batches = iter(loader)
        next(batches)
        loader.close()
        with pytest.raises(RuntimeError, match="closed"):
            list(batches)
        assert len(list(loader)) == 50


@pytest.mark.parametrize("size", [1, 10**5], ids=["small", "more than a pipe holds"])
def test_closing_ends_the_threads_that_feed_busy_workers(backend, size):
    before, stream = set(threading.enumerate()), Items(50, lambda i: np.full(size, i))
    slow = jdl.on_samples(lambda samples: time.sleep(600 * int(samples[0][0])) or 0)
    options = {"num_workers": 2, "worker_type": "process", "collate_fn": slow}
    with jdl.DataLoader(stream, backend, **options) as loader:
        next(iter(loader))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("ending", ["ctrl-c", "kill", "exit"])
def test_the_parent_ends(backend, ending):
    script = f"""
import signal, sys, time, numpy as np, jax_dataloader as jdl
from tests.support import Rows
signal.signal(signal.SIGINT, signal.default_int_handler)
dataset = Rows(50, lambda i: time.sleep(600 * (i > 1)) or np.ones(10**5))
batches = iter(jdl.DataLoader(dataset, "{backend}", num_workers=2, worker_type="process"))
next(batches), next(batches)
print("ready", flush=True)
sys.stdin.readline() if "{ending}" == "exit" else next(batches)
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, text=True, start_new_session=True, **pipes
    ) as parent:
        try:
            assert parent.stdout.readline() == "ready\n"
            family = psutil.Process(parent.pid).children(recursive=True)
            if ending == "ctrl-c":
                os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
            elif ending == "kill":
                parent.kill()
            errors = parent.communicate("\n", timeout=10)[1]
        finally:
            parent.kill()
    eventually(lambda: not any(map(alive, family)))
    assert len(family) >= 2 and errors.count("KeyboardInterrupt") == (ending == "ctrl-c")
    assert ending != "exit" or (parent.returncode, errors) == (0, "")
