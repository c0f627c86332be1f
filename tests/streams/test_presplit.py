"""Streams that split themselves among hosts or workers."""

import random

import datasets
import pytest
import torch
import webdataset as wds
from datasets.distributed import split_dataset_by_node

import jax_dataloader as jdl
from tests.files.written import numbers, write
from tests.support import first, rows_of, saved


def test_processes_learn_an_epoch_that_the_stream_keeps_as_a_seed():
    class Seeded:
        seed = 100

        def set_epoch(self, epoch):
            self.seed = 100 + epoch

        def __iter__(self):
            yield self.seed

    with jdl.DataLoader(Seeded(), num_workers=1, presplit="workers") as loader:
        assert [rows_of(loader) for _ in range(3)] == [[[100]], [[101]], [[102]]]


def splitting():
    class Splitting(torch.utils.data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            rows = range(info.id * 100, info.id * 100 + [5, 14][info.id])
            return (row + 1000 * self.epoch for row in rows)

    return Splitting()


@pytest.mark.parametrize(
    ("backend", "drop_last"), [("jax", False), ("pytorch", True), ("tensorflow", False)]
)
def test_torchs_order_in_processes(backend, drop_last):
    options = {"batch_size": 4, "num_workers": 2, "drop_last": drop_last}
    expected = [
        [0, 1, 2, 3],
        [100, 101, 102, 103],
        [4],
        [104, 105, 106, 107],
        [108, 109, 110, 111],
        [112, 113],
    ]
    expected = [batch for batch in expected if len(batch) == 4 or not drop_last]
    with jdl.DataLoader(splitting(), backend, presplit="workers", **options) as loader:
        assert rows_of(loader) == expected
        head = rows_of(first(loader, 3))
        loader.load_state_dict(saved(loader))
        assert head + rows_of(loader) == [[row + 1000 for row in batch] for batch in expected]
        with pytest.raises(ValueError, match="by 3 workers.*by 2 workers"):
            jdl.DataLoader(
                splitting(), batch_size=4, drop_last=drop_last, presplit="workers", num_workers=3
            ).load_state_dict(saved(loader))
    with pytest.raises(ValueError, match="needs worker processes"):
        jdl.DataLoader(splitting(), backend, presplit="workers", worker_type="thread", **options)


def by_node(rank):
    return split_dataset_by_node(
        datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(4), rank, 2
    )


def test_a_stream_that_is_split_by_node(backend):
    with pytest.raises(ValueError, match="presplit='hosts'"):
        jdl.DataLoader(by_node(0), backend, num_shards=2, shard_index=0)

    def hosts():
        return [
            jdl.DataLoader(by_node(i), backend, 4, num_shards=2, shard_index=i, presplit="hosts")
            for i in (0, 1)
        ]

    old, new = hosts(), hosts()
    heads = [numbers(first(loader, 2)) for loader in old]
    with pytest.raises(ValueError, match="another shard's"):
        new[1].load_state_dict(saved(old[0]))
    for rank, loader in enumerate(new):
        loader.load_state_dict([saved(each) for each in old])
        assert heads[rank] + numbers(loader) == [row["n"] for row in by_node(rank)]


def test_hosts_and_worker_processes_together():
    options = {
        "batch_size": 4,
        "num_workers": 2,
        "num_shards": 2,
        "shard_index": 1,
        "presplit": "both",
    }
    with jdl.DataLoader(
        jdl.as_dataset(by_node(1)).filter(lambda row: row["n"] != 11), **options
    ) as loader:
        assert sorted(numbers(loader)) == [10, *range(12, 20), *range(30, 40)]


def test_webdataset_in_processes(tmp_path):
    urls = sorted(map(str, write(tmp_path, "tar", [10, 7, 9, 3], 0).iterdir()))
    dataset = wds.WebDataset(urls, shardshuffle=False).map(lambda sample: {"n": int(sample["n"])})
    theirs = torch.utils.data.DataLoader(
        wds.WebDataset(urls, shardshuffle=False),
        4,
        num_workers=2,
        multiprocessing_context="forkserver",
    )
    with jdl.DataLoader(dataset, batch_size=4, num_workers=2, presplit="workers") as loader:
        assert [numbers([batch]) for batch in loader] == [numbers([batch]) for batch in theirs]


def test_a_webdataset_that_shuffles_itself_is_refused(tmp_path, recwarn):
    urls, shard = (
        list(map(str, write(tmp_path, "tar", [4, 4], 0).iterdir())),
        {"num_shards": 2, "shard_index": 0},
    )
    assert len(numbers(jdl.DataLoader(wds.WebDataset(urls, shardshuffle=False), **shard))) == 4
    assert not any("presplit" in str(warning.message) for warning in recwarn)
    random.seed(0)  # from which WebDataset draws the seeds that it isn't given
    for dataset in (
        wds.WebDataset(urls, shardshuffle=False).shuffle(9),
        wds.WebDataset(urls, shardshuffle=9),
        wds.WebDataset(urls, shardshuffle=9, detshuffle=True),
        wds.WebDataset(urls, resampled=True),
        wds.WebDataset(urls, shardshuffle=False, nodesplitter=wds.split_by_node),
    ):
        with pytest.raises(ValueError, match="presplit"):
            jdl.DataLoader(dataset, **shard)
    seeded = wds.WebDataset(urls, shardshuffle=9, seed=0).shuffle(9, seed=0)
    assert len(numbers(jdl.DataLoader(seeded, **shard))) == 4


def of_two_hosts(make):
    options = {"num_shards": 2, "presplit": "hosts"}
    return [jdl.DataLoader(make(i), shard_index=i, **options) for i in (0, 1)]


def test_a_split_of_an_unseeded_order_is_refused():
    import tensorflow as tf

    def of_hugging_face(seed, i):
        rows = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(4)
        return split_dataset_by_node(rows.shuffle(seed, buffer_size=8), i, 2)

    def of_tf_data(seed, i):
        return tf.data.Dataset.range(40).shuffle(40, seed).shard(2, i).map(lambda n: {"n": n})

    for make in of_hugging_face, of_tf_data:
        with pytest.raises(ValueError, match="part of another order.*no seed"):
            of_two_hosts(lambda i, make=make: make(None, i))
        hosts = of_two_hosts(lambda i, make=make: make(1, i))
        assert sorted(numbers(hosts[0]) + numbers(hosts[1])) == list(range(40))
    after = of_two_hosts(lambda i: of_tf_data(1, i).shuffle(4))
    assert sorted(numbers(after[0]) + numbers(after[1])) == list(range(40))


def test_a_webdataset_must_know_of_the_other_hosts(tmp_path, monkeypatch):
    urls = sorted(map(str, write(tmp_path, "tar", [4, 4], 0).iterdir()))

    def split(_):
        return wds.WebDataset(urls, shardshuffle=False, nodesplitter=wds.split_by_node)

    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="all 2 hosts every row.*RANK and WORLD_SIZE"):
        of_two_hosts(split)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in 0, 1:
        monkeypatch.setenv("RANK", str(rank))
        assert numbers(of_two_hosts(split)[rank]) == list(range(4 * rank, 4 * rank + 4))
    unseeded = wds.DataPipeline(wds.SimpleShardList(urls), wds.shuffle(9), wds.split_by_node)
    with pytest.raises(ValueError, match="no seed before split_by_node"):
        of_two_hosts(lambda _: unseeded)
