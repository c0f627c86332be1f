"""Shared by the tests. It imports nothing heavy, since worker processes import it too."""

import dataclasses
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import jax_dataloader as jdl

# .ci/newest-python names the libraries that have no build for that Python yet.
ABSENT = os.environ.get("JDL_TESTS_WITHOUT", "").split()
LIBRARIES = {"jax": "jax", "pytorch": "torch", "tensorflow": "tensorflow"}
BACKENDS = [backend for backend, library in LIBRARIES.items() if library not in ABSENT]
ROOT = Path(__file__).parent.parent


def examples(quick):
    """How many inputs a random test draws. Set JDL_EXAMPLES for a long run."""
    return int(os.environ.get("JDL_EXAMPLES", quick))


def have_the_same_bytes(a, b):
    """For small arrays, this is far quicker than NumPy's assertion."""
    alike = (a.dtype, a.shape) == (b.dtype, b.shape) and a.dtype.kind in "biuf"
    return alike and a.tobytes() == b.tobytes()


def assert_same_tree(actual, expected, where="batch"):
    """Equal in types, key order, dtypes, shapes and values."""
    assert type(actual) is type(expected), f"{where}: {actual!r} is not like {expected!r}"
    if dataclasses.is_dataclass(expected):
        assert_same_tree(vars(actual), vars(expected), where)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same_tree(actual[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where}: {actual!r} is not {expected!r}"
        for i, pair in enumerate(zip(actual, expected)):
            assert_same_tree(*pair, f"{where}[{i}]")
    elif hasattr(expected, "shape"):
        actual, expected = np.asarray(actual), np.asarray(expected)
        if not have_the_same_bytes(actual, expected):
            np.testing.assert_array_equal(actual, expected, where, strict=True)
    else:
        assert actual == expected, where


def whole(dataset, backend="jax", **options):
    """A small dataset as one batch."""
    (batch,) = jdl.DataLoader(dataset, backend, batch_size=1000, **options)
    return batch


def rows_of(batches):
    return [batch.tolist() for batch in batches]


def first(loader, count):
    return list(itertools.islice(loader, count))


def trained(loader, count):
    """As `first`, but a single batch is no look, so that a state counts it."""
    if count != 1:
        return first(loader, count)
    batch = next(loader, None)
    return [] if batch is None else [batch]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def peak_memory():
    """This process's own peak, in bytes. `ru_maxrss` would start at its parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def count_calls(fn):
    """How many Python functions `fn()` calls in this thread: a measure of work that has no noise."""
    calls = itertools.count()
    sys.setprofile(lambda frame, event, _: event in ("call", "c_call") and next(calls))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return next(calls)


def notes(caught):
    return "\n".join(getattr(caught.value, "__notes__", []))


def python(*arguments, timeout=240):
    """What a fresh interpreter prints; it must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


class Rows:
    """A per-sample dataset: row `i` is `fn(i)`."""

    def __init__(self, size, fn=int):
        self.size, self.fn = size, fn

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return self.fn(i)


class Items:
    """A stream that can be iterated again."""

    def __init__(self, size, fn=int):
        self.size, self.fn = size, fn

    def __iter__(self):
        return map(self.fn, range(self.size))


def noisy(i):
    return i, jdl.get_rng().random()


def pid(_):
    return os.getpid()


def usual_priority():
    """As root, the AV1 encoder gives its caller real-time priority, which starves other processes."""
    if hasattr(os, "sched_setscheduler"):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
