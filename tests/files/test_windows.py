"""A window holds only rows that belong together, in their order."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from jax_dataloader._sources import decoded
from tests.files.layouts import offered
from tests.support import count_calls, examples, first, saved, whole

BY_DATE = {"store": np.array([8, 7] * 3), "x": np.arange(6)}
GATHERED = [[0, 2], [2, 4], [1, 3], [3, 5]]


def in_files(folder, columns, cuts=(), suffix="parquet", group=4):
    table = pa.table(columns)
    for number, rows in enumerate(np.split(np.arange(len(table)), cuts)):
        path, part = folder / f"{number:02}.{suffix}", table.take(rows)
        if suffix == "parquet":
            pq.write_table(part, path, group)
        elif suffix == "csv":
            part.to_pandas().to_csv(path, index=False)
        else:
            part.to_pandas().to_json(path, orient="records", lines=True)
    return jdl.FileDataset(folder)


def windows(data, length=2, backend="jax", **options):
    return whole(jdl.WindowDataset(data, length, **options), backend)["x"].tolist()


@pytest.mark.parametrize("kind", ["files", "parts", "torch's parts"])
@pytest.mark.parametrize("view", [lambda d: d, lambda d: jdl.as_dataset(d).map(dict)[:5]])
def test_several_files_or_parts_need_by(tmp_path, kind, view):
    parts = [{"x": np.arange(3)}, {"x": np.arange(3, 5)}]
    if kind == "files":
        data = in_files(tmp_path, {"x": np.arange(5)}, [3])
    elif kind == "parts":
        data = jdl.ConcatDataset(parts)
    else:
        import torch

        data = torch.utils.data.ConcatDataset(map(jdl.as_dataset, parts))
    apart, joined = offered(lambda: jdl.WindowDataset(view(data), 2), "by")
    assert windows(view(data), by=apart) == [[0, 1], [1, 2], [3, 4]]
    assert windows(view(data), by=joined) == [[0, 1], [1, 2], [2, 3], [3, 4]]
    assert windows(jdl.Subset(data, [3, 4])) == [[3, 4]]
    with pytest.raises(ValueError, match="by=False"):
        jdl.WindowDataset(data, offsets={"x": [0, 1]})


def test_a_split_by_part():
    data = jdl.ConcatDataset(np.full(2, i) for i in range(20))
    train, test = (set(whole(part)) for part in jdl.random_split(data, [0.5, 0.5], by="__part__"))
    assert len(train) + len(test) == 20 and min(len(train), len(test)) > 3


@pytest.mark.parametrize("kind", ["arrays", "parquet", "csv", "jsonl"])
def test_a_table_sorted_by_date(tmp_path, kind, backend):
    data = BY_DATE if kind == "arrays" else in_files(tmp_path, BY_DATE, suffix=kind)
    assert offered(lambda: jdl.WindowDataset(data, 2, by="store"), "gather") == [True, False]
    assert windows(data, 2, backend, by="store", gather=True) == GATHERED
    alone = windows(data, 2, backend, by="store", gather=False, pad=(0, 1))
    assert alone == [[x, x] for x in range(6)]
    around = windows(data, None, backend, offsets={"x": [-1, 0]}, by="store", gather=True)
    assert around == [[0, 0], [0, 2], [2, 4], [1, 1], [1, 3], [3, 5]]


def test_a_file_for_each_day(tmp_path):
    data = in_files(tmp_path, {**BY_DATE, "store": list("bababa")}, [2, 4])
    with pytest.raises(ValueError, match="value b of by comes back at row 2.*gather=True"):
        jdl.WindowDataset(data, 2, by="store")
    doubled = data.map(lambda x: 2 * x, field="x")
    assert windows(doubled, by="store", gather=True) == (2 * np.array(GATHERED)).tolist()


def test_episodes_may_be_numbered_afresh_in_each_file(tmp_path):
    data = in_files(tmp_path, {"id": [0, 0, 1, 1] * 2, "x": np.arange(8)}, [4])
    assert windows(data, by="id") == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert windows(data, 4, by="id", gather=True) == [[0, 1, 4, 5], [2, 3, 6, 7]]


@pytest.mark.filterwarnings("error")
def test_gathered_files_are_decoded_once_and_keep_their_order(tmp_path):
    data = in_files(tmp_path, {"store": np.arange(400) % 4, "x": np.arange(400)})

    def build(**options):
        gathered = jdl.WindowDataset(data, 2, by="store", gather=True)
        return jdl.DataLoader(gathered, "jax", 4, True, generator=0, **options)

    (batch,) = first(batches := iter(loader := build()), 1)
    assert batch["x"][:, 0].tolist() == [272, 341, 233, 298]
    (again := build(num_workers=2, worker_type="thread")).load_state_dict(saved(loader))
    assert count_calls(lambda: next(batches)) < 500
    assert [b["x"].tolist() for b in again][1:] == [b["x"].tolist() for b in batches]


def test_gathering_too_much_offers_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(decoded, "_MOST_BYTES", 10)
    data = in_files(tmp_path, BY_DATE)
    with pytest.raises(ValueError, match=r"dataset.save\(folder\)"):
        windows(data, by="store", gather=True)
    data.save(tmp_path / "save")
    assert windows(jdl.FileDataset(tmp_path / "save"), by="store", gather=True) == GATHERED


@pytest.mark.parametrize(
    "options",
    [{}, {"by": False}, {"by": "id"}, {"by": "id", "gather": True}, {"by": "id", "gather": False}],
)
def test_shuffled_rows_are_refused(options):
    data = {"id": np.arange(40) // 10, "x": np.arange(40)}
    part, _ = jdl.random_split(data, [0.8, 0.2], 0)
    for shuffled in (part, part.map(dict)[:30], jdl.ConcatDataset([data, part])):
        with pytest.raises(ValueError, match="shuffled rows"):
            jdl.WindowDataset(shuffled, 2, **options)


def test_the_ways_round_a_shuffled_subset(tmp_path):
    data = {"id": np.arange(40) // 2, "x": np.arange(40)}
    assert windows(jdl.as_dataset(data)[:3]) == [[0, 1], [1, 2]]
    part, _ = jdl.random_split(data, [0.5, 0.5], by="id")
    assert windows(part, by="id") == part.indices.reshape(-1, 2).tolist()
    assert windows(jdl.Subset(data, [4, 5, 0, 1]), by="id") == [[4, 5], [0, 1]]
    jdl.Subset(data, [2, 0, 1]).save(tmp_path)
    assert windows(jdl.FileDataset(tmp_path)) == [[2, 0], [0, 1]]


def test_arguments_that_make_no_sense():
    for options, error, cause in [
        ({"gather": True}, ValueError, "gather has no effect"),
        ({"by": "store", "gather": "yes"}, TypeError, "gather"),
        ({"by": True}, TypeError, "by must be"),
        ({"by": "__part__"}, ValueError, "needs a ConcatDataset"),
    ]:
        with pytest.raises(error, match=cause):
            jdl.WindowDataset(BY_DATE, 2, **options)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=examples(30))
@given(
    st.lists(st.integers(0, 3), min_size=2, max_size=40), st.booleans(), st.booleans(), st.data()
)
def test_any_offsets_on_files_are_those_of_pandas(tmp_path_factory, ids, gather, mapped, data):
    steps = data.draw(st.lists(st.integers(-6, 6), min_size=1, max_size=4))
    columns = {"id": ids, "x": np.arange(len(ids)), "own": np.arange(len(ids))}
    cut, group = data.draw(st.integers(1, len(ids) - 1)), data.draw(st.integers(1, 9))
    files = in_files(tmp_path_factory.mktemp("offsets"), columns, [cut], group=group)
    frame = pa.table(columns).to_pandas()
    episodes = frame.groupby(frame.id if gather else frame.id.diff().ne(0).cumsum()).x
    shifted = [episodes.shift(-step) for step in steps]
    edges = [episodes.transform("last" if step > 0 else "first") for step in steps]
    expected = np.transpose([each.fillna(edge) for each, edge in zip(shifted, edges)])
    rows = files.map(dict) if mapped else files
    around = jdl.WindowDataset(rows, offsets={"x": steps}, by="id", gather=gather)
    buffer = None if gather else data.draw(st.integers(2, 50))
    batches = list(jdl.DataLoader(around, "jax", 7, True, shuffle_buffer=buffer))
    found = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    assert sorted(found["own"]) == list(range(len(ids)))
    assert (found["x"] == expected[found["own"]]).all()
    assert (found["x_is_pad"] == np.isnan(shifted).T[found["own"]]).all()


def test_a_shuffled_batch_of_offsets_is_one_read_of_each_field(tmp_path):
    data = in_files(tmp_path, {"id": np.arange(6400) // 50, "x": np.arange(6400)}, group=100)
    around = jdl.WindowDataset(data, offsets={"x": range(8)}, by="id")
    next(batches := iter(jdl.DataLoader(around, "jax", 128, True)))
    assert count_calls(lambda: next(batches)) < 1000


@pytest.mark.parametrize("options", [{"by": False}, {"by": "id"}, {"by": "id", "gather": True}])
def test_months_that_are_sorted_as_text(tmp_path, options, backend):
    table = pd.DataFrame({"x": range(12), "month": range(1, 13), "id": 1})
    table.to_parquet(tmp_path, partition_cols=["month"])
    data = jdl.FileDataset(tmp_path)
    assert whole(data)["month"].tolist() == [1, 10, 11, 12, *range(2, 10)]
    with pytest.raises(ValueError, match="month=10/.* comes before month=2/"):
        jdl.WindowDataset(data, offsets={"x": [0, 1]}, **options)
    (order,) = offered(lambda: jdl.WindowDataset(data, 2, **options), "order")
    ordered = jdl.FileDataset(tmp_path, order=order)
    assert whole(ordered)["month"].tolist() == [*range(1, 13)]
    assert windows(ordered, 2, backend, **options) == [[x, x + 1] for x in range(11)]


def numbered_files(folder, ids):
    for name, id in ids.items():
        pq.write_table(pa.table({"id": [id] * 2, "x": [name] * 2}), folder / f"p{name}.parquet")
    return jdl.FileDataset(folder)


def test_an_order_of_files_that_changes_no_episode(tmp_path):
    data = numbered_files(tmp_path, {1: "a", 2: "b", 3: "b", 10: "c"})
    assert windows(data, by="__file__") == [[1, 1], [10, 10], [2, 2], [3, 3]]
    for gather in (None, True):
        assert windows(data, by="id", gather=gather) == [[1, 1], [10, 10], [2, 2], [2, 3], [3, 3]]
    assert windows(data[4:], by=False) == [[2, 2], [2, 3], [3, 3]]
    assert windows(jdl.FileDataset(data.files), 8, by=False) == [[1, 1, 10, 10, 2, 2, 3, 3]]
    with pytest.raises(ValueError, match="keeps its order"):
        jdl.FileDataset(data.files, order="numeric")


def test_an_episode_that_a_later_file_would_cut_in_two(tmp_path):
    data = numbered_files(tmp_path, {1: "a", 2: "a", 10: "b"})
    for each in (data, jdl.ConcatDataset([{"id": np.array(["c"]), "x": np.array([0])}, data])):
        with pytest.raises(ValueError, match="order='numeric'"):
            jdl.WindowDataset(each, 2, by="id")


def test_by_with_several_columns():
    table = pd.DataFrame({"s": [1] * 4, "f": [1, 1, 2, 2], "x": range(4)})
    for by in (["s", "f"], table[["s", "f"]]):
        with pytest.raises(ValueError, match="one column.*ngroup"):
            jdl.WindowDataset(table, 2, by=by)
    assert windows(table, by=table.groupby(["s", "f"]).ngroup()) == [[0, 1], [2, 3]]


def test_a_window_does_not_jump_a_gap():
    data = {"id": np.zeros(10, int), "x": np.arange(10)}
    folds = jdl.Subset(data, [0, 1, 7, 8])
    assert offered(lambda: jdl.WindowDataset(folds, 2), "by") == [False]
    assert offered(lambda: jdl.WindowDataset(folds, 2, by="id"), "gather") == [True]
    assert offered(lambda: jdl.WindowDataset(folds, 2, by="id", gather=False), "gather") == [True]
    assert windows(folds, by=[0, 0, 1, 1]) == [[0, 1], [7, 8]]
    across = [[0, 1], [1, 7], [7, 8]]
    assert windows(folds, by=False) == windows(folds, by="id", gather=True) == across
    assert windows(jdl.Subset(data, [0, 3, 6])) == [[0, 3], [3, 6]]


def test_a_window_does_not_jump_a_gap_between_joined_slices():
    data = jdl.as_dataset({"id": np.zeros(10, int), "x": np.arange(10)})
    for parts in [data[:2], data[7:9]], [data[:2], data], [data, data[7:]]:
        with pytest.raises(ValueError, match="jump the gap.*gather=True"):
            jdl.WindowDataset(jdl.ConcatDataset(parts), 2, by="id")
    folds = jdl.ConcatDataset([data[:2], data[7:9]])
    assert windows(folds, by="__part__") == [[0, 1], [7, 8]]
    assert windows(folds, by="id", gather=True) == [[0, 1], [1, 7], [7, 8]]
    for parts in [data[:2], data[2:4]], [jdl.Subset(data, [0, 1]), jdl.Subset(data, [2, 3])]:
        assert windows(jdl.ConcatDataset(parts), by="id") == [[0, 1], [1, 2], [2, 3]]
    assert windows(jdl.ConcatDataset([data[8:], data[:1]]), by="id") == [[8, 9], [9, 0]]


def test_a_series_that_is_too_short_is_told():
    with pytest.warns(UserWarning, match="1 of the 1 episodes are too short"):
        assert len(jdl.WindowDataset(np.arange(3), 4)) == 0


def test_replaced_columns_must_keep_their_episodes():
    data = {"id": np.array([0, 0, 1, 1]), "x": np.arange(4)}
    loader = jdl.DataLoader(jdl.WindowDataset(data, 2, by="id"), batch_size=9)
    list(loader)
    data.update(id=np.array([5, 5, 6, 6]), x=np.arange(4, 8))
    assert [batch["x"].tolist() for batch in loader] == [[[4, 5], [6, 7]]]
    data["id"] = np.array([5, 6, 6, 6])
    with pytest.raises(ValueError, match="Build the WindowDataset again"):
        list(loader)


def test_a_save_has_no_files_to_go_by(tmp_path):
    jdl.as_dataset(BY_DATE).save(tmp_path / "save")
    data = jdl.FileDataset(tmp_path / "save")
    with pytest.raises(ValueError, match="other than a save"):
        jdl.WindowDataset(data, 2, by="__file__")
    with pytest.raises(ValueError, match="other than a save"):
        jdl.random_split(data, [0.5, 0.5], by="__file__")


def test_done_flags_get_advice_that_works():
    done = np.array([0, 0, 1, 0, 1, 1, 0], bool)
    data = {"done": done, "x": np.arange(7)}
    with pytest.raises(ValueError, match=r"by=np.cumsum\(done\) - done"):
        jdl.WindowDataset(data, 2, by="done")
    found = windows(data, None, offsets={"x": [0, 1]}, by=np.cumsum(done) - done)
    assert found == [[0, 1], [1, 2], [2, 2], [3, 4], [4, 4], [5, 5], [6, 6]]


def test_an_unchanged_column_is_not_divided_again(monkeypatch):
    table = pd.DataFrame({"id": np.repeat(["a", "b"], 5000), "x": np.arange(10_000)})
    loader = jdl.DataLoader(jdl.WindowDataset(table, 2, by="id"))
    with monkeypatch.context() as patch:
        patch.delattr("jax_dataloader.windows.divide")
        assert next(iter(loader))["x"].tolist() == [[0, 1]]
    table["id"] = np.repeat(["a", "b"], [5001, 4999])
    with pytest.raises(ValueError, match="Build the WindowDataset again"):
        list(loader)
