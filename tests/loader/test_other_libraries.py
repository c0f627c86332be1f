"""Where the loader meets JAX's settings, other libraries' data, hosts and interrupts."""

import os
import signal
import sys
import warnings
from contextlib import ExitStack

import datasets
import h5py
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from flax.core import FrozenDict
from jax.sharding import NamedSharding, PartitionSpec

import jax_dataloader as jdl
from tests.support import Items, Rows, assert_same_tree, first, rows_of, saved, whole

PROCESS = {"num_workers": 1, "worker_type": "process"}


@pytest.mark.parametrize("options", [{}, {"pad_batches": True}])
def test_columns_on_the_device_keep_their_keys(backend, options):
    columns = {"y": np.arange(4, dtype=np.int32), "x": np.full((4, 2), 0.5, np.float32)}
    there = FrozenDict({name: jax.device_put(column) for name, column in columns.items()})
    batch = next(jdl.DataLoader(there, backend, 4, device="cpu", **options))
    batch = batch.data if options else batch
    assert_same_tree({name: np.asarray(batch[name]) for name in columns}, columns)


MESH = jax.make_mesh((2,), ("data",))
SETTINGS = {
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
    "set_mesh": lambda: jax.set_mesh(MESH),
    "none": ExitStack,
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_placing_under_jax_settings(setting, resident, sharded):
    device = NamedSharding(MESH, PartitionSpec("data")) if sharded else jax.devices()[3]
    data = np.where(np.arange(300) % 7, np.arange(300), np.nan).astype(np.float32)
    dataset = jax.device_put(data, device) if resident else data
    with SETTINGS[setting]():
        batches = list(jdl.DataLoader(dataset, batch_size=2, device=device))
    assert {batch.sharding for batch in batches} == {jax.device_put(data[:2], device).sharding}
    assert_same_tree(np.concatenate(jax.device_get(batches)), data)


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"device": "cpu", "with_info": True}])
@pytest.mark.parametrize("calls", [1, 4, 30])
def test_ctrl_c_never_ends_an_epoch_in_silence(backend, options, calls):
    loader = jdl.DataLoader(np.arange(4000), backend, 2, **options)
    seen, left = first(batches := iter(loader), 64), [calls]

    def interrupt(frame, event, _):
        inside = "jax_dataloader" in frame.f_code.co_filename and frame.f_code.co_name[:2] != "__"
        left[0] -= event == "call" and inside
        if not left[0]:
            sys.setprofile(None)
            signal.default_int_handler(signal.SIGINT, frame)

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        seen.extend(batches)
    with pytest.raises(RuntimeError, match="can't go on after KeyboardInterrupt"):
        next(batches)
    loader.load_state_dict(saved(loader))
    rows = [
        getattr(batch, "label", 0) is None and batch.data.tolist() or batch.tolist()
        for batch in [*seen, *loader]
    ]
    assert sum(rows, []) == list(range(4000))


def test_processes_see_an_edit_deep_in_the_data_and_are_otherwise_left_alone(tmp_path):
    rows, log = [[n] for n in range(1000)], tmp_path / "log"
    with jdl.DataLoader(
        rows, batch_size=1000, worker_init_fn=lambda _: os.system(f"echo >> {log}"), **PROCESS
    ) as loader:
        assert [next(iter(loader))[37, 0] for _ in range(3)] == [37] * 3
        assert log.read_text() == "\n"
        rows[37][0] = -1
        assert next(iter(loader))[37, 0] == -1


@pytest.mark.start_method("loky")  # a forked one would have torch from the start
def test_torchs_worker_info_in_processes_of_the_jax_backend():
    import torch

    def seed(_, info=torch.utils.data.get_worker_info):
        return info().seed - info().id  # as in torch, one base for each epoch

    with jdl.DataLoader(Rows(2, seed), num_workers=2, worker_type="process") as loader:
        bases = [{int(batch[0]) for batch in loader} for _ in range(2)]
    assert list(map(len, bases)) == [1, 1] and bases[0] != bases[1]


def test_an_exception_group_from_processes():
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(a + b)

    def fail(_):
        raise ExceptionGroup("both", [KeyError("k"), Odd(1, 2)])

    with pytest.raises(ExceptionGroup, match="both") as caught:
        whole(Rows(1, fail), **PROCESS)
    assert [(type(e), e.args) for e in caught.value.exceptions] == [(KeyError, ("k",)), (Odd, (3,))]


def hosts(dataset, count, size, **options):
    return [
        jdl.DataLoader(dataset, batch_size=size, num_shards=count, shard_index=i, **options)
        for i in range(count)
    ]


def test_lanes_whose_parts_are_filtered_out_do_not_fall_into_step():
    dataset = jdl.as_dataset(np.arange(8000)).filter(lambda x: x < 4000, batched=True).repeat()
    loaders = hosts(dataset, 8, 50)
    seen = np.array([first(loader, 2) for loader in loaders])
    for loader, other in zip(loaders, hosts(dataset, 8, 50)):
        other.load_state_dict(saved(loader))
        assert rows_of(first(other, 30)) == rows_of(first(loader, 30))
    assert len(np.unique(seen)) == seen.size and seen[:4, 0, 0].tolist() == [0, 1000, 2000, 3000]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size, lanes", [(2, 4), (4, 8), (3, 6)])
@pytest.mark.parametrize("stream", [False, True])
def test_fewer_rows_than_lanes(shuffle, size, lanes, stream):
    dataset = jdl.as_dataset(Items(size) if stream else np.arange(size)).filter(lambda x: x == 1)
    for loader in hosts(dataset.repeat(), lanes, 2, shuffle=shuffle):
        assert rows_of(first(loader, 2)) == [[1, 1]] * 2


def test_other_libraries_columns(backend):
    columns = pa.chunked_array([[1, 2], [3]]), pa.array(["a", "b", "c"])
    assert_same_tree(whole(columns, backend), (np.array([1, 2, 3]), ["a", "b", "c"]))
    things = [{1}, {2}]
    frame = pl.DataFrame({"n": [1, 2], "thing": pl.Series(things, dtype=pl.Object)})
    assert_same_tree(whole(frame, backend), {"n": np.array([1, 2]), "thing": things})
    assert whole((frame["thing"],), backend) == (things,)
    table = datasets.Dataset.from_dict({"n": [5, 6, 7]}).data
    indices = datasets.table.InMemoryTable(pa.table({"indices": np.uint32([2, 0, 1, 0])}))
    assert whole(datasets.Dataset(table, indices_table=indices), backend)["n"].tolist() == [
        7,
        5,
        6,
        5,
    ]


@pytest.mark.parametrize("name", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", ["matrix", "array"])
def test_every_sparse_format(name, kind):
    dense = np.arange(6.0).reshape(3, 2)
    sparse = getattr(scipy.sparse, f"{name}_{kind}")(dense)
    assert_same_tree(whole(sparse), dense)
    assert_same_tree(whole({"x": sparse, "y": dense}), {"x": dense, "y": dense})


LARGE = 2**53 + 1  # float64 would round it


def test_pandas_keeps_whole_numbers_beside_a_null():
    def rows(series):
        return whole(pd.DataFrame({"c": series}), collate_fn=jdl.on_samples(list))

    categories = pd.Series(pd.Categorical([LARGE, None], categories=[LARGE]))
    assert whole(categories) == [LARGE, None]
    for values in ([[LARGE, None], [1, 2]], [{"a": LARGE}, {"a": None}]):
        series = pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values)))
        assert rows(series) == [{"c": value} for value in values]
        assert str(LARGE) in repr(whole(series))


@pytest.mark.parametrize("values", [np.float32([0.1, 0]), np.uint8([3, 0]), np.uint64([2**63, 0])])
def test_categorical_and_sparse_columns_keep_their_dtype(values):
    for column in (pd.Categorical(values), pd.arrays.SparseArray(values, fill_value=0)):
        batches = list(jdl.DataLoader(pd.DataFrame({"c": column})))
        assert_same_tree(batches, [{"c": values[:1]}, {"c": values[1:]}])


@pytest.mark.parametrize("make", [lambda: pd.Series([0, 1]), lambda: pl.Series([0, 1])])
def test_a_series_that_is_changed_between_epochs(make):
    series = make()
    view = series[:]  # so that a change must copy
    loader = jdl.DataLoader({"y": series}, batch_size=2)
    assert [batch["y"].tolist() for batch in loader] == [list(view)]
    series[0] = 9
    assert [batch["y"].tolist() for batch in loader] == [[9, 1]]


def test_torchs_subset_follows_its_indices():
    torch = pytest.importorskip("torch")
    for indices in (np.arange(2), torch.arange(2)):
        loader = jdl.DataLoader(torch.utils.data.Subset(np.arange(8), indices), batch_size=2)
        assert rows_of(loader) == [[0, 1]]
        indices[0] = 7
        assert rows_of(loader) == [[7, 1]]
    series = pd.Series([10, 11, 12], index=[2, 1, 0])
    with pytest.raises(ValueError, match="labels or positions"):
        whole(torch.utils.data.Subset(series, [0, 1]))
    assert whole(series.loc[[0, 1]]).tolist() == [12, 11]
    assert whole(torch.utils.data.Subset(series.set_axis([5, 6, 7]), [0, 1])).tolist() == [10, 11]


def test_an_array_subclass_is_read_by_its_own_indexing():
    class Scaled(np.ndarray):
        def __getitem__(self, index):
            return np.asarray(self)[index] / 255

    scaled = np.full((2, 3), 255, np.uint8).view(Scaled)
    assert_same_tree(whole(scaled), np.ones((2, 3)))
    assert_same_tree(whole(jdl.ArrayDataset(scaled, asnumpy=False)), (np.ones((2, 3)),))
    torch = pytest.importorskip("torch")

    class Doubled(torch.Tensor):
        def __getitem__(self, index):
            return self.as_subclass(torch.Tensor)[index] * 2

    doubled = torch.utils.data.TensorDataset(torch.ones(2, 1).as_subclass(Doubled))
    assert_same_tree(whole(doubled), (np.float32([[2], [2]]),))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 1, 3, 2)])
def test_arrows_tensors_through_a_map(axes):
    values = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4).transpose(axes)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    mapped = jdl.as_dataset(pa.table({"c": tensors})).map(dict)
    assert_same_tree(whole(mapped), {"c": values})


def test_grains_filter_leaves_no_gaps():
    grain = pytest.importorskip("grain")
    even = grain.MapDataset.range(6).filter(lambda n: n % 2 == 0)
    with pytest.raises(ValueError, match="no row 1.*to_iter_dataset"):
        whole(even, on_error="skip")
    assert whole(even.to_iter_dataset()).tolist() == list(even)


def test_a_sampler_reads_columns_alike_with_no_batch_size(tmp_path):
    dense = np.arange(6).reshape(3, 2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("x", data=dense)
        for column in (stored, scipy.sparse.csr_matrix(dense), scipy.sparse.coo_matrix(dense)):
            loader = jdl.DataLoader(column, batch_size=None, sampler=[[2, 0]])
            assert rows_of(loader) == [[[4, 5], [0, 1]]]
    series = pd.Series([10, 11, 12], index=[2, 1, 0])
    assert list(jdl.DataLoader(series, batch_size=None, sampler=[0, 1])) == [10, 11]


def test_a_built_in_sampler_with_another_iteration():
    class Even(jdl.WeightedSampler):
        def __iter__(self):
            return (row for row in super().__iter__() if row % 2 == 0)

    class Holding:
        def __iter__(self):
            return iter(Even(np.ones(4), replacement=False))

    with pytest.raises(TypeError, match="Even overrides __iter__"):
        jdl.DataLoader(np.arange(4), sampler=Even(np.ones(4)))
    assert sorted(whole(np.arange(4), sampler=Holding())) == [0, 2]


def test_padding_lists_of_arrays(backend):
    samples = [{"turns": [np.int8([1, 2]), np.int8([3])]}, {"turns": [np.int8([4]), np.int8([5])]}]
    expected = np.int8([[[1, 2], [3, 0]], [[4, 0], [5, 0]], [[6, 0], [0, 0]]])
    for some in (samples, [*samples, {"turns": [np.int8([6])]}]):
        batch = whole(some, backend, collate_fn=jdl.PadCollate())
        assert_same_tree(batch, {"turns": expected[: len(some)]})


@pytest.mark.parametrize("endless", [False, True])
def test_skipping_keeps_batches_full(backend, endless):
    patchy = jdl.as_dataset(np.arange(12)).map(lambda n: n + 0 // int(n not in (1, 4, 5, 6, 7)))
    dataset = patchy.repeat() if endless else patchy
    options = {"on_error": "skip", "drop_last": not endless}
    with pytest.warns(UserWarning, match="copy of another row.*with_info=True"):
        assert_same_tree(
            first(jdl.DataLoader(dataset, backend, 4, **options), 2),
            [np.array([0, 2, 3, 0]), np.arange(8, 12)],
        )
    with warnings.catch_warnings(action="ignore"):
        batch = next(jdl.DataLoader(dataset, backend, 4, with_info=True, microbatches=2, **options))
        assert batch.mask.tolist() == [[True, True], [True, False]] and batch.data.shape == (2, 2)
        assert batch.index.tolist() == [[0, 2], [3, -1]]
        lost = next(hosts(patchy, 3, 4, on_error="skip", drop_last=True, with_info=True)[1])
        assert lost.data.tolist() == [0] * 4 and not lost.mask.any()


@pytest.mark.parametrize(
    "fields, options, message",
    [
        ({"prompt_length": 3}, {"mask_prompt": True, "truncate": True}, "no target left"),
        ({"mask": [0] * 4}, {"loss_mask": "mask", "truncate": True}, "no target left"),
        ({"attention_mask": [1] * 4}, {"split": True}, None),
    ],
)
def test_one_warning_of_lost_targets(fields, options, message):
    learnt = {"prompt_length": 1, "mask": [1] * 4, "attention_mask": [1] * 4}
    documents = [{"input_ids": [1, 2, 3, 4], **fields}] * 200
    documents[-1] = documents[-1] | {name: learnt[name] for name in fields}  # or it is an error
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(jdl.as_dataset(documents).pack(2, 9, **options))
    assert [message in str(each.message) for each in caught] == [True] * bool(message)


def test_a_larger_batch_on_a_mixture_that_packs(backend):
    documents = jdl.as_dataset([[n] * (n % 5 + 1) for n in range(300)])
    mixture = jdl.MixedDataset(
        [documents.pack(8, 50256), documents.pack(8, 50256, split=True)], [2, 1]
    )
    small, large = (jdl.DataLoader(mixture, backend, size, shuffle=True) for size in (8, 12))
    first(small, 2)
    large.load_state_dict(saved(small), strict=False)
    ours, theirs = (
        np.concatenate([b["inputs"] for b in first(*each)]) for each in ((large, 6), (small, 9))
    )
    assert_same_tree(ours, theirs)


def test_errors_that_list_what_there_is():
    for dataset in (pa.table({"text": ["a"], "labels": [[1]]}), [{"text": "a", "labels": [1]}]):
        with pytest.raises(ValueError, match=r"no field 'input_ids'.*\['text', 'labels'\]"):
            list(jdl.as_dataset(dataset).pack(4, 50256))


def test_a_key_under_another_default_implementation():
    expected = jax.random.uniform(jdl.Generator(7).jax_generator())
    with jax.default_prng_impl("rbg"):
        key = jdl.Generator(7).jax_generator()
        assert jax.random.uniform(key) == expected and jdl.Generator(key).seed() == 7


def test_tf_data_at_its_edges(backend):
    tf = pytest.importorskip("tensorflow")
    words = [[[b"a"], [b"b", b"c"]], [[b"d", b"e"], [b"f"]]]
    ragged = tf.data.Dataset.from_tensor_slices({"words": tf.ragged.constant(words)})
    assert whole(ragged, backend) == {"words": words}
    episodes = tf.data.Dataset.range(1, 3).map(lambda n: {"steps": tf.data.Dataset.range(n)})
    unpacked = jdl.as_dataset(episodes).map(lambda row: list(row["steps"].as_numpy_iterator()))
    assert whole(unpacked, backend, collate_fn=jdl.PadCollate(-1)).tolist() == [[0, -1], [0, 1]]
    with pytest.raises(TypeError, match=r"splits \['train', 'test'\]"):
        jdl.DataLoader({"train": ragged, "test": ragged}, backend)
    numbers, shards = tf.data.Dataset.range(9), {"num_shards": 2, "shard_index": 0}
    with pytest.raises(ValueError, match="another order on each host"):
        jdl.DataLoader(numbers.shuffle(9).map(abs), backend, **shards)
    with warnings.catch_warnings(action="error"):
        jdl.DataLoader(numbers.shuffle(9, seed=0), backend, **shards)


def test_big_endian_numbers_come_in_the_machines_order(backend, tmp_path):
    rows = np.arange(12, dtype="f4").reshape(6, 2)
    big = rows.astype(">f4")
    np.save(tmp_path / "x.npy", big)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=big, chunks=(2, 2), compression="gzip")
    with h5py.File(tmp_path / "x.h5") as file:
        joined = jdl.ConcatDataset([big[:2], big[2:]])
        for data in (
            big,
            np.asfortranarray(big),
            joined,
            jdl.FileDataset(tmp_path / "x.npy"),
            file["x"],
        ):
            assert_same_tree(whole(data, backend), rows)
        assert whole(file["x"], backend, shuffle=True, shuffle_buffer=4).dtype == rows.dtype
    assert_same_tree(whole({"x": big, "text": list("abcdef")}, backend)["x"], rows)
    assert_same_tree(whole([big[0]], backend), rows[:1])
    padded = whole([big[1], big[2, :1]], backend, collate_fn=jdl.PadCollate())
    assert_same_tree(padded, np.float32([[2, 3], [4, 0]]))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_the_fields_of_big_endian_records_reach_a_compiled_step(shape, tmp_path):
    table = np.zeros(6, [("flux", ">f4", shape)])  # as in a FITS file
    table["flux"].T[...] = np.arange(6)
    flux = table["flux"].astype("f4")
    step = jax.jit(lambda x: x + 1)
    step(flux)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = table
        joined = jdl.ConcatDataset([table[:2], table[2:]])
        for data in table, joined, file["x"], Rows(6, table.__getitem__):
            batch = whole(data)["flux"]
            assert batch.dtype == flux.dtype
            np.testing.assert_array_equal(step(batch), flux + 1)


def test_polars_128_bit_integers_are_named():
    frame = pl.DataFrame({"a": [1], "b": pl.Series([2], dtype=pl.Int128)})
    for data in frame, {"b": frame["b"]}:
        with pytest.raises(ValueError, match=r"\['b'\] hold 128-bit"):
            whole(data)
    assert whole(frame.cast({"b": pl.Int64}))["b"].tolist() == [2]


@pytest.mark.parametrize("join", [jdl.ConcatDataset, lambda parts: jdl.MixedDataset(parts, [1, 1])])
def test_xarray_axes_in_another_order(join):
    import xarray as xr

    grid = np.arange(4).reshape(1, 2, 2)
    data = xr.Dataset({"v": (("time", "lat", "lon"), grid)}, {"lat": [10, 20]})
    flipped = data.isel(lat=[1, 0])
    for other, advice in (flipped, "sortby"), (data.transpose("time", "lon", "lat"), "transpose"):
        with pytest.raises(ValueError, match=advice):
            jdl.DataLoader(join([data, other]))
        for view in (
            lambda part: jdl.WindowDataset(part, 1),
            lambda part: jdl.WindowDataset(part, offsets={"v": [0, 1]}),
            lambda part: jdl.ConcatDataset([part, part]),
        ):
            with pytest.raises(ValueError, match=advice):
                jdl.DataLoader(join([view(data), view(other)]))
        bare = [{name: each[name].variable for name in each} for each in (data, other)]
        (batch,) = first(jdl.DataLoader(join(bare), batch_size=2), 1)
        assert sorted(batch["v"].tolist()) == sorted(grid.tolist() + other.v.values.tolist())
    for other in flipped.sortby("lat"), data.assign_coords(lat=[40, 30]), data.rename(lat="y"):
        (batch,) = first(jdl.DataLoader(join([data, other]), batch_size=2), 1)
        assert_same_tree(batch["v"], np.concatenate([grid, grid]))
