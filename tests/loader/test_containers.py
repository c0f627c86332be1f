"""Other libraries' containers are read rightly, or refused by name."""

import datasets
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import xarray as xr
import zarr
from PIL import Image

import jax_dataloader as jdl
from tests.support import Rows, assert_same_tree, count_calls, noisy, rows_of, whole

X = np.arange(24, dtype=np.float32).reshape(12, 2)
PICKS = [7, 0, 7, 11, 3]
WORDS = [["a", "b"], ["c", "d"], ["e", "f"]]


def test_tuples_of_columns(backend):
    table = datasets.Dataset.from_dict({"x": np.float32([1, 2, 3]), "y": ["a", "b", "c"]})
    assert_same_tree(whole((table["x"], table["y"]), backend), (np.float32([1, 2, 3]), list("abc")))
    assert_same_tree(whole((X, range(12)), backend), (X, np.arange(12)))
    assert_same_tree(whole((X, pa.table({"n": range(12)})), backend), (X, {"n": np.arange(12)}))
    assert_same_tree(whole(((X[0], 1), (X[1], 2)), backend), (X[:2], np.array([1, 2])))


def test_polars(backend):
    frame = pl.DataFrame({"id": [2**53 + 1, 1], "w": np.float32([1, 2]), "s": ["a", None]})
    expected = {"id": np.array([2**53 + 1, 1]), "w": np.float32([1, 2]), "s": ["a", None]}
    assert_same_tree(whole(frame, backend), expected)
    assert_same_tree(whole((frame, frame["w"]), backend), (expected, expected["w"]))


def test_what_is_not_understood_is_refused_by_name(backend):
    class Frame(Rows):
        columns = dtypes = ()

    crossed = xr.Dataset({"a": (("t", "k"), np.ones((2, 2))), "b": (("k", "t"), np.ones((2, 2)))})
    for dataset, message in [
        (Frame(3), "Frame can't be read by rows"),
        (pl.LazyFrame({"a": [1]}), "LazyFrame"),
        (crossed, "xarray.Dataset must share their first dimension"),
        (xr.DataTree(), "DataTree"),
        ((X, tuple("abcdefghijkl")), "field '1.0'.*str"),
        ((jdl.ArrayDataset(X), jdl.ArrayDataset(X)), "ArrayDataset.*ConcatDataset"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jdl.DataLoader(dataset, backend)


def test_lists_in_a_column_keep_their_rows_first(backend):
    table = datasets.Dataset.from_dict({"w": WORDS})
    transformed = table.with_transform(dict)
    for dataset in (
        table,
        transformed,
        pd.DataFrame({"w": WORDS}),
        {"w": WORDS},
        jdl.ConcatDataset([table.select([0]), transformed.select([1]), {"w": WORDS[2:]}]),
        torch.utils.data.Subset(transformed, range(3)),
    ):
        assert whole(dataset, backend) == {"w": WORDS}
    images = [[Image.new("L", (1, 1), 10 * row + i) for i in range(2)] for row in range(3)]
    features = datasets.Features(i=datasets.List(datasets.Image()))
    batch = whole(datasets.Dataset.from_dict({"i": images}, features), backend)
    assert np.squeeze(batch["i"]).tolist() == [[0, 1], [10, 11], [20, 21]]


def test_concatenated_tables_have_one_type_in_every_batch(backend):
    ints = pa.table({"x": np.int32([1, 2]), "r": [[1, 2], [3, 4]], "n": [1, 2]})
    floats = pa.table({"x": np.float32([0.5, 4]), "r": [[1], [2, 3]], "n": [None, 3]})
    batches = list(jdl.DataLoader(jdl.ConcatDataset([ints, floats]), backend, 2))
    rows = [np.array([1, 2]), np.array([3, 4])]
    assert_same_tree(batches[0], {"x": np.array([1.0, 2]), "r": rows, "n": [1, 2]})
    assert batches[1]["x"].dtype == np.float64
    with pytest.raises(ValueError, match="field 'x'.*exactly"):
        whole(jdl.ConcatDataset([{"x": np.array([2**53 + 1])}, {"x": np.ones(1)}]), backend)


def test_dictionary_columns(backend):
    chunks = [pa.array(np.float32(v)).dictionary_encode() for v in ([5, 6, 5], [6, 7])]
    batch = whole(pa.table({"x": pa.chunked_array(chunks)}), backend, sampler=[4, 0, 3, 2])
    assert_same_tree(batch, {"x": np.float32([7, 5, 6, 5])})


def in_hdf5(folder):
    file = h5py.File(folder / "data.h5", "w")
    file.create_dataset("x", data=X, chunks=(4, 2), compression="gzip")
    return file


def in_zarr(folder):
    group = zarr.open_group(folder / "data.zarr", mode="w")
    group.create_array("x", data=X, chunks=(4, 2))
    return group


def in_xarray(folder):
    xr.Dataset({"x": (("row", "k"), X)}).to_zarr(folder / "data.zarr", consolidated=False)
    return xr.open_zarr(folder / "data.zarr", chunks=None, consolidated=False)


LAZY = {
    "h5py": in_hdf5,
    "zarr": in_zarr,
    "xarray": in_xarray,
    "csr": lambda _: {"x": scipy.sparse.csr_matrix(X)},
    "coo": lambda _: {"x": scipy.sparse.coo_array(X)},
    "polars": lambda _: pl.DataFrame({"x": X}),
}


@pytest.mark.parametrize("kind", LAZY)
def test_lazy_columns(backend, kind, tmp_path):
    group = LAZY[kind](tmp_path)
    assert_same_tree(whole(group, backend, sampler=PICKS), {"x": X[PICKS]})
    assert_same_tree(whole(group["x"], backend, sampler=PICKS), X[PICKS])
    pair = jdl.ArrayDataset(group["x"], np.arange(12), asnumpy=False)
    assert_same_tree(whole(pair, backend, sampler=PICKS), (X[PICKS], np.array(PICKS)))
    samples = whole(group, backend, sampler=PICKS, collate_fn=jdl.on_samples(list))
    assert [np.asarray(sample["x"]).tolist() for sample in samples] == X[PICKS].tolist()


@pytest.mark.parametrize("kind", LAZY)
def test_lazy_columns_in_processes(kind, tmp_path):
    workers = {"num_workers": 1, "worker_type": "process"}
    assert_same_tree(whole(LAZY[kind](tmp_path), sampler=PICKS, **workers), {"x": X[PICKS]})


def test_a_stored_column_is_read_once_for_each_batch(tmp_path, monkeypatch):
    file, reads, read = in_hdf5(tmp_path), [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: reads.append(a[1]) or read(*a))
    list(jdl.DataLoader(file, batch_size=6, shuffle=True))
    assert len(reads) == 2

    class Scaled(h5py.Dataset):
        def __getitem__(self, i):
            return (row := super().__getitem__(i)) / row.max()

    assert whole({"x": Scaled(file["x"].id)})["x"].max(1).tolist() == [1] * 12


ARRAYS = np.zeros((512, 4), np.float32)
TABLE = datasets.Dataset.from_dict({"x": ARRAYS})
FAST = {
    "arrays": lambda: (ARRAYS, ARRAYS),
    "table": lambda: TABLE,
    "subset": lambda: jdl.Subset(TABLE, range(512)),
    "torch subset": lambda: torch.utils.data.Subset(TABLE, range(512)),
    "nested torch subsets": lambda: torch.utils.data.Subset(
        torch.utils.data.Subset(jdl.ArrayDataset(ARRAYS), range(512)), range(512)
    ),
    "concat": lambda: jdl.ConcatDataset([ARRAYS[:200], ARRAYS[200:]]),
    "concat of kinds": lambda: jdl.ConcatDataset([TABLE, {"x": ARRAYS}]),
    "batched map": lambda: jdl.as_dataset(TABLE).map(dict, batched=True),
    "windows": lambda: jdl.WindowDataset(TABLE, 2),
    "mixture": lambda: jdl.MixedDataset([TABLE, {"x": ARRAYS}], [1, 1]),
    "table stream": TABLE.to_iterable_dataset,
}


@pytest.mark.parametrize("kind", FAST)
def test_no_python_runs_for_each_row(backend, kind):
    def calls(size):
        batches = iter(jdl.DataLoader(FAST[kind](), backend, size, shuffle="stream" not in kind))
        return (
            count_calls(lambda: next(batches))
            if "stream" not in kind
            else next(batches) and count_calls(lambda: next(batches))
        )

    calls(2)
    assert calls(250) - calls(20) < 200


def test_arrays_take_the_shortcut():
    batches = iter(jdl.DataLoader((ARRAYS, ARRAYS), batch_size=2, shuffle=True))
    next(batches)
    assert count_calls(lambda: next(batches)) <= 9


class Getitems(Rows):
    calls = 0

    def __getitems__(self, rows):
        self.calls += 1
        return [self.fn(i) for i in rows]


def test_a_concatenation_keeps_the_draws_of_single_rows(backend):
    class Batched(Rows, jdl.Dataset):
        batched = True

    quiet, batched = Getitems(8), Batched(4, lambda rows: (rows, jdl.get_rng().random(len(rows))))
    assert (
        whole(jdl.ConcatDataset([quiet]), backend).tolist() == list(range(8)) and quiet.calls == 1
    )
    expected = whole(Rows(12, noisy), shuffle=True)[1]
    parts = jdl.ConcatDataset([Rows(4, noisy), Getitems(4, noisy), batched])
    assert_same_tree(whole(parts, backend, shuffle=True)[1], expected)
    assert whole(jdl.ConcatDataset([X, X]), backend, collate_fn=type) is list


def test_packing_a_dataset_that_draws(backend):
    packed = jdl.PackedDataset(Rows(6, lambda i: jdl.get_rng().integers(9, size=3)), 6, 50256)
    rows = [b["inputs"] for b in jdl.DataLoader(packed, backend, 1)]
    assert_same_tree(np.concatenate(rows), whole(packed)["inputs"])
    assert len(set(map(str, rows))) == 3


def test_the_next_epoch_follows_the_dataset(backend):
    for workers in ({}, {"num_workers": 1, "worker_type": "thread"}):
        check_changes(backend, workers)


@pytest.mark.parametrize("backend", ["jax", "pytorch"])
def test_the_next_epoch_follows_the_dataset_in_processes(backend):
    check_changes(backend, {"num_workers": 1, "worker_type": "process"})


def check_changes(backend, workers):
    grows, table = [0, 1], datasets.Dataset.from_dict({"a": [5, 6]})
    ours, theirs = jdl.Subset(np.arange(9), [2]), torch.utils.data.Subset(np.arange(9), [3])
    column = jdl.as_dataset(table).map(lambda batch: batch["a"], batched=True)
    dataset = jdl.ConcatDataset([grows, ours, theirs, column])
    with jdl.DataLoader(dataset, backend, 4, **workers) as loader:
        assert rows_of(loader) == [[0, 1, 2, 3], [5, 6]]
        grows += [7, 7, 7]
        assert len(loader) == 3 and rows_of(loader) == [[0, 1, 7, 7], [7, 2, 3, 5], [6]]
        ours.indices = [8]
        assert rows_of(loader)[1] == [7, 8, 3, 5]
        theirs.indices[0] = 4
        assert rows_of(loader)[1] == [7, 8, 4, 5]
        table.set_transform(lambda batch: {"a": [-a for a in batch["a"]]})
        assert rows_of(loader)[2] == [-6]


def test_a_data_frame_that_changes():
    frame = pd.DataFrame({"a": [1, 2]})
    loader = jdl.DataLoader(frame, batch_size=2)
    frame["a"], frame["b"] = frame["a"] * 2, 0.5
    assert_same_tree(next(loader), {"a": np.array([2, 4]), "b": np.array([0.5, 0.5])})
