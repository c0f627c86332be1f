import re

import numpy as np
import pytest
import torch

import jax_dataloader as jdl
from tests.support import Items, assert_same_tree, python, rows_of

X = np.arange(10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shufle": True}, "'shufle'. Did you mean 'shuffle'"),
        *[({"batch_size": size}, "batch_size") for size in (0, -1, 2.5, True)],
        ({"collate_fn": 3}, "collate_fn"),
        ({"collate_fn": jdl.PadCollate}, r"PadCollate\(\)"),
        ({"shuffle": "false"}, "shuffle"),
        ({"generator": 1.5}, "generator"),
        ({"generator": -1}, "generator"),
        ({"sampler": 3}, "sampler"),
        ({"sampler": [0], "shuffle": True}, "sampler.*shuffle"),
        ({"batch_sampler": [[0]], "batch_size": 8}, "batch_sampler.*batch_size"),
        ({"batch_sampler": [[0]], "drop_last": True}, "batch_sampler.*drop_last"),
        ({"sampler": jdl.PoissonBatchSampler(10, 0.5)}, "batch_sampler="),
        ({"sampler": jdl.WeightedSampler([1, 1])}, "2 rows, but the dataset has 10"),
        ({"shuffle_buffer": 5, "shuffle": True}, "shuffle_buffer is for streams"),
        ({"timeout": 1}, "timeout.*num_workers"),
        ({"timeout": -1, "num_workers": 1}, "timeout"),
        ({"worker_type": "fiber", "num_workers": 1}, "worker_type"),
        ({"persistent_workers": "yes"}, "persistent_workers"),
        ({"num_workers": 100_000}, "num_workers must be at most"),
        ({"num_lanes": 2}, "num_lanes has no effect"),
        ({"presplit": "hosts"}, "presplit is for"),
        ({"batch_size": None, "pad_batches": True}, "batch_size=None.*pad_batches"),
        ({"batch_size": 4, "microbatches": 2}, "microbatches needs full batches"),
        ({"batch_size": 4, "microbatches": 3, "drop_last": True}, "microbatches=3 must divide"),
        ({"multiprocessing_context": "fork", "num_workers": 1}, "multiprocessing_context"),
        ({"on_error": "ignore"}, "on_error"),
        ({"num_shards": 2}, "shard_index"),
        ({"num_shards": 2, "shard_index": 2}, "shard_index"),
        ({"pad_batches": True, "batch_sampler": [[0]]}, "pad_batches=64"),
        ({"device": "abacus"}, "device"),
        ({"device": 0}, "device"),
    ],
)
def test_bad_arguments_are_refused_at_construction(backend, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jdl.DataLoader(X, backend, **options)


def test_unknown_backend():
    with pytest.raises(ValueError, match="backend.*'jx'"):
        jdl.DataLoader(X, "jx")


def test_numpy_batch_size(backend):
    assert rows_of(jdl.DataLoader(X[:5], backend, np.int64(4))) == [[0, 1, 2, 3], [4]]


def test_bad_datasets(backend):
    import datasets

    split = datasets.Dataset.from_dict({"a": [1]})
    for dataset, message in [
        ((X, X[:7]), "10.*7"),
        ({"x": X, "y": 3}, "'y'"),
        (datasets.DatasetDict(train=split, test=split), re.escape("['train', 'test']")),
        ("data.npy", "Load the file"),
        (([1, 2, 3], [4, 5, 6]), "ArrayDataset"),
        (3, "__getitem__"),
        (np.ma.masked_equal(X, 3), "mask"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jdl.DataLoader(dataset, backend)
    with pytest.raises(ValueError, match="10.*7"):
        jdl.ArrayDataset(X, X[:7])


def test_empty_datasets_have_no_batches(backend):
    import datasets

    for dataset in ([], X[:0], Items(0), datasets.Dataset.from_dict({"a": [[1]]}).select([])):
        assert list(jdl.DataLoader(dataset, backend, 4, shuffle=True)) == []


def test_streams_have_no_indices():
    for make in (lambda: jdl.DataLoader(Items(3), sampler=[0]), lambda: jdl.Subset(Items(3), [0])):
        with pytest.raises((TypeError, ValueError), match="stream"):
            make()


def test_import_is_light_and_missing_backends_name_their_extra():
    script = """
import sys
import jax_dataloader as jdl
assert not {"jax", "torch", "tensorflow", "pyarrow", "pandas", "loky"} & set(sys.modules)
sys.modules["torch"] = sys.modules["tensorflow"] = None  # as if not installed
print(next(jdl.DataLoader([1, 2], batch_size=2)))
for backend in ("pytorch", "tensorflow"):
    try:
        jdl.DataLoader([1], backend)
    except ModuleNotFoundError as error:
        print(error)
"""
    batch, for_torch, for_tf = python("-c", script).splitlines()
    assert batch == "[1 2]" and "[torch]" in for_torch and "[tensorflow]" in for_tf


def test_pin_memory_says_when_it_does_nothing():
    with pytest.warns(UserWarning, match="pin_memory has no effect"):
        assert len(list(jdl.DataLoader(X, "torch", 5, pin_memory=True))) == 2


def test_names_of_version_0_1():
    import jax.numpy as jnp

    from jax_dataloader._loader.base import BaseDataLoader
    from jax_dataloader.chains import Dataset
    from jax_dataloader.core import DataLoader
    from jax_dataloader.datasets import ArrayDataset, JAXDataset
    from jax_dataloader.loaders.jax import DataLoaderJAX
    from jax_dataloader.loaders.tensorflow import DataLoaderTensorflow
    from jax_dataloader.loaders.torch import DataLoaderPytorch
    from jax_dataloader.random import Generator, get_config
    from jax_dataloader.utils import asnumpy

    assert DataLoader is jdl.DataLoader and JAXDataset is Dataset and get_config().global_seed == 42
    dataset = ArrayDataset(jnp.arange(3), torch.ones(3))
    assert [type(array) for array in dataset.arrays] == [np.ndarray] * 2
    for cls in (BaseDataLoader, DataLoaderJAX, DataLoaderPytorch, DataLoaderTensorflow):
        assert list(cls(dataset, batch_size=2, collate_fn=jdl.on_samples(len))) == [2, 1]
    kept = ArrayDataset(torch.arange(3), asnumpy=False)
    assert isinstance(kept.arrays[0], torch.Tensor)
    assert_same_tree(next(DataLoader(kept, "jax", 3)), (np.arange(3),))
    assert Generator(generator=torch.Generator().manual_seed(5)).seed() == 5
    assert_same_tree(asnumpy(torch.arange(2)), np.arange(2))
    assert Dataset in jdl.get_backend_compatibilities()["tensorflow"]
