"""Shared by the tests. It imports nothing heavy, since worker processes import it too."""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import jax_dataloader as jdl

BACKENDS = ["jax", "pytorch", "tensorflow"]
ROOT = Path(__file__).parent.parent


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
        np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), where, strict=True)
    else:
        assert actual == expected, where


def whole(dataset, backend="jax", **options):
    """A small dataset as one batch."""
    (batch,) = jdl.DataLoader(dataset, backend, batch_size=1000, **options)
    return batch


def rows_of(batches):
    return [batch.tolist() for batch in batches]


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
