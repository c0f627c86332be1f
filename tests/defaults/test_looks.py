"""A look at a first batch is no epoch."""

import datasets
import numpy as np
import pytest
import tensorflow as tf
import torch

import jax_dataloader as jdl
from tests.saved_loaders import Counting
from tests.support import first, rows_of, saved


def seeded_sampler():
    return torch.utils.data.RandomSampler(range(20), generator=torch.Generator().manual_seed(0))


def numbers():
    stream = datasets.Dataset.from_dict({"i": range(20)}).to_iterable_dataset(4)
    return jdl.as_dataset(stream).map(lambda row: row["i"])


KINDS = {
    "array": lambda: (np.arange(20), {"shuffle": True}),
    "on a device": lambda: (np.arange(20), {"shuffle": True, "device": "cpu"}),
    "filter": lambda: (jdl.as_dataset(np.arange(40)).filter(lambda n: n % 2), {"shuffle": True}),
    "generator": lambda: (iter(range(20)), {}),
    "generator, shuffled": lambda: (iter(range(20)), {"shuffle": True, "shuffle_buffer": 6}),
    "generator, filtered by threads": lambda: (
        jdl.as_dataset(iter(range(4000))).filter(lambda n: n % 200 == 0),
        {"num_workers": 2, "worker_type": "thread"},
    ),
    "own state": lambda: (Counting(), {}),
    "torch sampler": lambda: (np.arange(20), {"sampler": seeded_sampler()}),
    "tf.data": lambda: (tf.data.Dataset.range(20).shuffle(20, seed=1), {}),
    "Hugging Face": lambda: (numbers(), {"shuffle": True}),
}


def make(kind, backend):
    dataset, options = KINDS[kind]()
    return jdl.DataLoader(dataset, backend, 2, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_the_epoch_after_a_look_is_the_first(backend, kind):
    expected = rows_of(make(kind, backend))
    loader = make(kind, backend)
    assert next(iter(loader)).tolist() == expected[0]
    assert loader.epoch == 0 and saved(loader)["step"] == 1
    assert rows_of(loader) == expected and loader.epoch == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_look_keeps_a_restored_position(backend, kind):
    unbroken = make(kind, backend)
    batches = iter(unbroken)
    first(batches, 3)
    loader = make(kind, backend)
    loader.load_state_dict(saved(unbroken))
    next(iter(loader))
    assert rows_of(loader) == rows_of(batches)


def test_a_state_counts_the_batch_of_a_look(backend):
    loader, restored = make("array", backend), make("array", backend)
    next(iter(loader))
    restored.load_state_dict(saved(loader))
    assert rows_of(restored) == rows_of(loader)[1:]
    assert rows_of(restored) == rows_of(loader)


def test_only_the_first_of_several_looks_is_free(backend):
    loader = make("array", backend)
    looks = [next(iter(loader)).tolist() for _ in range(4)]
    assert looks == [loader.batch_at(0, epoch).tolist() for epoch in (0, 0, 1, 2)]
    list(loader)
    next(iter(loader))
    assert loader.epoch == 4


def test_what_is_no_look(backend):
    two_batches, kept, by_next = (make("array", backend) for _ in range(3))
    first(two_batches, 2)
    next(iterator := iter(kept))
    next(by_next)
    by_next.close()
    whole_epoch = jdl.DataLoader(np.arange(2), backend, 2)
    next(iter(whole_epoch))
    assert [each.epoch for each in (two_batches, kept, by_next, whole_epoch)] == [1] * 4
    del iterator
    assert kept.epoch == 0


def test_a_look_within_an_epoch_leaves_the_next_one(backend):
    loader = make("array", backend)
    for _ in loader:
        next(iter(loader))
        break
    assert loader.epoch == 1
