"""take, skip, slices, select_columns, flat_map, and what a chain says of itself."""

import itertools
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import (
    BACKENDS,
    Items,
    Rows,
    assert_same_tree,
    first,
    notes,
    rows_of,
    saved,
    trained,
    whole,
)


class Squares(jdl.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, i):
        return i * i


def test_take_skip_and_slices_of_indexed_data(backend):
    data = Squares().map(abs)
    for subset, rows in [
        (Squares().take(3), [0, 1, 4]),
        (data.skip(8), [64, 81]),
        (data[2:8:3], [4, 25]),
        (data[::-4], [81, 25, 1]),
        (data.skip(9).take(5), [81]),
    ]:
        assert isinstance(subset, jdl.Subset) and isinstance(subset, jdl.Dataset)
        assert whole(subset, backend).tolist() == rows
    assert len(data.skip(99)) == 0
    assert jdl.as_dataset(range(10**12)).skip(5)[10**11] == 10**11 + 5


def test_take_of_a_stream_is_the_same_rows_in_every_epoch(backend):
    odd = jdl.as_dataset(np.arange(500)).filter(lambda n: n % 2)
    loader = jdl.DataLoader(odd[:100], backend, 100, shuffle=True)
    (one,), (two,) = rows_of(loader), rows_of(loader)
    assert one != two and sorted(one) == sorted(two) == list(range(1, 200, 2))
    assert list(jdl.as_dataset(itertools.count()).take(3)) == [0, 1, 2]
    assert len(jdl.DataLoader(odd.repeat().take(1000), batch_size=100)) == 10


COLUMNS = {
    "a": np.arange(4),
    "text": list("wxyz"),
    "meta": [{"b": i / 2, "c": 1} for i in range(4)],
}


@pytest.mark.parametrize("kind", ["dict", "table", "files", "samples", "stream", "filtered"])
@pytest.mark.parametrize("collate", [None, jdl.on_samples(jdl.default_collate)])
def test_select_columns(kind, collate, backend, tmp_path):
    table = pa.table(COLUMNS)
    pq.write_table(table, tmp_path / "a.parquet")
    data = {
        "dict": lambda: {**COLUMNS, "meta": {"b": np.arange(4) / 2}},
        "table": lambda: datasets.Dataset(table),
        "files": lambda: jdl.FileDataset(tmp_path),
        "samples": table.to_pylist,
        "stream": lambda: Items(4, table.to_pylist().__getitem__),
        "filtered": lambda: jdl.FileDataset(tmp_path).filter(len),
    }[kind]()
    data = jdl.as_dataset(data)
    expected = {"meta": {"b": np.arange(4) / 2}, "text": list("wxyz"), "x": np.arange(4)}
    selected = data.select_columns(["meta.b", "text"], x=("nope", "a"))
    assert_same_tree(whole(selected, backend, collate_fn=collate), expected)
    assert_same_tree(
        whole(data.select_columns(y="a"), backend, collate_fn=collate), {"y": np.arange(4)}
    )
    with pytest.raises(ValueError, match="no field 'nope'.*'text'"):
        whole(data.select_columns("nope"), backend, collate_fn=collate)


def test_the_first_field_that_a_row_has():
    rows = [{"jpg": b"j", "png": None}, {"jpg": None, "png": b"p"}]
    for data in (rows, pa.Table.from_pylist(rows), [{"jpg": b"j"}, {"png": b"p"}]):
        assert whole(jdl.as_dataset(data).select_columns(image=("jpg", "png"))) == {
            "image": [b"j", b"p"]
        }


def test_columns_that_arent_selected_arent_decoded(tmp_path):
    pq.write_table(
        pa.table({"big": ["x" * 99] * 50, "n": range(50)}), path := tmp_path / "a.parquet"
    )
    column = pq.read_metadata(path).row_group(0).column(0)
    data = bytearray(path.read_bytes())
    data[4 : 4 + column.total_compressed_size] = b"\xff" * column.total_compressed_size
    path.write_bytes(data)
    dataset = jdl.FileDataset(path).skip(1).select_columns(m="n")
    assert sorted(whole(dataset, shuffle=True)["m"]) == list(range(1, 50))
    never = jdl.as_dataset({"a": [1], "b": [2]}).map(lambda _: 1 / 0, field="a")
    assert whole(never.select_columns("b"))["b"].tolist() == [2]


def test_selecting_changes_no_draw():
    data = jdl.as_dataset({"a": np.zeros(5), "b": np.zeros(5)})

    def noise(_):
        return jdl.get_rng().random()

    assert_same_tree(
        *(whole(d.map(noise, field="a"))["a"] for d in (data, data.select_columns("a")))
    )


def copies(n):
    for k in range(n % 5):
        yield 100 * int(n) + k + jdl.get_rng().random() / 2


STEPS = {
    "flat_map": lambda data: data.flat_map(copies),
    "together": lambda data: data.flat_map(copies, together=True),
    "filter": lambda data: data.filter(lambda n: int(n) % 3),
    "select": lambda data: (
        data.map(lambda n: {"n": n, "x": 0}).select_columns(m="n").map(lambda r: r["m"])
    ),
    "take": lambda data: data.take(70),
}


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3, unique=True),
    st.booleans(),
    st.booleans(),
    st.sampled_from(BACKENDS),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 2, 4]),
    st.integers(1, 12),
)
def test_steps_together(names, endless, shuffle, backend, before, after, stop):
    """The same global batches on any backend, workers and hosts, across a restore."""
    dataset = jdl.as_dataset(np.arange(200))
    for name in names:
        dataset = STEPS[name](dataset.map(lambda n: int(n) % 997))
    lanes = None if "together" in names else 4  # lanes of one row each would part the groups
    options = {"num_lanes": lanes} if endless else {"drop_last": True}
    dataset = dataset.repeat() if endless else dataset

    def hosts(count, backend="jax", **more):
        shards = [{"num_shards": count, "shard_index": i} for i in range(count)]
        return [
            jdl.DataLoader(dataset, backend, 4 // count, shuffle, **s, **options, **more)
            for s in shards
        ]

    def joined(loaders, steps):
        return [
            np.concatenate(step).tolist()
            for step in zip(*(trained(each, steps) for each in loaders))
        ]

    unbroken = joined(hosts(1), stop + 5)
    old, new = hosts(before, backend, num_workers=2), hosts(after)
    stop = min(stop, len(unbroken) - 1)
    assert joined(old, stop) == unbroken[:stop]
    for each in new:
        each.load_state_dict([saved(one) for one in old])
    assert joined(new, len(unbroken) - stop) == unbroken[stop:]


def test_flat_map_gives_every_row_once_and_mixes_them(backend):
    dataset = jdl.as_dataset(np.arange(100)).flat_map(copies)
    expected = [100 * n + k for n in range(100) for k in range(n % 5)]
    assert whole(dataset, backend).astype(int).tolist() == expected
    shuffled = whole(dataset, backend, shuffle=True, with_info=True)
    assert sorted(shuffled.data.astype(int)) == expected
    assert (shuffled.index == shuffled.data // 100).all() and (
        np.diff(shuffled.index) == 0
    ).sum() < 15


@pytest.mark.parametrize("workers", [None, "thread", "process"])
def test_a_flat_map_of_endless_rows_holds_few(workers):
    def make():
        rows = jdl.as_dataset([7]).flat_map(
            lambda n: (jdl.get_rng().random() + k for k in itertools.count())
        )
        return jdl.DataLoader(
            rows, batch_size=3000, num_workers=bool(workers) * 1, worker_type=workers
        )

    with make() as loader, make() as other:
        head = first(batches := iter(loader), 2)
        other.load_state_dict(saved(loader))
        rows = np.concatenate([*head, next(other)])
        assert rows.astype(int).tolist() == list(range(9000)) and len(set(rows % 1)) > 8900
        assert_same_tree(next(batches), rows[6000:])


def test_flat_maps_errors():
    data = jdl.as_dataset(np.arange(4))
    with pytest.raises(ValueError, match="returned a dict"):
        whole(data.flat_map(lambda n: {"n": n}), on_error="skip")
    failing = data.flat_map(lambda n: [12 // int(n - 2)])
    with pytest.raises(ZeroDivisionError) as caught:
        whole(failing)
    assert "flat_map's function on row 2" in notes(caught)
    with pytest.warns(UserWarning, match="Skipped row 2"):
        assert whole(failing, on_error="skip").tolist() == [-6, -12, 12]


def test_episodes_are_cut_into_shuffled_windows(tmp_path):
    from tests.files.prepared import prepare, tfds

    episodes = [{"steps": [{"t": 100 * e + t} for t in range(12)]} for e in range(9)]
    features = {"steps": tfds.features.Dataset({"t": np.int64})}
    dataset = jdl.TFDSDataset(prepare(tmp_path, features, {"train": episodes}).data_dir, "train")
    windows = dataset.flat_map(lambda episode: episode["steps"]["t"].reshape(-1, 3))
    loader, other = (jdl.DataLoader(windows, batch_size=6, shuffle=True) for _ in "ab")
    head = next(loader)
    other.load_state_dict(saved(loader))
    rows = np.concatenate([head, *other])
    assert len(set(head[:, 0] // 100)) > 2 and (np.diff(rows) == 1).all()
    assert sorted(rows.ravel()) == [step["t"] for episode in episodes for step in episode["steps"]]


def test_whole_groups_of_prompts(backend):
    rows = [{"prompt": [i] * (1 + i % 3), "answer": f"a{i}"} for i in range(1, 25)]
    groups = jdl.as_dataset(rows).flat_map(lambda row: [row] * 8, together=True)
    loader = jdl.DataLoader(groups, backend, 64, True, collate_fn=jdl.PadCollate(side="left"))
    lasts = []
    for batch in loader:
        assert (batch["prompt"].reshape(8, 8, -1) == batch["prompt"][::8, None]).all()
        assert batch["answer"] == [f"a{i}" for i in batch["prompt"][:, -1]]
        lasts += batch["prompt"][::8, -1].tolist()
    assert sorted(lasts) == list(range(1, 25)) != lasts


def test_skip_covers_a_map_over_any_stream(backend):
    dataset = jdl.as_dataset(Items(6)).map(lambda n: 12 // (n % 3))
    loader = jdl.DataLoader(dataset, backend, 6, on_error="skip")
    with pytest.warns(UserWarning, match="Skipped a row"):
        assert rows_of(loader) == [[12, 6, 12, 6]]
    assert loader.skipped == [-1, -2]


def test_reprs_read_nothing_and_show_no_secret(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    unreadable = jdl.as_dataset(Rows(2000, lambda i: 1 / 0)).map(abs, field="x")
    assert repr(unreadable) == "<as_dataset(Rows).map(abs, field='x'): 2,000 rows>"
    files = jdl.FileDataset(tmp_path).take(2).filter(bool).repeat()
    assert repr(files) == f"<FileDataset('{tmp_path}/a.npy')[0:2].filter(bool).repeat()>"
    loader = jdl.DataLoader(np.arange(3), batch_size=2, shuffle=True, generator=7)
    assert repr(loader) == "DataLoader(ndarray, batch_size=2, shuffle=True, generator=7)"
    private = jdl.DataLoader([1], batch_sampler=jdl.PoissonBatchSampler(1, 0.5), generator=98765)
    assert "98765" not in repr(private) and "PoissonBatchSampler" in repr(private)


def test_what_users_type_gets_an_answer():
    data = jdl.as_dataset(np.arange(3))
    for attempt, message in [
        (lambda: data.shuffle(), "shuffle=True"),
        (lambda: data.filter(bool).batch(2), "batch_size="),
        (lambda: Squares().prefetch(2), "num_workers="),
        (lambda: data.cache(), r"save\(folder\)"),
        (lambda: data.nope, "'IndexedDataset' object has no attribute 'nope'"),
        (lambda: data[3], "no row 3.*3 rows"),
        (lambda: data.filter(bool)[3], r"take\(10\)"),
        (lambda: jdl.random_split(data, 0.8), r"\[0.8, 0.2\]"),
        (lambda: jdl.Compose(jdl.vision.Resize(256)), r"dataset.map\(transform"),
        (lambda: jdl.Subset(data.filter(bool), [0]), r"filter\(bool\) is a stream"),
    ]:
        with pytest.raises((AttributeError, IndexError, TypeError), match=message):
            attempt()
    assert rows_of(jdl.DataLoader(data, batch_size=3, prefetch_factor=3)) == [[0, 1, 2]]


def test_the_orders_of_the_steps_are_pinned():
    from tests.support import ROOT

    data = jdl.as_dataset(np.arange(40))
    sampler = jdl.BucketBatchSampler(lambda n: n % 7, 4, boundaries=[2, 6])
    loaders = {
        "take": jdl.DataLoader(data.filter(bool).take(20), "jax", 8, True, generator=0),
        "flat_map": jdl.DataLoader(data.flat_map(lambda n: [n, -n]), "jax", 8, True, generator=0),
        "buckets": jdl.DataLoader(data, batch_sampler=sampler, generator=0),
        "lanes": jdl.DataLoader(
            data.repeat(), batch_sampler=sampler, generator=0, num_lanes=2, pad_batches=True
        ),
    }
    found = {
        name: [getattr(b, "index", b).tolist() for b in first(each, 2)]
        for name, each in loaders.items()
    }
    path = ROOT / "tests/fixtures/chain_orders.json"
    assert found == json.loads(path.read_text())
