"""BudgetBatchSampler."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import first, rows_of, saved


def molecules(count):
    rng = np.random.default_rng(0)
    nodes = rng.lognormal(3.1, 0.4, count).astype(int).clip(2, 200)
    return {"nodes": nodes, "edges": (nodes * rng.uniform(1.9, 2.3, count)).astype(int)}


def loader(sampler, backend="jax", shards=1, shard=0, **options):
    return jdl.DataLoader(
        np.arange(sampler.size),
        backend,
        batch_sampler=sampler,
        num_shards=shards,
        shard_index=shard,
        **options,
    )


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9)), max_size=40),
    st.integers(1, 5),
    st.none() | st.integers(1, 4),
    st.booleans(),
)
def test_each_row_once_within_every_budget_in_equal_steps(rows, shards, limit, shuffle):
    sizes = np.array(rows, int).reshape(-1, 2)
    sampler = jdl.BudgetBatchSampler(
        {"a": sizes[:, 0], "b": sizes[:, 1]}, {"b": 9, "a": 10}, batch_size=limit, shuffle=shuffle
    )
    hosts = [loader(sampler, "jax", shards, shard) for shard in range(shards)]
    steps, epochs = len(hosts[0]), list(map(rows_of, hosts))
    batches = [batch for step in zip(*epochs, strict=True) for batch in step]
    order = [row for batch in batches for row in batch]
    assert len(epochs[0]) == steps and (sorted(order) if shuffle else order) == list(
        range(len(rows))
    )
    assert all(
        (sizes[batch].sum(0) <= [10, 9]).all() and len(batch) <= (limit or 99) for batch in batches
    )
    assert all(batches) or len(rows) < len(batches)


@pytest.mark.parametrize("shards", [1, 2, 16])
def test_batches_are_95_percent_full(shards):
    sizes = molecules(40_000)
    sampler = jdl.BudgetBatchSampler(sizes, {"nodes": 512, "edges": 1280})
    assert sizes["nodes"].sum() / (len(loader(sampler, "jax", shards)) * shards * 512) > 0.95


def test_epochs_vary_and_resume(backend):
    sampler = jdl.BudgetBatchSampler(molecules(200), {"nodes": 99, "edges": 220})
    run, lengths = loader(sampler, backend, generator=7), set()
    for _ in range(8):
        lengths.add(steps := len(run))
        first(batches := iter(run), steps - 1)
        (again := loader(sampler, backend)).load_state_dict(saved(run))
        assert len(run) == steps and rows_of(again) == (rest := rows_of(batches)) and len(rest) == 1
    assert len(lengths) > 1
    with pytest.raises(ValueError, match="num_shards is 2 here but 1"):
        loader(sampler, backend, 2).load_state_dict(saved(run))


def test_a_seed_keeps_its_order():
    sampler = jdl.BudgetBatchSampler({"n": [1, 2, 3, 4, 5, 1, 2, 3]}, {"n": 6})
    assert rows_of(loader(sampler, generator=7)) == [[7], [4], [6, 5, 0], [3], [2, 1]]


def test_filling_to_the_batch_size():
    sampler = jdl.BudgetBatchSampler({"n": [3, 3, 1, 5]}, {"n": 6}, batch_size=3, shuffle=False)
    assert [b.index.tolist() for b in loader(sampler, pad_batches=True)] == [[0, 1, -1], [2, 3, -1]]


def test_mistakes():
    for sizes, budget, cause in [
        ({"nodes": [1, 9]}, {"nodes": 8}, "Row 1 has 9 nodes"),
        ({"nodes": [1]}, {"edges": 8}, "keys"),
        ({"a": [1], "b": [1, 2]}, {"a": 8, "b": 8}, "each row"),
        ([1], 8, "dicts"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            jdl.BudgetBatchSampler(sizes, budget)
