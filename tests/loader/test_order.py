import json
import pickle
import random

import jax
import numpy as np
import pytest
import torch

import jax_dataloader as jdl
from tests.support import ROOT, Items, Rows, assert_same_tree, noisy, python, rows_of, whole

X = np.arange(20)

# Released orders, by the arguments that give them. tests/fixtures/orders.json must never change.
ORDERS = {
    "shuffle": lambda: (X, {"batch_size": 8, "shuffle": True}),
    "2**20 rows": lambda: (range(2**20), {"batch_size": 8, "shuffle": True}),
    "2**20 + 1 rows": lambda: (range(2**20 + 1), {"batch_size": 8, "shuffle": True}),
    "10**12 rows": lambda: (range(10**12), {"batch_size": 8, "shuffle": True}),
    "weighted": lambda: (X, {"batch_size": 8, "sampler": jdl.WeightedSampler(X)}),
    "weighted, once": lambda: (X, {"batch_size": 8, "sampler": jdl.WeightedSampler(X, 16, False)}),
    "buckets": lambda: (X, {"batch_sampler": jdl.BucketBatchSampler(X, 4, num_buckets=3)}),
    "poisson": lambda: (X, {"batch_sampler": jdl.PoissonBatchSampler(20, 0.3)}),
    "stream": lambda: (Items(20), {"batch_size": 8, "shuffle": True, "shuffle_buffer": 6}),
    "split": lambda: (jdl.random_split(X, [12, 8], generator=7)[0], {"batch_size": 8}),
}


def first_batches(name, backend):
    dataset, options = ORDERS[name]()
    loader = jdl.DataLoader(dataset, backend, generator=7, **options)
    return [[next(epoch).tolist() for _ in range(2)] for epoch in (iter(loader), iter(loader))]


@pytest.mark.parametrize("name", ORDERS)
def test_golden_orders(backend, name):
    assert (
        first_batches(name, backend)
        == json.loads((ROOT / "tests/fixtures/orders.json").read_text())[name]
    )


def order(generator, epoch=0):
    loader = jdl.DataLoader(X, batch_size=20, shuffle=True, generator=generator)
    loader.set_epoch(epoch)
    return tuple(next(loader))


def test_seeds():
    same = [
        None,
        42,
        np.int32(42),
        jax.random.PRNGKey(42),
        jax.random.key(42),
        torch.Generator().manual_seed(42),
    ]
    assert len(set(map(order, same))) == 1
    assert len(set(map(order, jax.random.split(jax.random.key(0), 4)))) == 4
    assert (
        order(np.random.default_rng(1))
        == order(np.random.default_rng(1))
        != order(np.random.default_rng(2))
    )
    assert order(1, epoch=1) != order(2, epoch=0)


def test_epochs_and_iterators(backend):
    loader = jdl.DataLoader(X, backend, 10, shuffle=True)
    first, second = iter(loader), iter(loader)
    a, b, c, d = next(first), next(second), next(first), next(second)
    assert (*a, *c) == order(42, 0) and (*b, *d) == order(42, 1)
    assert loader.epoch == 2 and len(loader) == 2 and loader.dataset is X
    assert (*next(loader), *next(loader)) == order(42, 2)
    assert next(loader, "end") == "end" and tuple(next(loader)) == order(42, 3)[:10]


def test_global_random_state_is_left_alone(backend):
    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    list(jdl.DataLoader(X, backend))  # imports
    before = state()
    list(jdl.DataLoader(Rows(9, noisy), backend, 4, shuffle=True))
    assert state() == before


def test_get_rng(backend):
    loader = jdl.DataLoader(Rows(3, noisy), backend, 2, sampler=[1, 1, 2])
    draws = np.concatenate([noise for _ in range(2) for _, noise in loader])
    assert len(set(draws)) == 6
    assert_same_tree(whole(Rows(3, noisy), sampler=[1, 1, 2])[1], draws[:3])
    twice = jdl.on_batch(lambda _: (jdl.get_rng().random(), jdl.get_rng().random()))
    pairs = list(jdl.DataLoader(X, backend, 10, collate_fn=twice))
    assert len({*pairs[0], *pairs[1]}) == 4 and pairs == list(
        jdl.DataLoader(X, "jax", 10, collate_fn=twice)
    )
    with pytest.raises(RuntimeError, match="only inside"):
        jdl.get_rng()


def test_foreign_samplers(backend):
    sampler = torch.utils.data.BatchSampler(torch.utils.data.SequentialSampler(range(5)), 2, False)
    loader = jdl.DataLoader(X, backend, batch_sampler=sampler)
    assert len(loader) == 3 and rows_of(loader) == [[0, 1], [2, 3], [4]]
    assert rows_of(
        jdl.DataLoader(X, backend, 2, sampler=torch.tensor([3, -1, 5]), drop_last=True)
    ) == [[3, 19]]
    with pytest.raises(IndexError, match="20, but the dataset has 20 rows"):
        whole(X, backend, sampler=[20])
    with pytest.raises(TypeError, match="integers"):
        whole(X, backend, sampler=[0.5])


def test_a_sampler_is_told_the_epoch_unless_the_user_sets_it():
    sampler = torch.utils.data.DistributedSampler(X, 2, 0)
    loader = jdl.DataLoader(X, batch_size=10, sampler=sampler)
    assert rows_of(loader) != rows_of(loader) and sampler.epoch == 1
    sampler.set_epoch(9)
    assert rows_of(loader) == [list(sampler)] and sampler.epoch == 9


def test_weights():
    drawn = np.array(list(jdl.WeightedSampler([1, 0, 3], 20_000)))
    np.testing.assert_allclose(np.bincount(drawn) / 20_000, [0.25, 0, 0.75], atol=0.015)
    sampler = jdl.WeightedSampler([1, 0, 3], 2, replacement=False)
    passes = [tuple(sampler) for _ in range(1000)]
    assert set(passes) == {(0, 2), (2, 0)} and 700 < passes.count((2, 0)) < 800
    with pytest.raises(ValueError, match="only 2 rows"):
        jdl.WeightedSampler([1, 0, 3], replacement=False)


def test_random_split():
    parts = jdl.random_split({"x": X}, [0.33, 0.33, 0.34])
    assert [len(part) for part in parts] == [7, 6, 7]
    assert sorted(np.concatenate([whole(part)["x"] for part in parts])) == list(X)
    assert whole(parts[0], collate_fn=type) is dict  # still columnar
    with pytest.raises(ValueError, match="20 rows"):
        jdl.random_split(X, [5, 5])


def test_a_trillion_rows_under_a_memory_cap():
    script = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
import jax_dataloader as jdl
from tests.support import peak_memory
before = peak_memory()
rows = next(jdl.DataLoader(range(10**12), batch_size=1000, shuffle=True))
print(len(set(rows // 10**11)), (peak_memory() - before) // 1024)
"""
    deciles, kilobytes = map(int, python("-c", script).split())
    assert deciles == 10 and kilobytes < 50_000


def test_a_trillion_rows(backend):
    rows = next(jdl.DataLoader(range(10**12), backend, 1000, shuffle=True))
    assert set(rows // 10**11) == set(range(10)) and len(set(rows)) == 1000


def test_a_loader_can_be_pickled(backend):
    loader = jdl.DataLoader(X, backend, 4, shuffle=True)
    list(loader)
    assert rows_of(pickle.loads(pickle.dumps(loader))) == rows_of(loader)
