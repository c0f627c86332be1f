"""Batch, filler rows, Poisson batches and devices."""

import dataclasses
import threading
import time
from collections import deque, namedtuple
from pathlib import PurePath
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
from jax.experimental.sparse import BCOO
from scipy import sparse, stats

import jax_dataloader as jdl
from tests.loader.meshes import over_devices
from tests.support import Items, Rows, assert_same_tree, eventually, rows_of, whole

Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass
class Record:
    x: object
    name: object


def test_with_info(backend):
    batch = whole((np.eye(2), np.array([5, 6])), backend, with_info=True, sampler=[1, 0])
    assert_same_tree(
        batch, jdl.Batch(np.eye(2)[::-1], np.array([6, 5]), np.array([1, 0]), np.ones(2, bool))
    )
    assert (batch.pad, batch.data_shapes, batch.label_shapes) == (0, (2, 2), (2,))
    padded = whole([[1]], backend, with_info=True, collate_fn=jdl.PadCollate(return_mask=True))
    assert type(padded.data) is jdl.Padded and padded.label is None
    assert jax.tree.leaves(jdl.Batch()) == [] and jdl.Batch(label=1).data is None


@pytest.mark.parametrize("sharded", [False, True])
def test_exact_metric_in_one_compilation(backend, sharded):
    values, traces = np.random.default_rng(0).integers(1, 100, (797, 2)), []

    @jax.jit
    def total(batch):
        traces.append(1)
        return jnp.where(batch.mask, batch.data.sum(1) * batch.label, 0).sum(), batch.pad

    device = over_devices("data", None) if sharded else None
    loader = jdl.DataLoader((values, values[:, 0]), backend, 128, pad_batches=True, device=device)
    sums, pads = np.array([total(batch) for batch in loader]).sum(0)
    assert sums == (values.sum(1) * values[:, 0]).sum() and pads == 99 and len(traces) == 1


def test_sharding_needs_even_batches(backend):
    with pytest.raises(ValueError, match="29 rows.*pad_batches"):
        jdl.DataLoader(np.zeros(797), backend, 128, device=over_devices("data"))
    with pytest.raises(ValueError, match="29 rows.*pad_batches"):
        list(jdl.DataLoader(Items(797), backend, 128, device=over_devices("data")))


def test_one_compilation_for_each_bucket(backend):
    documents, keys = (
        [np.ones(n, np.int32) for n in np.random.default_rng(0).integers(1, 50, 100)],
        [],
    )
    sampler = jdl.BucketBatchSampler(jdl.sequence_lengths(documents), max_tokens=200, num_buckets=3)

    @jax.jit
    def tokens(batch):
        keys.append(batch.bucket_key)
        assert batch.data.shape == (200 // batch.bucket_key, batch.bucket_key)
        return batch.data.sum(where=batch.mask[:, None])

    collate = jdl.PadCollate(buckets=sampler.boundaries)
    loader = jdl.DataLoader(
        documents,
        backend,
        batch_sampler=sampler,
        collate_fn=collate,
        pad_batches=True,
        device="cpu",
    )
    assert (
        sum(map(tokens, loader)) == sum(map(len, documents)) and sorted(keys) == sampler.boundaries
    )


def test_fillers_repeat_rows_after_collating(backend):
    @jdl.on_batch
    def collate(x):
        return {
            "fields": [x - x.mean(), x],
            "rows": [np.full(2, v) for v in x],
            "names": list(map(str, x)),
            "n": len(x),
        }

    batch = whole(np.array([1, 3]), backend, collate_fn=collate, pad_batches=3)
    rows = [np.full(2, v) for v in (1, 3, 1)]
    data = {
        "fields": [np.array([-1.0, 1, -1]), np.array([1, 3, 1])],
        "rows": rows,
        "names": ["1", "3", "1"],
        "n": 2,
    }
    assert_same_tree(
        batch, jdl.Batch(data, None, np.array([0, 1, -1]), np.array([True, True, False]))
    )
    with pytest.raises(ValueError, match="can't fill field 'few'"):
        next(
            jdl.DataLoader(
                np.arange(9),
                backend,
                4,
                pad_batches=True,
                collate_fn=jdl.on_batch(lambda x: {"few": x[:1]}),
            )
        )


def as_bcoo(x):
    return BCOO((x[x != 0], np.argwhere(x)), shape=x.shape)


@pytest.mark.parametrize("options", [{"pad_batches": True}, {"microbatches": 2, "drop_last": True}])
@pytest.mark.parametrize("kind", [sparse.coo_array, as_bcoo, pd.DataFrame, deque])
def test_rows_that_cannot_be_filled_are_refused(kind, options):
    def batch(collate):
        return next(
            jdl.DataLoader(np.eye(4), "jax", 4, collate_fn=jdl.on_batch(collate), **options)
        )

    with pytest.raises(ValueError, match="can't fill field 'x'.*dense arrays"):
        batch(lambda x: {"x": kind(x)})
    table = kind(np.eye(4))
    found = batch(lambda x: {"x": x, "table": table})
    assert getattr(found, "data", found)["table"] is table


def test_slots_are_filled():
    class Slotted:
        __slots__ = ("file", "unset", "x")

        def __init__(self, x):
            self.x = x
            self.file = PurePath("a/b")

    data = whole(np.array([1, 3]), "jax", collate_fn=jdl.on_batch(Slotted), pad_batches=3).data
    assert data.x.tolist() == [1, 3, 1] and data.file.parts == ("a", "b")


@pytest.mark.parametrize("size", [0, 4])
@pytest.mark.parametrize("array", [np.asarray, torch.from_numpy, jnp.asarray])
@pytest.mark.parametrize("container", [dict, Pair, Record, SimpleNamespace])
def test_a_first_draw_that_is_empty(backend, container, array, size):
    collate = jdl.on_batch(lambda batch: container(x=array(batch[0]), name=batch[1]))
    sampler = jdl.PoissonBatchSampler(5, 1e-9, steps=2)
    dataset = (np.ones((5, 3), np.float32), list("abcde"))
    first, _ = jdl.DataLoader(
        dataset,
        backend,
        batch_sampler=sampler,
        collate_fn=collate,
        generator=0,
        pad_batches=size or False,
    )
    if size:
        assert first.index.tolist() == [-1] * 4 and first.pad == 4
        first = first.data
    expected = container(x=array(np.zeros((size, 3), np.float32)), name=[""] * size)
    assert type(first) is container
    assert_same_tree(*(getattr(value, "__dict__", value) for value in (first, expected)))


def test_empty_batches_of_other_layouts(backend):
    def empty(collate):
        return next(
            jdl.DataLoader([(np.ones(2), "a")], backend, batch_sampler=[[]], collate_fn=collate)
        )

    assert_same_tree(
        empty(torch.utils.data.default_collate), [torch.zeros(0, 2, dtype=torch.float64), ()]
    )
    assert empty(jdl.on_batch(lambda batch: batch[0].T)).shape == (2, 0)
    for leak in (lambda x: x.mean(), lambda x: x[0], lambda x: str(x)):
        with pytest.raises(ValueError, match="field 'leak'"):
            empty(jdl.on_batch(lambda batch, leak=leak: {"x": batch[0], "leak": leak(batch[0])}))


@pytest.mark.parametrize(("size", "rate"), [(40, 0.1), (10, 0.8)])
def test_poisson_distribution(size, rate):
    steps = 4000
    batches = rows_of(
        jdl.DataLoader(
            np.arange(size), batch_sampler=jdl.PoissonBatchSampler(size, rate, steps), generator=0
        )
    )
    assert len(batches) == steps and all(len(set(batch)) == len(batch) for batch in batches)
    observed = np.bincount(list(map(len, batches)), minlength=size + 1).cumsum() / steps
    assert np.abs(observed - stats.binom.cdf(np.arange(size + 1), size, rate)).max() < 0.025
    taken = np.array([np.isin(np.arange(size), batch) for batch in batches])
    assert min(stats.binomtest(int(n), steps, rate).pvalue for n in taken.sum(0)) > 1e-4
    assert np.abs(np.corrcoef(taken.T) - np.eye(size)).max() < 0.07


def test_poisson_seeds_and_extremes():
    def loader(**options):
        return jdl.DataLoader(
            range(10**12), batch_sampler=jdl.PoissonBatchSampler(10**12, 1e-10), **options
        )

    assert max(int(loader().state_dict()["seed"]) for _ in range(4)) > 2**120
    assert next(loader()).tolist() != next(loader()).tolist()
    assert next(loader(generator=1)).tolist() != next(loader(generator=1 + 2**127)).tolist()
    assert list(jdl.PoissonBatchSampler(3, 1)) == [[0, 1, 2]]
    with pytest.raises(ValueError, match="generator="):
        loader(num_shards=2, shard_index=0)


def test_placement(backend):
    collate = jdl.on_batch(lambda batch: {**batch, "n": 8, "when": np.zeros(8, "M8[s]")})
    data = {"x": np.full((8, 2), 0.1), "name": list("abcdefgh"), "maybe": [1, None] * 4}
    batch = whole(data, backend, collate_fn=collate, device=jax.devices()[3])
    assert batch["x"].devices() == {jax.devices()[3]} and batch["x"].dtype == np.float32
    batch = next(jdl.DataLoader(data, backend, 8, collate_fn=collate, device=over_devices("data")))
    assert batch["x"].sharding == over_devices("data") and batch["n"].sharding.is_fully_replicated
    assert_same_tree(
        [batch["name"], batch["maybe"], batch["when"]],
        [data["name"], data["maybe"], np.zeros(8, "M8[s]")],
    )


def test_values_that_would_wrap(backend):
    for value in (2**40 + 1, 1e300):
        with pytest.raises(ValueError, match="field 'id'.*jax_enable_x64"):
            whole({"id": np.array([value])}, backend, device="cpu")
    with pytest.raises(ValueError, match="field 'index'"):
        whole(Rows(2**40, lambda i: 0), backend, sampler=[2**39], with_info=True, device="cpu")


def test_a_placed_batch_never_changes(backend):
    raw = np.zeros(1100, np.float32)
    buffer = raw[-raw.ctypes.data % 64 // 4 :][:1024]  # aligned, so that JAX would alias it

    def refill(x):
        buffer[:] = x[0]
        return buffer

    batches = list(jdl.DataLoader(np.arange(6), backend, collate_fn=refill, device="cpu"))
    assert [float(batch[-1]) for batch in batches] == [0, 1, 2, 3, 4, 5]


def test_transfers_run_a_bounded_way_ahead(backend):
    read = []
    batches = iter(
        jdl.DataLoader(
            Rows(100, lambda i: read.append(i) or i), backend, device="cpu", prefetch_factor=3
        )
    )
    next(batches)
    eventually(lambda: len(read) == 4)
    time.sleep(0.1)
    assert len(read) == 4
    del batches
    eventually(lambda: not any(thread.name == "jdl-ahead" for thread in threading.enumerate()))


def test_element_spec_moves_nothing(backend):
    for dataset in (np.ones((3, 2), np.int8), (np.ones(2, np.int8) for _ in range(3))):
        loader = jdl.DataLoader(dataset, backend, 2, pad_batches=True)
        assert loader.element_spec.data == jax.ShapeDtypeStruct((2, 2), np.int8)
        assert loader.element_spec.mask == jax.ShapeDtypeStruct((2,), bool)
        assert loader.epoch == 0 and [batch.pad for batch in loader] == [0, 1]
