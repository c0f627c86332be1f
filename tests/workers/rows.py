"""Datasets and functions that worker processes import."""

import os
import random
import time

import numpy as np

import jax_dataloader as jdl
from tests.support import Rows


class Samples:
    """Rows with large, small and Python fields. Those in `bad` can't be read."""

    def __init__(self, size, bad=(), ragged=False, dtype=np.int32):
        self.size, self.bad, self.ragged, self.dtype = size, bad, ragged, dtype

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        if i in self.bad:
            raise ValueError(f"broken {i}")
        return {
            "large": np.full((3, 2000), i, self.dtype),
            "ids": np.arange(1 + i // 5 % 4 if self.ragged else 3),
            "number": i if i % 11 else i + 0.5,
            "name": f"row {i}",
            "maybe": None if i % 13 == 7 else i,
            "pair": (jdl.get_rng().random(), [i, i]),
        }


class Trainer:
    def __init__(self, backend, **options):
        self.loader = jdl.DataLoader(Rows(9), backend, 2, collate_fn=self.collate, **options)

    def collate(self, samples):
        return np.array(samples) * self.loader.batch_size


class Seeking:
    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 20_000

    def __getitem__(self, i):
        self.file = self.file or open(self.path, "rb", buffering=0)  # noqa: SIM115
        self.file.seek(8 * i)
        return int.from_bytes(self.file.read(8), "little")


class Column(Rows):
    shape = (2,)


def large_in_jax(_):
    import jax.numpy as jnp

    return jnp.asarray(np.int64(2**40 + 1)), jnp.zeros(()).device.platform


def hang_at_3(i):
    time.sleep(600 * (i == 3))
    return os.getpid()


def sample(i):
    return {"i": i, "input_ids": np.arange(i % 3 + 1, dtype=np.int32) + i}


def ones(_):
    return np.ones(20_000)


def as_array(data):
    assert type(data) is bytes
    return np.frombuffer(data, np.uint8)


def noisier(row):
    return {**row, "large": row["large"] + jdl.get_rng().integers(9, dtype=np.int32)}


def halved(large):
    return large[:, ::2]


def sometimes(row):
    return int(row["name"].split()[1]) % 3 != 1


def centred(batch):
    return {**batch, "large": batch["large"] - batch["large"].min()}


def of_samples(samples):
    return [sample["name"] for sample in samples], np.stack([s["large"] for s in samples]) * 2


def image(i):
    return np.full((128, 128, 3), i % 251, np.uint8), i


def global_draws(i):
    return np.array([np.random.rand(), random.random()])


def slow_pid(i, seconds=0.01):
    time.sleep(seconds)
    return os.getpid()


def pools(_):
    """The threads of OpenCV, Arrow and BLAS, and whether tokenizers may have any."""
    import cv2
    import pyarrow
    from threadpoolctl import threadpool_info

    blas = max(pool["num_threads"] for pool in threadpool_info())
    tokenizers = os.environ.get("TOKENIZERS_PARALLELISM") != "false"
    return [cv2.getNumThreads(), pyarrow.cpu_count(), blas, int(tokenizers)]


def big_endian(i):
    return np.full((64, 64), i, ">f4")
