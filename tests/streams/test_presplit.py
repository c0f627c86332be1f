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
        wds.WebDataset(urls, shardshuffle=False), 4, num_workers=2, multiprocessing_context="spawn"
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
