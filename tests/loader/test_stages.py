"""The smallest use of each module in `_stages/`."""

import numpy as np

from jax_dataloader._base.batch_facts import BatchFacts
from jax_dataloader._base.tasks import Extent, Shard, Task
from jax_dataloader._loader.stages.base import Read, Work
from jax_dataloader._loader.stages.collate import Collating
from jax_dataloader._loader.stages.fill import Fill
from jax_dataloader._loader.stages.flatten import flatten, spec_of
from jax_dataloader._loader.stages.place import Place
from jax_dataloader._loader.stages.sharding import Target
from jax_dataloader._loader.stages.traced import TracedCollate
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Want
from jax_dataloader.collate import Wrapped


def test_base():

    read = Read(ArraySource(np.arange(5) * 10), Want(), skip=False)
    assert read(Task(0, 0, 0, 0, np.array([4, 2]))).data.tolist() == [40, 20]


def test_collate():

    work = Work(Task(0, 0, 0, 0, np.arange(2)), [3, 4], 2)
    assert Collating(Wrapped(sum, "samples"), plain=True, facts=BatchFacts())(work).data == 7


def test_fill():
    read = Read(ArraySource(np.arange(5)), Want(), skip=False)
    work = read(Task(0, 0, 0, 0, np.array([4, 2]), extent=Extent(widest=2, limit=4)))
    assert Fill(read, None, pad_batches=True, microbatches=2)(work).data.tolist() == [
        [4, 2],
        [4, 2],
    ]


def test_flatten():
    assert spec_of({"x": np.int8([1, 2]), "name": ["a", "b"]})["x"].shape == (2,)
    found = []
    build = flatten({"z": np.ones(1), "a": "text"}, (), found)
    assert len(found) == 1 and build(iter([7])) == {"z": 7, "a": "text"}


def test_place():
    place = Place(Target("cpu"), row_axis=0, copy=False, tables=[])
    batches = place.many([{"x": np.full(2, i), "name": ["a", "b"]} for i in range(40)])
    assert batches[39]["x"].dtype == np.int32 and batches[39]["x"].tolist() == [39, 39]


def test_sharding():
    assert Target("cpu").shard == Shard(0, 1)


def test_traced():
    assert TracedCollate(lambda x: x + 1).apply(np.arange(2)).tolist() == [1, 2]
