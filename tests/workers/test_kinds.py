"""A class of the user's is read by processes, and hosts must agree on the order."""

import os
import sys

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data

import jax_dataloader as jdl
from tests.support import Rows, notes, pid, whole
from tests.workers.rows import Column, Seeking


def test_a_dataset_that_seeks_gets_processes(backend, tmp_path):
    np.arange(20_000, dtype="<i8").tofile(tmp_path / "rows")
    dataset = Seeking(tmp_path / "rows")
    with jdl.DataLoader(dataset, backend, 100, num_workers=2) as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(20_000))
    assert dataset.file is None


@pytest.mark.parametrize(
    "dataset, own_class",
    [
        (jdl.Subset(jdl.ConcatDataset([[0], Rows(2)]), [0, 1]), True),
        (jdl.MixedDataset([[0], jdl.as_dataset(Rows(2)).filter(bool)], [1, 1]), True),
        (data.ConcatDataset([[0], data.Subset(Rows(2), [0])]), True),
        ({"x": Column(2)}, True),
        (data.ConcatDataset([[0], [1]]), False),
        ([0, 1], False),
        ({"x": ["a", "b"], "y": np.arange(2)}, False),
        (datasets.Dataset.from_dict({"x": [0, 1]}), False),
    ],
)
def test_processes_at_any_depth_of_the_chain(dataset, own_class):
    with jdl.DataLoader(jdl.as_dataset(dataset).map(pid), num_workers=1) as loader:
        assert (next(loader)[0] != os.getpid()) == own_class


def test_where_processes_cant_be_used_the_error_offers_threads(tmp_path, monkeypatch):
    dataset = Seeking(tmp_path / "rows")
    with (
        open(dataset.path, "wb") as dataset.file,
        pytest.raises(Exception, match="pickle") as caught,
    ):
        whole(dataset, num_workers=1)
    assert "worker_type='thread'" in notes(caught)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ValueError, match="Windows.*worker_type='thread'"):
        jdl.DataLoader(Rows(2), num_workers=1)


SHARD = {"num_shards": 2, "shard_index": 0}
SAMPLERS = [
    lambda **seed: data.RandomSampler(range(8), **seed),
    lambda **seed: data.SubsetRandomSampler(range(8), **seed),
    lambda **seed: data.WeightedRandomSampler([1] * 8, 8, **seed),
]


@pytest.mark.parametrize("make", SAMPLERS)
def test_shards_refuse_a_random_sampler_with_no_generator(backend, make):
    for options in ({"sampler": make()}, {"batch_sampler": data.BatchSampler(make(), 2, False)}):
        with pytest.raises(ValueError, match="no generator.*manual_seed"):
            jdl.DataLoader(np.arange(8), backend, **options, **SHARD)
    seeded = make(generator=torch.Generator().manual_seed(0))
    assert len(whole(np.arange(8), backend, sampler=seeded, **SHARD)) == 8
    assert len(whole(np.arange(8), backend, sampler=make())) == 8


def test_shards_refuse_a_distributed_sampler(backend):
    sampler = data.DistributedSampler(range(8), 2, 0)
    with pytest.raises(ValueError, match="DistributedSampler.*shuffle=True"):
        jdl.DataLoader(np.arange(8), backend, sampler=sampler, **SHARD)


def test_shards_refuse_an_unseeded_hugging_face_stream(backend):
    stream = datasets.Dataset.from_dict({"i": range(8)}).to_iterable_dataset(2)
    for make in (
        lambda seed: stream.shuffle(seed).map(dict),
        lambda seed: datasets.interleave_datasets([stream, stream], [0.5, 0.5], seed),
    ):
        with pytest.raises(ValueError, match="no seed.*seed=0"):
            jdl.DataLoader(make(None), backend, **SHARD)
        assert len(whole(make(20261229), backend, **SHARD)["i"]) >= 8
