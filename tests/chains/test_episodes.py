"""Windows that stay in their episode, and splits by value."""

import itertools
import shutil

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.stores.web import web_server
from tests.support import Rows, assert_same_tree, count_calls, examples, first, saved, whole


def test_windows_start_afresh_in_each_episode(backend):
    windows = jdl.WindowDataset(np.arange(7), 3, by=[0, 0, 0, 1, 1, 1, 1])
    assert_same_tree(whole(windows, backend), np.array([[0, 1, 2], [3, 4, 5], [4, 5, 6]]))
    expected = {
        "x": np.array([[0, 0, 1], [0, 1, 2], [1, 2, 2]]),
        "is_pad": np.diag([True, False, True]),
    }
    assert_same_tree(
        whole(jdl.WindowDataset({"x": np.arange(3)}, 3, pad=(1, 1)), backend), expected
    )


def test_a_short_episode_and_an_id_that_comes_again():
    with pytest.warns(UserWarning, match="1 of the 3 episodes") as caught:
        windows = jdl.WindowDataset(np.arange(5), 2, by=list("aabaa"), gather=False)
        assert whole(windows).tolist() == [[0, 1], [3, 4]] and len(caught) == 1


def by_hand(ids, length, stride, pad):
    for _, rows in itertools.groupby(range(len(ids)), ids.__getitem__):
        rows = list(rows)
        padded = [rows[0]] * pad[0] + rows + [rows[-1]] * pad[1]
        mask = [True] * pad[0] + [False] * len(rows) + [True] * pad[1]
        for start in range(0, len(padded) - length + 1, stride):
            yield padded[start : start + length], mask[start : start + length]


def in_hdf5(folder, columns, cuts):
    file = h5py.File(folder / "episodes.h5", "w")
    for number, rows in enumerate(np.split(np.arange(len(columns["x"])), cuts)):
        file.create_group(str(number)).update(
            {name: values[rows] for name, values in columns.items()}
        )
    return [file[str(number)] for number in range(len(cuts) + 1)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", ["arrays", "samples", "subset", "Parquet", "HDF5", "HDF5, windows first"]
)
@settings(max_examples=examples(17))
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=6),
    st.integers(1, 5),
    st.integers(1, 4),
    st.data(),
)
def test_any_windows_are_those_of_a_plain_loop(
    tmp_path_factory, kind, lengths, length, stride, data
):
    pad = data.draw(st.none() | st.tuples(*[st.integers(0, length - 1)] * 2))
    ids, folder = np.arange(len(lengths)).repeat(lengths) % 2, tmp_path_factory.mktemp("episodes")
    columns, options = (
        {"x": np.arange(len(ids)), "id": ids},
        {"stride": stride, "pad": pad, "by": "id", "gather": False},
    )
    pq.write_table(pa.table(columns), folder / "a.parquet", 4)
    cuts = np.cumsum(lengths)[:-1]
    if kind == "HDF5, windows first":
        windows = jdl.ConcatDataset(
            jdl.WindowDataset(g, length, **options) for g in in_hdf5(folder, columns, cuts)
        )
    else:
        rows = {
            "arrays": lambda: columns,
            "samples": lambda: Rows(len(ids), lambda i: {"x": i, "id": ids[i]}),
            "subset": lambda: jdl.Subset(
                {k: v.repeat(2) for k, v in columns.items()}, range(0, 2 * len(ids), 2)
            ),
            "Parquet": lambda: jdl.FileDataset(folder),
            "HDF5": lambda: jdl.ConcatDataset(in_hdf5(folder, columns, cuts[::2] - 1)),
        }[kind]()
        windows = jdl.WindowDataset(rows, length, **options)
    expected = list(by_hand(ids, length, stride, pad or (0, 0)))
    assert len(windows) == len(expected)
    for order in (
        [{}, {"shuffle_buffer": 3}] if kind.startswith(("Parquet", "HDF5")) and expected else [{}]
    ):
        found = {}
        for shard in range(2):
            for batch in jdl.DataLoader(
                windows, "jax", 3, True, num_shards=2, shard_index=shard, with_info=True, **order
            ):
                masks = batch.data.get("is_pad", np.zeros_like(batch.data["x"], bool))
                found |= dict(zip(batch.index, zip(batch.data["x"].tolist(), masks.tolist())))
        assert found == dict(enumerate(expected))


@pytest.mark.parametrize("length, pad", [(4, None), (4, (1, 2)), (1, (0, 0)), (30, (29, 29))])
@pytest.mark.parametrize("each_row", [False, True])
def test_windows_of_arrays_in_any_layout(length, pad, each_row, backend):
    ids, x = np.arange(24) // 8, np.arange(144).reshape(24, 6)
    data = {"fortran": np.asfortranarray(x), "views": (x[::-1, ::2], x[:, 0] > 50)}
    rows, masks = map(np.array, zip(*by_hand(ids, length, 2, pad or (0, 0))))
    expected = {"fortran": x[rows], "views": tuple(view[rows] for view in data["views"])}
    windows = jdl.WindowDataset(data, length, stride=2, by=ids, pad=pad)
    batch = whole(windows.map(dict) if each_row else windows, backend)
    assert_same_tree(batch, expected | ({"is_pad": masks} if pad else {}))
    assert batch["fortran"].flags.c_contiguous and x.sum() == sum(range(144))


@pytest.fixture
def folder(tmp_path):
    for i in range(40):
        (tmp_path / f"data/{i % 2}").mkdir(parents=True, exist_ok=True)
        action = pa.array(np.full((20, 3), i, np.float32).tolist(), pa.list_(pa.float32()))
        pq.write_table(
            pa.table({"id": [i] * 20, "action": action}),
            tmp_path / f"data/{i % 2}/{i // 2}.parquet",
            7,
        )
    return tmp_path / "data"


def test_windows_by_file_resume(folder, backend):
    def build():
        windows = jdl.WindowDataset(jdl.FileDataset(folder), 4, by="__file__", pad=(0, 3))
        return jdl.DataLoader(
            windows, backend, 32, True, collate_fn=jdl.PadCollate(), shuffle_buffer=99
        )

    (batch,) = first(batches := iter(loader := build()), 1)
    assert (
        len(loader) == 25
        and batch["action"].shape == (32, 4, 3)
        and batch["action"].dtype == np.float32
    )
    assert (batch["id"] == batch["id"][:, :1]).all()
    (again := build()).load_state_dict(saved(loader))
    assert_same_tree(list(again), list(batches))


def test_only_the_column_is_read(tmp_path):
    noise = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(10**6), 100)
    pq.write_table(
        pa.table({"id": np.arange(10**4) // 100, "x": noise}), tmp_path / "a.parquet", 2000
    )
    with web_server(tmp_path) as server:
        dataset = jdl.FileDataset(server.url)
        assert len(jdl.WindowDataset(dataset, 100, by="id")) == 100
        assert sum(map(len, jdl.random_split(dataset, [0.5, 0.5], by="id"))) == 10**4
        assert server.sent < 500_000
        assert len(jdl.WindowDataset(dataset.map(lambda x: 1 / 0, field="x"), 100, by="id")) == 100
        assert server.sent < 3_000_000  # of 8 MB


def test_hdf5_episodes_cost_little_for_each_file(tmp_path):
    groups = in_hdf5(tmp_path, {"x": np.arange(3000)}, range(30, 3000, 30))
    loader = jdl.DataLoader(
        jdl.ConcatDataset(jdl.WindowDataset(g, 4) for g in groups), "jax", 100, True
    )
    next(batches := iter(loader))
    assert count_calls(lambda: next(batches)) < 30 * 100


@pytest.mark.parametrize("joined", ["episodes", "windows"])
def test_hdf5_windows_are_read_as_slices(tmp_path, monkeypatch, joined):
    groups = in_hdf5(tmp_path, {"x": np.arange(3000)}, range(1000, 3000, 1000))
    if joined == "episodes":
        windows = jdl.WindowDataset(jdl.ConcatDataset(groups), 4, by=np.arange(3000) // 1000)
    else:
        windows = jdl.ConcatDataset(jdl.WindowDataset(group, 4) for group in groups)
    loader = jdl.DataLoader(windows, batch_size=16, shuffle=True)
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: reads.append(a[1]) or read(*a))
    assert (np.diff(next(iter(loader))["x"]) == 1).all()
    assert {type(rows) for rows in reads} == {slice}
    assert sum(rows.stop - rows.start for rows in reads) <= 16 * 4


def test_mistakes():
    data = {"x": np.arange(4), "id": [1, 1, None, 2], "pair": np.ones((4, 2))}
    for by, cause in [
        ([0, 1], "2 values, but the dataset has 4 rows"),
        ("episode", r"no field 'episode'. Their fields are \['x', 'id', 'pair'\]"),
        ("__file__", "dataset of files"),
        ("id", "no value for row 2"),
        (np.array([0, np.nan, 1, 1]), "no value for row 1"),
        ("pair", "one value"),
    ]:
        for build in (
            lambda by: jdl.WindowDataset(data, 2, by=by),
            lambda by: jdl.random_split(data, [0.5, 0.5], by=by),
        ):
            with pytest.raises(ValueError, match=cause):
                build(by)
    with pytest.raises(TypeError, match="must be dicts"):
        jdl.WindowDataset(np.arange(4), 2, pad=(1, 0))
    for pad in (1, (2, 0), (-1, 0)):
        with pytest.raises(ValueError, match="pad must"):
            jdl.WindowDataset(data, 2, pad=pad)
    with pytest.raises(ValueError, match="fractions"):
        jdl.random_split(data, [2, 2], by="x")
    with pytest.raises(ValueError, match="has no rows"):
        jdl.random_split(data, [0.5, 0.5], by=[7] * 4)


def parts(data, by, lengths=(0.8, 0.2), **options):
    return [part.indices.tolist() for part in jdl.random_split(data, lengths, by=by, **options)]


@pytest.mark.parametrize("kind", [int, str])
def test_a_row_stays_in_its_part_as_the_data_grows(kind):
    small, large = (parts({"id": [kind(i // 2) for i in range(n)]}, "id") for n in (1000, 2000))
    assert small == [[row for row in part if row < 1000] for part in large]
    assert 320 < len(large[1]) < 480 and {row ^ 1 for row in large[1]} == set(large[1])
    assert parts({"id": [kind(i // 2) for i in range(1000)]}, "id", generator=1) != small


def test_a_split_keeps_its_parts_whatever_the_dtype():
    ids = np.arange(-10, 10)
    for by in (ids, ids.astype(np.int8), ids.astype(float), ids.tolist(), pa.array(ids)):
        assert parts(ids, by)[1] == [0, 1, 2, 9, 15]
    names = list("abcdefghijklmnopqrsé")
    for by in (names, np.array(names), [name.encode() for name in names]):
        assert parts(ids, by)[1] == [1, 4, 7, 8, 15]


def test_a_split_by_file_follows_the_path_under_the_folder(folder, tmp_path, backend):
    def held_out(path):
        _, part = jdl.random_split(jdl.FileDataset(path), [0.5, 0.5], by="__file__")
        return set(whole(part, backend)["id"])

    before, moved = held_out(folder), shutil.copytree(folder, tmp_path / "elsewhere")
    assert held_out(moved) == held_out(moved / "*/*.parquet") == before and 10 < len(before) < 30
    shutil.rmtree(moved / "1")
    assert held_out(moved) == {i for i in before if i % 2 == 0}


def test_a_scalar_in_an_hdf5_file_gets_advice_that_works(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"rewards": np.arange(2), "metadata/algorithm": "SAC"})
        with pytest.raises(TypeError, match="'metadata.algorithm'.*a dict of only the fields"):
            whole(file)
        assert whole({name: file[name] for name in ["rewards"]})["rewards"].tolist() == [0, 1]


@pytest.mark.parametrize("which", [0, 1])
def test_a_part_is_split_again_only_with_another_seed(which):
    part = jdl.random_split({"id": np.arange(10_000)}, [0.8, 0.2], by="id")[which]
    with pytest.raises(ValueError, match="same values and seed.*another generator"):
        jdl.random_split(part, [0.75, 0.25], by="id")
    first, _ = jdl.random_split(part, [0.75, 0.25], generator=1, by="id")
    assert len(first) / len(part) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("order", ["text", "numeric"])
@pytest.mark.parametrize(
    "options", [{"by": "store"}, {"by": "store", "gather": True}, {"by": False}]
)
def test_appended_files_have_no_order(tmp_path, order, options):
    files = []
    for days in ([0, 1], [2, 3], [4, 5]):
        pd.DataFrame({"store": 1, "day": days}).to_parquet(tmp_path, partition_cols=["store"])
        files += set(tmp_path.glob("*/*")) - set(files)
    data = jdl.FileDataset(tmp_path, order=order)
    with pytest.raises(ValueError, match="random names"):
        jdl.WindowDataset(data, 2, **options)
    assert len(jdl.WindowDataset(data, 2, by="__file__")) == 3
    table = pd.read_parquet(tmp_path).sort_values(["store", "day"])
    for windows in (
        jdl.WindowDataset(table, 6, **options),
        jdl.WindowDataset(jdl.FileDataset(files), 6, by=[1] * 6),
    ):
        assert whole(windows)["day"].tolist() == [[0, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize("name", ["part-0{n}-{id}", "month={n}/{id}-0", "{same}-{n}", "{timed}"])
def test_names_with_an_order_beside_their_ids(tmp_path, name):
    ids = ["f47ac10b-58cc-4372-a567-0e02b2c3d479", "16fd2706-8baf-433b-82eb-8c7fada847da"]
    for n, id in enumerate(ids):
        timed = f"0190163d-869{n}-739b-aea5-966c26f8ad91"
        path = tmp_path / f"{name.format(n=n, id=id, same=ids[0], timed=timed)}.parquet"
        path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"day": [n]}), path)
    windows = jdl.WindowDataset(jdl.FileDataset(tmp_path), 2, by=False)
    assert whole(windows)["day"].tolist() == [[0, 1]]


def test_groups_that_are_no_episodes():
    buffer = {"data": {"action": np.arange(5)}, "meta": {"episode_ends": np.array([2, 5])}}
    with pytest.raises(ValueError, match=r"\['data', 'meta'\] holds the rows, pass it alone"):
        jdl.DataLoader(buffer)
    ends = buffer["meta"]["episode_ends"]
    with pytest.raises(ValueError, match=r"searchsorted\(ends, np.arange\(5\), 'right'\)"):
        jdl.WindowDataset(buffer["data"], 2, by=ends)
    windows = jdl.WindowDataset(buffer["data"], 2, by=np.searchsorted(ends, np.arange(5), "right"))
    assert whole(windows)["action"].tolist() == [[0, 1], [2, 3], [3, 4]]
    with pytest.raises(ValueError, match="If each group is an episode"):
        jdl.DataLoader({"demo_0": {"action": np.arange(5)}, "demo_1": {"action": np.arange(2)}})


def test_episodes_are_split_before_windows_are_taken():
    data = {"x": np.arange(40), "episode": np.arange(40) // 10}
    with pytest.raises(ValueError, match="windows, use it on the data before"):
        jdl.random_split(jdl.WindowDataset(data, 3, by="episode"), [0.5, 0.5], by="episode")
    parts = jdl.random_split(data, [0.5, 0.5], by="episode")
    starts = [whole(jdl.WindowDataset(part, 3, by="episode"))["x"][:, 0] for part in parts]
    assert sorted(np.concatenate(starts)) == [x for x in range(40) if x % 10 < 8]
