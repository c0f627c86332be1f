"""When the loader may steer a user's sampler or stream, and that resuming them is exact."""

import json
import pickle
import random

import grain
import h5py
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

import jax_dataloader as jdl
from tests.loader.saved_loaders import Counting
from tests.support import ROOT, Items, Rows, first, rows_of, saved

X = np.arange(100)


def test_ranks_that_set_the_epoch_see_every_row(backend):
    samplers = [DistributedSampler(range(1000), 2, rank) for rank in range(2)]
    loaders = [jdl.DataLoader(np.arange(1000), backend, 50, sampler=each) for each in samplers]
    next(iter(loaders[0]))  # to log it
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        assert sorted(np.concatenate([*loaders[0], *loaders[1]])) == list(range(1000))


def test_an_epoch_of_the_users_is_left_alone(backend):
    class Wrapping:
        def __init__(self):
            self.inner = DistributedSampler(X, 1, 0)

        def set_epoch(self, epoch):
            self.inner.set_epoch(epoch)

        def __iter__(self):
            return iter(self.inner)

    early, late = DistributedSampler(X, 1, 0), Wrapping()
    early.set_epoch(5)
    loaders = [jdl.DataLoader(X, backend, 100, sampler=each) for each in (early, late)]
    late.set_epoch(0)
    for loader in loaders:
        assert rows_of(loader) == rows_of(loader) == [list(loader.sampler)]
    assert (early.epoch, late.inner.epoch) == (5, 0)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2, "worker_type": "thread"}, {"device": "cpu"}]
)
@pytest.mark.parametrize("own_iterator", [False, True])
def test_a_caught_error_does_not_end_the_epoch(backend, options, own_iterator):
    loader = jdl.DataLoader(Rows(100, lambda i: i + 0 // (i - 12)), backend, 10, **options)
    batches, starts = loader if own_iterator else iter(loader), []
    for _ in range(10):
        try:
            starts.append(int(next(batches)[0]))
        except ZeroDivisionError:
            assert saved(loader)["step"] == 1
    assert starts == [0, *range(20, 100, 10)] and next(batches, None) is None


def test_a_broken_stream_does_not_end_in_silence(backend):
    batches = iter(jdl.DataLoader((i + 0 // (i - 3) for i in range(9)), backend, 2))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    with pytest.raises(RuntimeError, match="can't go on after ZeroDivisionError"):
        next(batches)


def seeded():
    return RandomSampler(X, generator=torch.Generator().manual_seed(0))


class Reshuffling:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(100))


ORDERS = {
    "shuffle": lambda: (X, {"batch_size": 4, "shuffle": True}),
    "RandomSampler": lambda: (X, {"batch_size": 4, "sampler": seeded()}),
    "BatchSampler": lambda: (X, {"batch_sampler": BatchSampler(seeded(), 4, False)}),
    "DistributedSampler": lambda: (X, {"batch_size": 4, "sampler": DistributedSampler(X, 1, 0)}),
    "stream": lambda: (Reshuffling(), {"batch_size": 4}),
    "tf.data": lambda: (tf.data.Dataset.range(100).shuffle(100, seed=0), {"batch_size": 4}),
}


def make(name, backend="jax"):
    dataset, options = ORDERS[name]()
    return jdl.DataLoader(dataset, backend, **options)


def restored(name, loader):
    other = make(name)
    assert other.element_spec.shape == (4,)
    other.load_state_dict(saved(loader))
    return other


@pytest.mark.parametrize("name", ORDERS)
def test_element_spec_has_no_effect_on_what_follows(backend, name):
    looked, plain = make(name, backend), make(name)
    assert looked.element_spec.shape == (4,) and saved(looked) == saved(plain)
    for loader in (looked, plain):
        loader.set_epoch(2)
    assert [rows_of(looked), rows_of(looked)] == [rows_of(plain), rows_of(plain)]


def test_element_spec_on_a_generator(backend):
    def looked():
        loader = jdl.DataLoader((i for i in range(9)), backend, 2, shuffle=True, shuffle_buffer=4)
        assert loader.element_spec.shape == (2,)
        loader.set_epoch(3)
        return loader

    plain = jdl.DataLoader(Items(9), batch_size=2, shuffle=True, shuffle_buffer=4)
    plain.set_epoch(3)
    head, other = rows_of(first(batches := iter(plain), 2)), looked()
    other.load_state_dict(saved(plain))
    rest = rows_of(batches)
    assert rows_of(other) == rest and rows_of(looked()) == head + rest


def test_element_spec_opens_nothing_before_processes_start(tmp_path):
    class Lazy(Rows):
        file = None

        def __getitem__(self, i):
            self.file = self.file or open(self.fn, "rb")  # noqa: SIM115
            return h5py.File(self.file)["x"][i]

    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = X
    dataset = Lazy(4, tmp_path / "x.h5")
    with jdl.DataLoader(dataset, batch_size=4, num_workers=1, worker_type="process") as loader:
        assert loader.element_spec.shape == (4,) and dataset.file is None
        assert rows_of(loader) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("name", ORDERS)
def test_the_state_is_of_the_iterator_in_use(backend, name):
    loader = make(name, backend)
    next(batches := iter(loader))
    next(iter(loader))
    first(batches, 19)
    other = restored(name, loader)
    assert (other.epoch, other.step) == (0, 20) and rows_of(other) == rows_of(batches)
    if name not in ("stream", "tf.data"):
        assert rows_of(other) == rows_of(loader)


@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.parametrize("lengths", [[99], [3, 7], [99, 2, 99]])
def test_states_between_epochs(backend, name, lengths):
    loader = make(name, backend)
    for length in lengths:
        first(loader, length)
    loader.set_epoch(7)
    other = restored(name, loader)
    assert rows_of(first(other, 5)) == rows_of(first(batches := iter(loader), 5))
    assert rows_of(restored(name, loader)) == rows_of(restored(name, other)) == rows_of(batches)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_state_after_a_skipped_last_batch(backend):
    def skipping():
        return jdl.DataLoader(Rows(5, lambda i: i + 0 // (i - 4)), backend, 2, on_error="skip")

    loader, other = skipping(), skipping()
    list(loader)
    other.load_state_dict(saved(loader))
    assert other.epoch == 1 and rows_of(other) == rows_of(loader) == [[0, 1], [2, 3]]


def test_an_unseeded_sampler_between_epochs_is_warned_about():
    class Unseeded:
        def __iter__(self):
            return iter(random.sample(range(100), 100))

    loader, other = (jdl.DataLoader(X, batch_size=4, sampler=Unseeded()) for _ in range(2))
    list(loader)
    with pytest.warns(UserWarning, match="doesn't repeat itself"):
        other.load_state_dict(saved(loader))
    assert other.epoch == 1 and len(list(other)) == 25


class ManyFiles:
    def __init__(self, extra):
        self.at = self.reads = self.saves = 0
        self.extra = extra

    def __iter__(self):
        while True:
            self.at, self.reads = self.at + 1, self.reads + 1
            yield self.at - 1

    def state_dict(self):
        self.saves += 1
        return {"at": np.int64(self.at), "files": self.extra}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("files", [0, 100_000])
def test_a_large_own_state_costs_nothing_until_it_is_saved(backend, files):
    streams = [ManyFiles([f"part-{i}" for i in range(files)]) for _ in range(2)]
    loader, other = (jdl.DataLoader(stream, backend, 2) for stream in streams)
    first(batches := iter(loader), 300)
    assert not files or streams[0].saves < 30
    other.load_state_dict(saved(loader))
    assert next(other).tolist() == next(batches).tolist() == [600, 601] and streams[1].reads <= 4


@pytest.mark.parametrize("iterator", [False, True])
def test_grain_is_resumed_by_its_own_state(backend, iterator):
    read = []

    def loader():
        rows = grain.MapDataset.range(1000).shuffle(0).map(lambda i: read.append(i) or i)
        stream = rows.to_iter_dataset(grain.ReadOptions(0, 0))
        return jdl.DataLoader(iter(stream) if iterator else stream, backend, 4)

    first(batches := iter(started := loader()), 200)
    state, rest = saved(started), rows_of(batches)
    read.clear()
    (other := loader()).load_state_dict(state)
    assert len(read) < 400 and rows_of(other) == rest


def test_a_state_that_is_not_whole_falls_back_to_a_replay():
    class Ahead(Counting):
        def state_dict(self):
            return {"at": self.at and self.at + 1}

    loader, other = (jdl.DataLoader(Ahead(), batch_size=4) for _ in range(2))
    first(batches := iter(loader), 3)
    other.load_state_dict(saved(loader))
    assert rows_of(other) == rows_of(batches) == [[12, 13, 14, 15], [16, 17]]


def test_a_told_epoch_is_pickled_as_a_plain_int():
    sampler = DistributedSampler(X, 1, 0)
    list(jdl.DataLoader(X, batch_size=50, sampler=sampler))
    assert type(pickle.loads(pickle.dumps(sampler.epoch))) is int


def batches_of_a_rank():
    return BatchSampler(DistributedSampler(range(100), 2, 0), 10, False)


def test_a_sampler_that_hides_its_epoch_in_a_batch_sampler_is_left_to_the_user():
    class BySeed:
        seed = 0

        def set_epoch(self, epoch):
            self.seed = epoch

        def __iter__(self):
            return iter(np.random.default_rng(self.seed).permutation(20).tolist())

    batches = BatchSampler(BySeed(), 10, False)
    loader = jdl.DataLoader(X, batch_sampler=batches)
    for epoch in 5, 6:
        batches.sampler.set_epoch(epoch)
        expected = list(batches)
        assert rows_of(loader) == expected


def test_the_sampler_in_a_batch_sampler_is_told_the_epoch():
    theirs = batches_of_a_rank()
    loader, new = (jdl.DataLoader(X, batch_sampler=batches_of_a_rank()) for _ in range(2))
    for epoch in range(2):
        theirs.sampler.set_epoch(epoch)
        assert rows_of(loader) == list(theirs)
    theirs.sampler.set_epoch(2)
    head = rows_of(first(loader, 2))
    new.load_state_dict(saved(loader))
    assert head + rows_of(new) == list(theirs)
    new = jdl.DataLoader(X, batch_sampler=theirs)  # whose epoch the user has set
    assert rows_of(new) == rows_of(new) == list(theirs)


def test_a_state_from_before_a_batch_sampler_was_told_the_epoch():
    loader = jdl.DataLoader(X, batch_sampler=batches_of_a_rank())
    loader.load_state_dict(
        json.loads((ROOT / "tests/fixtures/batch_sampler_state.json").read_text())
    )
    theirs = batches_of_a_rank()
    assert rows_of(loader) == list(theirs)[2:]
    theirs.sampler.set_epoch(2)
    assert rows_of(loader) == list(theirs)
