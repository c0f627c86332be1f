import json
import random
from contextlib import nullcontext
from itertools import islice

import datasets
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.loader.saved_loaders import STREAMS, Counting, numbers
from tests.support import ROOT, Items, Rows, assert_same_tree, noisy, rows_of, saved

X = np.arange(20)


def check_resume(make, epochs, steps, make_other=None):
    """Stop after some epochs and steps; a fresh loader must then go on as the unbroken one does."""
    loader = make()
    for _ in range(epochs):
        list(loader)
    batches = iter(loader)
    list(islice(batches, steps))
    state = saved(loader)
    rest = list(batches)
    other = (make_other or make)()
    other.load_state_dict(state)
    assert other.epoch == epochs + (not rest)
    expected = [rest or list(loader), list(loader)]
    assert_same_tree([list(other), list(other)], expected)
    return state


@pytest.mark.parametrize("steps", [0, 2, 5])
@pytest.mark.parametrize(
    "ahead", [{}, {"num_workers": 2, "worker_type": "thread"}, {"device": "cpu"}]
)
def test_resume_on_another_backend_with_read_ahead(backend, ahead, steps):
    def make(backend, seed, **options):
        return jdl.DataLoader(Rows(19, noisy), backend, 4, shuffle=True, generator=seed, **options)

    state = check_resume(
        lambda: make(backend, 1, **ahead),
        1,
        steps,
        lambda: make("jax", 2, device=ahead.get("device")),
    )
    assert len(json.dumps(state)) < 1000


@pytest.mark.parametrize("backend", ["jax", "pytorch"])
def test_resume_in_processes(backend):
    def make(**options):
        return jdl.DataLoader(Rows(19, noisy), backend, 4, shuffle=True, **options)

    check_resume(lambda: make(num_workers=2, worker_type="process"), 0, 2, make)


def test_no_skipped_row_is_read():
    read = []
    loader = jdl.DataLoader(Rows(20, lambda i: read.append(i) or i), batch_size=4)
    list(islice(loader, 3))
    loader.set_state(loader.get_state())
    loader.set_epoch(loader.epoch)  # as training loops do
    read.clear()
    assert len(list(loader)) == 2 and read == list(range(12, 20))


def test_bad_states_change_nothing(backend):
    def make(size=20, batch_size=4, **options):
        return jdl.DataLoader(X[:size], backend, batch_size, **options)

    loader = make()
    next(loader)
    good = saved(loader)
    for state, message in [
        ({**good, "step": 3}, "damaged.*checksum"),
        ({k: v for k, v in good.items() if k != "seed"}, "damaged.*seed"),
        ({**good, "format": 6}, "format 6.*newer"),
        (json.dumps(good), "dict"),
        (saved(make(size=19)), "dataset length is 20 here but 19"),
        (saved(make(batch_size=5)), "batch size is 4 here but 5"),
        (saved(make(shuffle=True)), "shuffle=True"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            loader.load_state_dict(state)
    assert saved(loader) == good and next(loader).tolist() == [4, 5, 6, 7]


FIXTURES = {
    "shuffle": lambda: jdl.DataLoader(Rows(20, noisy), batch_size=4, shuffle=True),
    "buckets": lambda: jdl.DataLoader(
        Rows(20, noisy), batch_sampler=jdl.BucketBatchSampler(X, 4, num_buckets=2)
    ),
    "weighted": lambda: jdl.DataLoader(
        Rows(20, noisy), batch_size=4, sampler=jdl.WeightedSampler(X)
    ),
    "poisson": lambda: jdl.DataLoader(
        Rows(20, noisy), batch_sampler=jdl.PoissonBatchSampler(20, 0.2)
    ),
    "sampler": lambda: jdl.DataLoader(Rows(20, noisy), batch_size=4, sampler=range(19, -1, -1)),
    "stream": lambda: jdl.DataLoader(
        Items(20, lambda i: (i, np.full(1, i / 2))), batch_size=4, shuffle=True
    ),
}


@pytest.mark.parametrize("name", FIXTURES)
def test_states_of_format_1_still_open(name):
    fixture = json.loads((ROOT / "tests/fixtures/state_format_1.json").read_text())[name]
    loader = FIXTURES[name]()
    loader.load_state_dict(fixture["state"])
    assert [rows_of(batch) for batch in loader] == fixture["rest"]


@pytest.mark.parametrize("name", STREAMS)
def test_stream_states_of_format_1_still_open(name):
    fixture = json.loads((ROOT / "tests/fixtures/state_format_1_streams.json").read_text())[name]
    loader, cut = STREAMS[name](), name == "table, skipped"
    with pytest.warns(UserWarning, match="skip or take") if cut else nullcontext():
        loader.load_state_dict(fixture["state"])
        batches = iter(loader)
        head = numbers(islice(batches, 1))
        other = STREAMS[name]()  # saved again within that epoch, now in the present format
        other.load_state_dict(saved(loader))
    assert head + (numbers(other) if other.epoch == 1 else []) == fixture["rest"]
    if not cut:
        loader = STREAMS[name]()
        loader.load_state_dict(fixture["ended"])
        assert numbers(loader) == numbers(other) == fixture["next"]


def hugging_face():
    return datasets.Dataset.from_dict({"i": range(18)}).to_iterable_dataset(3)


def seeded_sampler():
    return torch.utils.data.RandomSampler(range(18), generator=torch.Generator().manual_seed(0))


FOREIGN = {
    "iterable": lambda: (Items(18), {}),
    "shuffled": lambda: (Items(18), {"shuffle": True, "shuffle_buffer": 6}),
    "own state": lambda: (Counting(), {}),
    "own state, shuffled": lambda: (Counting(), {"shuffle": True, "shuffle_buffer": 6}),
    "tf.data": lambda: (tf.data.Dataset.range(18).shuffle(9, seed=1), {}),
    "Hugging Face": lambda: (hugging_face(), {}),
    "Hugging Face, mapped": lambda: (
        hugging_face().map(lambda b: {"i": b["i"][::-1]}, batched=True, batch_size=5),
        {},
    ),
    "Hugging Face, its buffer": lambda: (hugging_face().shuffle(seed=0, buffer_size=5), {}),
    "torch sampler": lambda: (X, {"sampler": seeded_sampler()}),
    "sampler with state": lambda: (X, {"sampler": Counting()}),
}


@pytest.mark.parametrize("steps", [1, 3, 5])
@pytest.mark.parametrize("name", FOREIGN)
def test_streams_and_foreign_samplers(backend, name, steps):
    def make():
        dataset, options = FOREIGN[name]()
        return jdl.DataLoader(dataset, backend, 4, num_workers=1, worker_type="thread", **options)

    check_resume(make, 2, steps)


def test_an_own_state_spares_the_replay():
    loader, stream = jdl.DataLoader(Counting(), batch_size=2), Counting()
    list(islice(loader, 7))
    other = jdl.DataLoader(stream, batch_size=2)
    other.load_state_dict(saved(loader))
    assert rows_of(other) == [[14, 15], [16, 17]] and stream.reads == 6


def test_an_order_that_does_not_repeat_is_refused():
    class Unseeded:
        def __iter__(self):
            return iter(random.sample(range(1000), 1000))

    for make in (
        lambda: jdl.DataLoader(Unseeded(), batch_size=4),
        lambda: jdl.DataLoader(range(1000), batch_size=4, sampler=Unseeded()),
    ):
        loader, other = make(), make()
        next(loader)
        with pytest.raises(ValueError, match="Cannot resume exactly"):
            other.load_state_dict(saved(loader))
        assert saved(other) == saved(make())


@pytest.mark.parametrize("dataset", [np.arange(769), Items(769)])
def test_769_rows_on_4_shards(backend, dataset):
    shards = [
        rows_of(jdl.DataLoader(dataset, backend, 32, shuffle=True, num_shards=4, shard_index=i))
        for i in range(4)
    ]
    assert [len(shard) for shard in shards] == [7] * 4
    assert sorted(row for shard in shards for batch in shard for row in batch) == list(range(769))


@settings(max_examples=200)
@given(
    st.integers(1, 60),
    st.sampled_from([4, 8, 12]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["plain", "shuffle", "weighted", "buckets", "poisson", "sampler", "stream"]),
    st.floats(0, 1),
)
def test_shards_partition_the_epoch_and_resume_on_others(size, total, before, after, kind, stop):
    def shards(count):
        each = total // count
        options = {
            "weighted": {
                "batch_size": each,
                "sampler": jdl.WeightedSampler(np.arange(size) + 1, replacement=False),
            },
            "buckets": {
                "batch_sampler": jdl.BucketBatchSampler(np.arange(size) % 7, each, num_buckets=3)
            },
            "poisson": {"batch_sampler": jdl.PoissonBatchSampler(size, 0.2)},
            "sampler": {"batch_size": each, "sampler": range(size)[::-1]},
        }.get(kind, {"batch_size": each, "shuffle": kind != "plain"})
        dataset = Items(size, lambda i: (i, 0.5)) if kind == "stream" else Rows(size, noisy)
        return [
            jdl.DataLoader(dataset, generator=3, num_shards=count, shard_index=i, **options)
            for i in range(count)
        ]

    def joined(loaders):
        return [
            [pair for batch in step for pair in zip(*rows_of(batch))]
            for step in zip(*loaders, strict=True)
        ]

    (single,) = shards(1)
    unbroken = joined([single])
    if kind != "poisson":
        assert sorted(row for step in unbroken for row, _ in step) == list(range(size))
    first, second, steps = shards(before), shards(after), round(stop * len(unbroken))
    iterators = list(map(iter, first))
    assert joined([islice(batches, steps) for batches in iterators]) == unbroken[:steps]
    assert all(saved(loader) == saved(first[0]) for loader in first)
    for loader in second:
        loader.load_state_dict(saved(first[0]))
    assert joined(second) == (unbroken[steps:] or joined([single]))


@pytest.mark.parametrize("endless", [False, True])
def test_next_never_passes_over_rows_after_ctrl_c(endless):
    pending = [KeyboardInterrupt]

    def interrupted(row):
        if row == 9 and pending:
            raise pending.pop()
        return row

    dataset = jdl.as_dataset(X).map(interrupted)
    loader = jdl.DataLoader(dataset.repeat() if endless else dataset, batch_size=4, num_workers=0)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(3):
            next(loader)
    if not endless:
        with pytest.raises(RuntimeError, match="can't go on after KeyboardInterrupt"):
            next(loader)
        loader.load_state_dict(saved(loader))
    assert next(loader).tolist() == [8, 9, 10, 11]
