"""A loader never writes to its dataset."""

import copy
import dataclasses
import pickle
from collections import ChainMap, OrderedDict, UserDict, defaultdict
from collections.abc import MutableMapping
from types import MappingProxyType

import datasets
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import BACKENDS, Items, Rows, assert_same_tree, python, whole


class Wrapper(MutableMapping):
    """A shallow copy of this shares its storage."""

    def __init__(self, items):
        self.storage = items

    def __getitem__(self, key):
        return self.storage[key]

    def __setitem__(self, key, value):
        self.storage[key] = value

    def __delitem__(self, key):
        del self.storage[key]

    def __iter__(self):
        return iter(self.storage)

    def __len__(self):
        return len(self.storage)


class Attributes(dict):
    def __init__(self, items=()):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, items):
        super().__init__(items)
        vars(self).update(items, first=items["y"], version=1)


@dataclasses.dataclass
class Derived:
    y: int

    def __post_init__(self):
        self.double = 2 * self.y


MAPPINGS = [
    dict,
    OrderedDict,
    UserDict,
    ChainMap,
    Wrapper,
    Attributes,
    Mirrored,
    MappingProxyType,
    lambda items: defaultdict(list, items),
]


def samples(columns, mapping):
    return [mapping({"x": x, "y": y}) for x, y in zip(columns["x"], columns["y"])]


def table(columns):
    return pa.table({"x": list(columns["x"]), "y": columns["y"]})


KINDS = {
    "columns": lambda c, mapping: mapping(c),
    "nested": lambda c, mapping: mapping({"x": mapping(c), "y": c["y"]}),
    "tensors": lambda c, mapping: mapping({k: torch.from_numpy(v) for k, v in c.items()}),
    "samples": samples,
    "own dataset": lambda c, mapping: Rows(5, samples(c, mapping).__getitem__),
    "stream": lambda c, mapping: Items(5, samples(c, mapping).__getitem__),
    "subset": lambda c, mapping: jdl.Subset(mapping(c), [4, 1, 1]),
    "torch subset": lambda c, mapping: torch.utils.data.Subset(samples(c, mapping), [4, 1, 1]),
    "concat": lambda c, mapping: jdl.ConcatDataset([mapping(c), samples(c, mapping)]),
    "frame": lambda c, _: pd.DataFrame({"x": list(c["x"]), "y": c["y"]}, copy=False),
    "arrow": lambda c, _: table(c),
    "Hugging Face": lambda c, _: datasets.Dataset(table(c)),
    "Hugging Face stream": lambda c, _: datasets.Dataset(table(c)).to_iterable_dataset(),
}


def scribble(value):
    """Overwrite all that can be overwritten."""
    if isinstance(value, np.ndarray | torch.Tensor):
        value[...] = -1
    elif isinstance(value, list | tuple):
        for item in value:
            scribble(item)
    elif hasattr(value, "values"):
        scribble(list(value.values()))
        if isinstance(value, MutableMapping):
            value["y"] = value["y"] * 0
    return value


COLLATES = [
    None,
    jdl.PadCollate(return_mask=True),
    jdl.FieldCollate({"x": jdl.PadCollate(), "y": list}),
    jdl.Cast({"int64": "int32"}),
    jdl.Compose(jdl.PadCollate(), scribble),
    jdl.on_batch(scribble),
    jdl.on_samples(lambda rows: jdl.default_collate(scribble(rows))),
]


def content(dataset):
    """The dataset's values, read without the loader."""
    if isinstance(dataset, pd.DataFrame | pa.Table):
        return repr(dataset)
    if isinstance(dataset, jdl.ConcatDataset):
        return [content(part) for part in dataset.datasets]
    if hasattr(dataset, "dataset"):
        return content(dataset.dataset), list(dataset.indices)
    if hasattr(dataset, "items"):
        return {key: content(value) for key, value in dataset.items()}
    if hasattr(dataset, "tolist") or isinstance(dataset, int):
        return copy.copy(np.asarray(dataset).tolist())
    if isinstance(dataset, Rows):
        return [content(dataset[i]) for i in range(len(dataset))]
    return [content(row) for row in dataset]


@settings(max_examples=250)
@given(*map(st.sampled_from, (list(KINDS), MAPPINGS, COLLATES, BACKENDS)), st.booleans())
def test_the_dataset_stays_as_it_was(kind, mapping, collate, backend, fill):
    columns = {"x": np.arange(10).reshape(5, 2), "y": np.arange(5) + 1}
    saved = pickle.dumps(columns)
    dataset = KINDS[kind](dict(columns), mapping)
    before = content(dataset)
    loader = jdl.DataLoader(dataset, backend, 2, True, collate_fn=collate, pad_batches=fill)
    assert content(dataset) == before
    assert loader.element_spec is not None and jdl.diagnose(loader).steps == len(list(loader))
    for batch in loader:
        scribble(batch.data if fill else batch)
    assert content(dataset) == before and pickle.dumps(columns) == saved


def test_no_attribute_keeps_the_first_samples_value(backend):
    assert whole([Attributes({"y": i}) for i in (1, 2)], backend).y.tolist() == [1, 2]
    mirrored = whole([Mirrored({"y": i}) for i in (1, 2)], backend)
    assert (mirrored.y.tolist(), mirrored.first, mirrored.version) == ([1, 2], [1, 2], 1)
    assert whole([Derived(1), Derived(2)], backend).double.tolist() == [2, 4]


@pytest.mark.parametrize("mapping", [UserDict, Attributes, Mirrored])
def test_a_batch_of_mappings_goes_through_jit_and_pickle(mapping, backend):
    rows = [({"text": mapping({"y": i})}, mapping({"y": 10 * i})) for i in (1, 2)]
    batch = whole(rows, backend, with_info=True)
    total = jax.jit(lambda batch: batch.data["text"]["y"] + batch.label["y"])
    for each in (batch, pickle.loads(pickle.dumps(batch))):
        assert isinstance(each.label, mapping) and total(each).tolist() == [11, 22]


def test_a_torch_size_field(backend):
    shapes = [{"shape": torch.Size([i, 7])} for i in (1, 2)]
    assert_same_tree(whole(shapes, backend), {"shape": (np.array([1, 2]), np.array([7, 7]))})
    assert_same_tree(whole(shapes, backend, collate_fn=jdl.on_samples(list)), shapes)


@pytest.mark.slow
def test_a_zarr_2_group_opened_for_writing(tmp_path):
    packages = [
        "zarr==2.18.7",
        "numcodecs==0.15.1",
        "asciitree",
        "fasteners",
        "deprecated",
        "wrapt",
    ]
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    python(*install, "--target", tmp_path / "lib", *packages)
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path / "lib")!r})
import numpy as np, zarr, jax_dataloader as jdl
group = zarr.open_group({str(tmp_path / "data.zarr")!r}, "w")
group.create_dataset("x", data=np.arange(1, 7), chunks=2)
for backend in ("jax", "pytorch", "tensorflow"):
    print(next(jdl.DataLoader(group, backend, 3, sampler=[5, 0, 5]))["x"], group["x"][:])
"""
    assert python("-c", script) == "[6 1 6] [1 2 3 4 5 6]\n" * 3
