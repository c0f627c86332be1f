"""A look at a batch leaves no trace. The reference is the same loader with no look."""

import copy

import datasets
import numpy as np
import pytest
import tensorflow as tf
import torch

import jax_dataloader as jdl
from tests.loader.saved_loaders import Counting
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
    assert (loader.epoch, loader.step) == (0, 0)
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


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_after_a_look_is_as_before_it(backend, kind):
    loader, restored, unseen = (make(kind, backend) for _ in range(3))
    next(iter(loader))
    assert saved(loader) == saved(unseen)
    restored.load_state_dict(saved(loader))
    assert rows_of(restored) == rows_of(unseen)


@pytest.mark.parametrize("kind", ["torch sampler", "tf.data", "own state"])
def test_a_state_after_a_look_between_epochs(kind):
    loader, restored, unseen = (make(kind, "jax") for _ in range(3))
    assert rows_of(loader) == rows_of(unseen)
    next(iter(loader))
    restored.load_state_dict(saved(loader))
    assert rows_of(restored) == rows_of(loader) == rows_of(unseen)


def test_a_state_counts_the_batch_of_an_iterator_that_lives(backend):
    loader, restored = make("array", backend), make("array", backend)
    next(batches := iter(loader))
    restored.load_state_dict(saved(loader))
    assert rows_of(restored) == rows_of(batches)


@pytest.mark.parametrize("kind", ["array", "filter", "Hugging Face"])
def test_a_look_at_the_last_batch(backend, kind):
    unbroken, loader = make(kind, backend), make(kind, backend)
    first(batches := iter(unbroken), 9)
    loader.load_state_dict(saved(unbroken))
    next(iter(loader))
    assert saved(loader) == saved(unbroken)
    assert rows_of(loader) == rows_of(batches) != []
    assert rows_of(loader) == rows_of(unbroken)


@pytest.mark.parametrize("kind", ["array", "filter", "torch sampler", "Hugging Face"])
def test_a_look_in_every_epoch_changes_neither_batches_nor_states(backend, kind):
    def run(looks):
        loader, seen = make(kind, backend), []
        for _ in range(2):
            for step, batch in enumerate(loader):
                if looks and step in (2, 9):
                    next(iter(loader))
                if step in (2, 9):
                    restored = make(kind, backend)
                    restored.load_state_dict(saved(loader))
                    seen += rows_of(restored), rows_of(restored)
                seen.append(batch.tolist())
        return seen

    assert run(looks=True) == run(looks=False)


class Plain:
    def __iter__(self):
        return iter(range(18))


@pytest.mark.parametrize("stream", [Plain, Counting])
def test_a_look_amid_an_epoch_of_a_stream(stream):
    loader, restored = (jdl.DataLoader(stream(), batch_size=2) for _ in range(2))
    first(batches := iter(loader), 4)
    next(iter(loader))
    assert (loader.step, loader.epoch) == (4, 1)
    restored.load_state_dict(saved(loader))
    assert rows_of(batches) == rows_of(restored) == np.arange(8, 18).reshape(5, 2).tolist()
    assert rows_of(loader) == rows_of(restored) == np.arange(18).reshape(9, 2).tolist()


def test_an_iterator_that_is_never_used_is_no_look():
    loader = make("array", "jax")
    assert np.iterable(loader) and np.iterable(loader)
    next(iter(loader))
    assert rows_of(loader) == rows_of(make("array", "jax"))


class Drifting:
    """Each pass gives other rows."""

    start = 0

    def __iter__(self):
        self.start += 100
        return iter(range(self.start, self.start + 7))


def mixture(other):
    return jdl.MixedDataset([np.arange(20), other], [1, 1])


ENDLESS = {
    "arrays": lambda: (mixture(np.arange(50, 60)), {}),
    "on a device": lambda: (mixture(np.arange(50, 60)), {"device": "cpu"}),
    "one host": lambda: (mixture(np.arange(50, 60)), {"num_shards": 2, "shard_index": 1}),
    "filter": lambda: (jdl.as_dataset(np.arange(40)).filter(lambda n: n % 2).repeat(), {}),
    "threads": lambda: (
        jdl.as_dataset(np.arange(40)).map(abs).filter(lambda n: n % 2).repeat(),
        {"num_workers": 2, "worker_type": "thread", "device": "cpu"},
    ),
    "a stream that can't repeat": lambda: (mixture(Drifting()), {}),
}


def endless(kind, backend):
    dataset, options = ENDLESS[kind]()
    return jdl.DataLoader(dataset, backend, 2, shuffle=True, generator=0, **options)


@pytest.mark.parametrize("kind", ENDLESS)
def test_looks_at_endless_data(backend, kind):
    loader, unseen = endless(kind, backend), endless(kind, backend)
    expected = rows_of(first(unseen, 12))
    looked = next(iter(loader))
    assert looked.tolist() == expected[0] and loader.step == 0
    found = []
    for batch in loader:
        found.append(batch.tolist())
        if len(found) == 12:
            break
        if len(found) % 5 == 0:
            looked = next(iter(loader))
            assert looked.tolist() == expected[len(found)] and loader.step == len(found)
    assert found == expected


@pytest.mark.parametrize("kind", ["arrays", "filter", "one host"])
def test_a_state_and_a_copy_after_a_look_at_endless_data(kind):
    loader, unseen = endless(kind, "jax"), endless(kind, "jax")
    assert rows_of(first(loader, 3)) == rows_of(first(unseen, 3))
    next(iter(loader))
    assert saved(loader) == saved(unseen)
    assert rows_of(first(copy.deepcopy(loader), 4)) == rows_of(first(unseen, 4))


def test_a_loop_of_looks_at_endless_data_goes_on():
    loader = endless("arrays", "jax")
    expected = rows_of(first(endless("arrays", "jax"), 3))
    assert [next(iter(loader)).tolist() for _ in range(4)] == [expected[0], *expected]


def test_a_poisson_draw_is_never_given_twice(backend):
    sampler = jdl.PoissonBatchSampler(1000, 0.05)
    loader = jdl.DataLoader(np.arange(1000), backend, batch_sampler=sampler, generator=0)
    looked = next(iter(loader)).tolist()
    assert saved(loader)["step"] == 1
    assert looked not in rows_of(loader)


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
    list(whole_epoch)
    assert [each.epoch for each in (two_batches, kept, by_next, whole_epoch)] == [1] * 4
    del iterator
    assert kept.epoch == 0


def test_a_look_within_an_epoch_leaves_the_next_one(backend):
    loader = make("array", backend)
    for _ in loader:
        next(iter(loader))
        break
    assert loader.epoch == 1
