"""Shards refuse a stream that has another order on each host, however deep the cause lies."""

import pytest
import tensorflow as tf
import torch
import webdataset as wds
from torch.utils import data

import jax_dataloader as jdl

numbers = tf.data.Dataset.range


def web(seed):
    return wds.DataPipeline(lambda: iter(range(16)), wds.shuffle(16, seed=seed))


def interleaved(seed):
    return numbers(2).interleave(lambda i: numbers(8 * i, 8 * i + 8).shuffle(8, seed))


def torch_loader(seed):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return data.DataLoader(range(16), None, shuffle=True, generator=generator)


STREAMS = {
    "interleave": interleaved,
    "two deep": lambda seed: numbers(1).flat_map(lambda _: interleaved(seed)),
    "pipeline": lambda seed: wds.DataPipeline(web(seed), wds.map(int)),
    "WebLoader": lambda seed: wds.WebLoader(web(seed), batch_size=None),
    "RoundRobin": lambda seed: wds.RoundRobin([web(seed)]),
    "ChainDataset": lambda seed: data.ChainDataset([web(seed)]),
    "DataLoader": torch_loader,
}


def shard(stream, number):
    return jdl.DataLoader(stream, batch_size=2, num_shards=2, shard_index=number)


@pytest.mark.parametrize("name", STREAMS)
def test_a_shuffle_inside_needs_a_seed(name):
    with pytest.raises(ValueError, match="rows would be lost"):
        shard(STREAMS[name](None), 0)
    rows = [int(row) for i in (0, 1) for batch in shard(STREAMS[name](0), i) for row in batch]
    assert sorted(rows) == list(range(16))


def test_webdatasets_orders_that_have_no_seed():
    by_the_clock = wds.DataPipeline(wds.SimpleShardList(["a.tar", "b.tar"], seed=True))
    for stream in (wds.RandomMix([web(0), web(1)]), by_the_clock):
        with pytest.raises(ValueError, match="rows would be lost"):
            shard(stream, 0)


def test_a_refused_look_leaves_the_shards_in_step():
    shards = [shard(numbers(16).shuffle(16, seed=1), i) for i in (0, 1)]
    with pytest.raises(ValueError, match="another order each time"):
        shards[0].batch_at(1)
    assert sorted(row for each in shards for batch in each for row in batch) == list(range(16))
    fixed = numbers(16).shuffle(16, seed=1, reshuffle_each_iteration=False)
    assert shard(fixed, 0).batch_at(0).tolist() == list(fixed.as_numpy_iterator())[:2]


def test_diagnose_on_one_host_leaves_the_shards_in_step():
    def shuffled():
        return numbers(16).shuffle(16, seed=1)

    def presplit(stream, i):
        return jdl.DataLoader(stream, batch_size=2, num_shards=2, shard_index=i, presplit="hosts")

    for build in (lambda i: shard(shuffled(), i), lambda i: presplit(shuffled().shard(2, i), i)):
        shards = [build(0), build(1)]
        with pytest.raises(ValueError, match="anew.*num_shards=1"):
            jdl.diagnose(shards[0])
        assert jdl.diagnose(jdl.DataLoader(shuffled(), batch_size=2, num_shards=1)).steps == 8
        assert sorted(row for each in shards for batch in each for row in batch) == list(range(16))
    own_rows = numbers(16).shard(2, 0).shuffle(8, seed=1)
    assert jdl.diagnose(presplit(own_rows, 0)).steps == 4
