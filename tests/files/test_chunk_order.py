"""Chunk order, and lanes over files."""

import json
import shutil
import tempfile
from pathlib import Path

import datasets
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import jax_dataloader as jdl
from tests.files.written import numbers, write
from tests.support import (
    BACKENDS,
    ROOT,
    assert_same_tree,
    count_calls,
    examples,
    first,
    python,
    saved,
    trained,
)

N = np.arange(3000)


def in_hdf5(folder):
    return {
        "n": h5py.File(folder / "n.h5", "w").create_dataset(
            "n", data=N, chunks=(30,), compression="gzip"
        )
    }


def in_memmap(folder):
    np.save(folder / "n.npy", N)
    return {"n": np.load(folder / "n.npy", mmap_mode="r")}


STORED = {
    "parquet": lambda folder: jdl.FileDataset(write(folder, "parquet", [1000] * 3, 30)),
    "jsonl": lambda folder: jdl.FileDataset(write(folder, "jsonl", [2000] + [25] * 40, 0)),
    "h5py": in_hdf5,
    "zarr": lambda folder: {"n": zarr.create_array(folder / "n.zarr", data=N, chunks=(90,))},
    "memmap": in_memmap,
    "table": lambda _: datasets.Dataset.from_dict({"n": N[::-1]}).select(N[::-1].tolist()),
}


def chunked(dataset, backend="jax", batch_size=50, **options):
    return jdl.DataLoader(dataset, backend, batch_size, shuffle=True, shuffle_buffer=400, **options)


VIEWS = {
    "itself": (lambda d: d, N),
    "split": (
        lambda d: jdl.random_split(d, [0.3, 0.7])[0],
        jdl.random_split(N, [0.3, 0.7])[0].indices,
    ),
    "repeats": (
        lambda d: jdl.Subset(jdl.Subset(d, N[::-1]), [5, 5, 2999, 700]),
        np.array([2994, 2994, 0, 2299]),
    ),
    "concat": (
        lambda d: jdl.ConcatDataset([[{"n": -1}], jdl.as_dataset(d).map(dict)]),
        np.append(-1, N),
    ),
    "map": (lambda d: jdl.as_dataset(d).map(lambda b: {"n": -b["n"]}, batched=True), -N),
}


@pytest.mark.slow
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", STORED)
def test_views_keep_the_chunks(backend, kind, view, tmp_path, recwarn):
    dataset, values = VIEWS[view][0](STORED[kind](tmp_path)), VIEWS[view][1]
    batches = list(chunked(dataset, backend, with_info=True))
    index = np.concatenate([batch.index for batch in batches])
    assert (
        sorted(index) == list(range(len(values)))
        and numbers(b.data for b in batches) == values[index].tolist()
    )
    assert not any("at random" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "h5py", "memmap"])
@pytest.mark.parametrize(("length", "stride"), [(45, 7), (3, 100)])
def test_windows_keep_the_chunks(kind, length, stride, tmp_path):
    stored = jdl.as_dataset(STORED[kind](tmp_path))
    for data in (stored, stored.map(dict)):
        batches = list(
            chunked(jdl.WindowDataset(data, length, stride=stride, by=False), with_info=True)
        )
        index = np.concatenate([batch.index for batch in batches])
        assert sorted(index) == list(range((3000 - length) // stride + 1))
        assert_same_tree(
            np.concatenate([b.data["n"] for b in batches]),
            index[:, None] * stride + np.arange(length),
        )


def test_each_stored_chunk_is_read_once(tmp_path, monkeypatch):
    dataset, reads, read = in_hdf5(tmp_path), [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: reads.append(a[1]) or read(*a))
    list(chunked(dataset))
    assert sorted(reads) == [slice(start, start + 30) for start in range(0, 3000, 30)]


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"fletcher32": True}, {"dtype": ">f8"}, {"chunks": (7, 2)}]
)
@pytest.mark.parametrize("unwritten", [3, 30])
def test_hdf5_filters(options, unwritten, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        options = {
            "dtype": "f4",
            "chunks": (7, 3),
            "compression": "gzip",
            "fillvalue": 5,
            **options,
        }
        file.create_dataset("x", (500, 3), **options)[unwritten:] = (
            N[:1500].reshape(-1, 3)[unwritten:] / 7
        )
    data = h5py.File(tmp_path / "x.h5")["x"]
    for batch in (
        *chunked(data, with_info=True),
        *jdl.DataLoader(data, batch_size=3, with_info=True),
    ):
        assert batch.data.tolist() == data[:][batch.index].tolist() and batch.data.flags.writeable


@pytest.mark.slow
def test_mixed_files_keep_their_passes_and_types(backend, tmp_path):
    pq.write_table(pa.table({"n": np.int8([1, 2, 3])}), tmp_path / "small.parquet")
    small, large = (
        jdl.FileDataset(tmp_path / "small.parquet"),
        STORED["parquet"](tmp_path / "large"),
    )
    batches = first(
        chunked(jdl.MixedDataset([large, small], [15, 1]), backend, 16, with_info=True), 400
    )
    rows, sources = (
        np.array(numbers(b.data for b in batches)),
        np.concatenate([b.source for b in batches]),
    )
    assert (np.sort(rows[sources == 0].reshape(2, -1)) == N).all() and set(rows[sources == 1]) == {
        1,
        2,
        3,
    }
    for both in (jdl.MixedDataset([small, large], [1, 1]), jdl.ConcatDataset([small, large])):
        assert {batch["n"].dtype for batch in first(jdl.DataLoader(both, backend), 4)} == {
            np.dtype(np.int64)
        }


@pytest.mark.slow
@settings(max_examples=examples(80))
@example("parquet", [300, 0, 250] * 4, 200, None, (2, 1, 2), 0.7, "jax", True)
@example("tar", [300, 7] * 5, 1, 500, (4, 4, 2), 0.5, "jax", False)
@given(
    st.sampled_from(["parquet", "jsonl", "stream.arrow", "tar"]),
    st.lists(st.integers(0, 100), min_size=1, max_size=12).filter(sum),
    st.integers(1, 70),
    st.one_of(st.none(), st.integers(1, 170)),
    st.sampled_from([(1, 1, 1), (2, 1, 2), (4, 4, 2), (6, 2, 3), (12, 12, 1)]),
    st.floats(0, 1),
    st.sampled_from(BACKENDS),
    st.booleans(),
)
def test_lanes_over_files(suffix, sizes, chunk, buffer, layout, stop, backend, endless):
    lanes, before, after = layout
    with tempfile.TemporaryDirectory() as folder:
        dataset, total = jdl.FileDataset(write(Path(folder), suffix, sizes, chunk)), sum(sizes)
        options = {"shuffle": buffer is not None, "shuffle_buffer": buffer}
        steps = -(-total // 24) * (2 if endless else 1)

        def shards(count, **more):
            data = dataset.repeat() if endless else dataset
            return [
                jdl.DataLoader(
                    data, backend, 24 // count, num_shards=count, shard_index=i, **options, **more
                )
                for i in range(count)
            ]

        def joined(loaders, count):
            return [
                numbers(step)
                for step in zip(*(trained(each, count) for each in loaders), strict=True)
            ]

        unbroken, stop = joined(shards(1, num_lanes=lanes), steps), int(stop * (steps - 1))
        counts = np.bincount(sum(unbroken, []), minlength=total)
        assert (
            counts.max() - counts.min() <= 1 and counts.min() >= 2
            if endless
            else (counts == 1).all()
        )
        old, new = shards(before, num_lanes=lanes), shards(after)
        assert joined(old, stop) == unbroken[:stop] and all(
            saved(each) == saved(old[0]) for each in old
        )
        for loader in new:
            loader.load_state_dict(saved(old[0]))
        assert joined(new, steps - stop if endless else 999) == unbroken[stop:]


@pytest.mark.parametrize("sizes", [[5000], [70, 33]], ids=["one file", "fewer files than shards"])
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_shards_of_few_files_give_every_row_once(backend, suffix, sizes, tmp_path):
    dataset = jdl.FileDataset(write(tmp_path, suffix, sizes, 5000))
    options = {"batch_size": 16, "shuffle": True, "shuffle_buffer": 200, "num_shards": 4}
    shards = [list(jdl.DataLoader(dataset, backend, shard_index=i, **options)) for i in range(4)]
    assert sorted(numbers(sum(shards, []))) == list(range(sum(sizes)))
    for i, batches in enumerate(shards):
        assert len(batches) == len(shards[0])
        assert_same_tree(batches, list(jdl.DataLoader(dataset, shard_index=i, **options)))


def test_data_may_move_but_not_change(tmp_path):
    loader = chunked(jdl.FileDataset(write(tmp_path / "a", "parquet", [500] * 4, 50)))
    first(batches := iter(loader), 7)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (moved := chunked(jdl.FileDataset(tmp_path / "b"), batch_size=70)).load_state_dict(
        saved(loader), strict=False
    )
    assert numbers(moved) == numbers(batches)
    (tmp_path / "b/00000.parquet").rename(tmp_path / "b/00009.parquet")
    with pytest.raises(ValueError, match="files' names and sizes"):
        chunked(jdl.FileDataset(tmp_path / "b")).load_state_dict(saved(loader))


def test_a_restore_costs_no_more_over_ten_times_the_files(tmp_path):
    opened = []

    def read(path):
        opened.append(path)
        return range(20)

    def cost(count):
        loader = chunked(
            jdl.FileDataset(write(tmp_path / str(count), "jsonl", [1] * count, 0), read=read)
        )
        loader.set_step(len(loader) * 3 // 4)
        opened.clear()
        calls = count_calls(lambda: next(loader))
        loader.close()
        return calls, len(opened)

    few, many = cost(256), cost(2560)
    assert many[0] < 2 * few[0] and many[1] <= 3 * 64


@pytest.mark.slow
def test_memory_follows_the_buffer_and_not_the_row_groups(tmp_path):
    values = np.random.default_rng(0).random(100_000 * 1000, np.float32)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 1000)})
    pq.write_table(
        table, tmp_path / "00.parquet", len(table), use_dictionary=False, compression=None
    )
    for i in range(1, 40):
        (tmp_path / f"{i:02}.parquet").hardlink_to(tmp_path / "00.parquet")
    script = """
import sys, jax_dataloader as jdl
from tests.support import peak_memory
loader = jdl.DataLoader(jdl.FileDataset(sys.argv[1]), batch_size=128, shuffle=True, shuffle_buffer=10_000)
for step, _ in zip(range(3125), loader):
    pass
print(peak_memory() // 10**6)
"""
    few, many = (int(python("-c", script, tmp_path / glob)) for glob in ("0[0-3]*", "*"))
    print(f"Peak memory: {few} MB over 4 row groups of 400 MB, and {many} MB over 40")
    (tmp_path / "00.parquet").write_bytes(b"")
    assert max(few, many) < 700


@pytest.mark.slow
def test_sorted_labels_train_as_well_as_a_full_shuffle(tmp_path):
    digits, rng = load_digits(), np.random.default_rng(0)
    rows = rng.integers(0, 1400, 80_000)
    rows = rows[digits.target[rows].argsort()]
    x, y = (
        np.float32(digits.data[rows] / 16 + rng.normal(0, 0.2, (80_000, 64))),
        digits.target[rows],
    )
    pq.write_table(
        pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), 64), "y": y}),
        tmp_path / "a.parquet",
        1000,
    )

    def accuracy(dataset, seed, shuffle=True):
        weights = np.zeros((64, 10))
        for batch in jdl.DataLoader(dataset, batch_size=128, shuffle=shuffle, generator=seed):
            odds = np.exp(batch["x"] @ weights)
            weights += (
                0.002 * batch["x"].T @ (np.eye(10)[batch["y"]] - odds / odds.sum(1, keepdims=True))
            )
        return ((digits.data[1400:] @ weights).argmax(1) == digits.target[1400:]).mean()

    files = jdl.FileDataset(tmp_path)
    full, chunks = (
        np.mean([accuracy(data, seed) for seed in range(5)]) for data in ({"x": x, "y": y}, files)
    )
    print(f"Full shuffle {full:.1%}, chunk order {chunks:.1%}")
    assert chunks > full - 0.01 and accuracy(files, 0, shuffle=False) < full - 0.2


def new_loaders(folder):
    """The loaders whose orders and states tests/fixtures/state_format_2.json pins."""
    files, documents = STORED["parquet"](folder), [[n] * (n % 5 + 1) for n in range(99)]
    packed = (
        jdl.as_dataset(documents)
        .filter(len)
        .pack(6, 50256, split=True)
        .map(lambda row: {"n": row["inputs"][0]})
    )
    schedule = [(0, [3, 1, 1]), (30, [1, 1, 2])]
    small = jdl.as_dataset({"n": N[:7]}).map(
        lambda row: {"n": row["n"] + 10 * jdl.get_rng().integers(9)}
    )
    return {
        **{
            kind: lambda kind=kind: chunked(
                STORED[kind](Path(tempfile.mkdtemp(dir=folder))), batch_size=6
            )
            for kind in STORED
        },
        "lanes": lambda: chunked(files, batch_size=6, num_lanes=3),
        "mixture": lambda: jdl.DataLoader(
            jdl.MixedDataset([{"n": N}, {"n": -N}, small], schedule),
            batch_size=6,
            shuffle=True,
            num_lanes=2,
        ),
        "chain": lambda: chunked(
            jdl.MixedDataset(
                [files, packed, datasets.Dataset.from_dict({"n": N}).to_iterable_dataset()],
                schedule,
            ),
            batch_size=6,
        ),
    }


def test_orders_and_states_of_format_2(tmp_path):
    fixture = json.loads((ROOT / "tests/fixtures/state_format_2.json").read_text())
    for name, make in new_loaders(tmp_path).items():
        assert numbers(first(make(), 8)) == fixture[name]["rows"], name
        (loader := make()).load_state_dict(fixture[name]["state"])
        assert numbers(first(loader, 5)) == fixture[name]["rows"][18:], name
