"""Ordinary chains that must give steady types and shapes, and must not be refused."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from tests.support import Items, assert_same_tree, first, rows_of, saved, whole


def test_select_columns_takes_a_tuple_of_names():
    data = jdl.as_dataset({name: np.arange(2) for name in "abc"})
    assert list(whole(data.select_columns(("b", "a")))) == ["b", "a"]


def test_select_columns_takes_the_mask_of_an_offset_field_alone():
    data = {"action": np.arange(3.0), "state": np.arange(3)}
    masks = jdl.WindowDataset(data, offsets={"action": [0, 1]}).select_columns("action_is_pad")
    expected = np.array([[False, False], [False, False], [False, True]])
    assert_same_tree(whole(masks), {"action_is_pad": expected})


@pytest.mark.parametrize("kind", ["arrays", "filtered", "files"])
@pytest.mark.parametrize("step", ["select", "select each", "map another field"])
def test_a_mixture_of_int32_and_int64_has_one_dtype(tmp_path, kind, step):
    def source(dtype):
        columns = {"x": np.arange(6, dtype=dtype), "y": np.arange(6.0)}
        dataset = jdl.as_dataset(columns)
        if kind == "files":
            pq.write_table(pa.table(columns), tmp_path / dtype)
            dataset = jdl.FileDataset(tmp_path / dtype, format="parquet")
        if kind == "filtered":
            dataset = dataset.filter(lambda row: row["x"] < 5)
        return dataset.select_columns("x") if step == "select each" else dataset

    mixture = jdl.MixedDataset([source("int32"), source("int64")], [5, 1])
    mixture = mixture.map(abs, field="y") if "map" in step else mixture.select_columns("x")
    batches = first(jdl.DataLoader(mixture, batch_size=2), 8)
    assert {batch["x"].dtype.name for batch in batches} == {"int64"}


BOX_STEPS = {
    "map": lambda ds: ds.map(dict),
    "two maps": lambda ds: ds.map(dict).map(dict),
    "field": lambda ds: ds.map(lambda boxes: boxes, field="boxes"),
    "batched": lambda ds: ds.map(dict, batched=True),
    "flat_map": lambda ds: ds.flat_map(lambda row: [row]),
}


@pytest.fixture
def boxes(tmp_path):
    column = pa.array([[], [], [[0.1, 2, 3, 4]], []], pa.list_(pa.list_(pa.float32(), 4)))
    scores = pa.array([[], [], [0.5], []], pa.list_(pa.float64()))
    objects = pa.StructArray.from_arrays([column, scores], ["bbox", "score"])
    pq.write_table(pa.table({"boxes": column, "objects": objects}), tmp_path / "a.parquet")
    return jdl.FileDataset(tmp_path)


@pytest.mark.parametrize("step", BOX_STEPS)
def test_boxes_keep_their_type_in_a_batch_that_has_none(boxes, step, backend):
    dataset = BOX_STEPS[step](boxes)
    empty, full = jdl.DataLoader(dataset, backend, 2, collate_fn=jdl.PadCollate())
    none = np.zeros((2, 0, 4), np.float32)
    assert_same_tree(empty, {"boxes": none, "objects": {"bbox": none, "score": np.zeros((2, 0))}})
    assert_same_tree(full["boxes"], np.array([[[0.1, 2, 3, 4]], [[0] * 4]], np.float32))


def test_boxes_are_lists_to_a_function_and_its_changes_are_kept(boxes):
    def extended(row):
        assert json.dumps(row["boxes"])
        row["boxes"].append([1e-60, 0.0, 0.0, 0.0])
        return row["boxes"]

    assert whole(boxes.take(2).map(extended)).tolist() == [[[1e-60, 0, 0, 0]]] * 2


def test_audio_that_is_longer_than_listed_has_one_shape_on_all_shards_or_is_refused():
    rows = [{"duration": 2.0, "audio": np.ones(size)} for size in (32000, 32040)]

    def shape(data, shard, shards=2):
        loader = jdl.DataLoader(
            data,
            batch_sampler=jdl.BucketBatchSampler("duration", 2 // shards, boundaries=[2.0, 4.0]),
            collate_fn=jdl.PadCollate(shapes={"audio": ([32000, 64000],)}),
            num_shards=shards,
            shard_index=shard,
        )
        return next(loader)["audio"].shape

    with pytest.raises(ValueError, match="length 32040.*padded to 32000.*Cut the rows"):
        shape(rows, 0), shape(rows, 1)
    cut = jdl.as_dataset(rows).map(
        lambda r: r | {"audio": r["audio"][: int(r["duration"] * 16000)]}
    )
    assert shape(cut, 0) == shape(cut, 1) == (1, 32000)
    assert shape(rows, 0, shards=1) == (2, 64000)


def test_a_budget_of_seconds_may_be_a_float():
    seconds = [1.25, 0.5, 1.0, 2.25, 0.75]
    sampler = jdl.BucketBatchSampler(
        seconds, max_tokens=2.5, boundaries=[1.25, 2.25], shuffle=False
    )
    assert rows_of(jdl.DataLoader(np.arange(5), batch_sampler=sampler)) == [[0, 1], [2, 4], [3]]
    for budget in (2.0, np.inf, np.nan):
        with pytest.raises(ValueError, match="at least 2.25"):
            jdl.BucketBatchSampler(seconds, max_tokens=budget)
    with pytest.raises(TypeError, match="must be an integer"):
        jdl.BucketBatchSampler([1, 2], max_tokens=2.5)


def test_buckets_take_seconds():
    seconds = [0.25, 7.5, 0.5, 7.25, 0.0, 2.5]
    sampler = jdl.BucketBatchSampler(seconds, max_tokens=15, num_buckets=3, shuffle=False)
    assert sampler.boundaries == [0.5, 2.5, 7.5]
    assert rows_of(jdl.DataLoader(np.arange(6), batch_sampler=sampler)) == [[0, 2, 4], [5], [1, 3]]
    given = jdl.BucketBatchSampler(seconds, 9, boundaries=[2.5, 10], shuffle=False)
    assert list(given) == [[0, 2, 4, 5], [1, 3]]
    with pytest.raises(ValueError, match="one is nan"):
        jdl.BucketBatchSampler([1.5, np.nan], 2)


@pytest.mark.parametrize("by", ["lengths", "function"])
@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1), (4, 3)])
def test_buckets_with_max_tokens_resume_on_other_hosts(by, before, after):
    lengths = np.arange(300) % 50 + 1

    def hosts(count, total=600):
        sampler = jdl.BucketBatchSampler(
            lengths if by == "lengths" else lengths.__getitem__,
            max_tokens=total // count,
            boundaries=[22, 35, 55],
        )
        options = {"batch_sampler": sampler, "generator": 0, "num_shards": count}
        return [jdl.DataLoader(np.arange(300), shard_index=i, **options) for i in range(count)]

    def steps(loaders):
        return [np.concatenate(step).tolist() for step in zip(*loaders, strict=True)]

    expected = steps(hosts(before))
    state = saved(hosts(before)[0])
    for stop in 2, 4:
        loader = hosts(before if stop == 2 else after)[0]
        loader.load_state_dict(state)
        next(loader), next(loader)
        state = saved(loader)
        others = hosts(after)
        for other in others:
            other.load_state_dict(state)
        assert steps(others) == expected[stop:]
    with pytest.raises(ValueError, match="global batch size"):
        hosts(after, total=1200)[0].load_state_dict(state)


def test_an_inner_mixture_with_a_file_of_one_row_group_takes_new_weights(tmp_path):
    pq.write_table(pa.table({"id": np.arange(12_000)}), tmp_path / "a.parquet")

    def loader(weight):
        sources = {"file": jdl.FileDataset(tmp_path), "few": {"id": np.array([-1])}}
        inner = jdl.MixedDataset(sources, {"file": weight, "few": 1})
        outer = {"inner": inner, "other": {"id": np.array([-2])}}
        mixture = jdl.MixedDataset(outer, {"inner": 4, "other": 1})
        return jdl.DataLoader(mixture, batch_size=100, shuffle=True, generator=0)

    def of_file(loader, steps):
        ids = np.concatenate([next(loader)["id"] for _ in range(steps)])
        return ids[ids >= 0].tolist()

    old, new = loader(1), loader(3)
    of_file(old, 2)
    with pytest.warns(UserWarning, match="The mixture changes at step 2: in inner"):
        new.load_state_dict(saved(old), strict=False)
    assert of_file(new, 2) == of_file(old, 3)


def test_on_error_skips_in_a_mixture_that_has_one_plain_stream():
    class Damaged:
        def __len__(self):
            return 3

        def __getitem__(self, i):
            return 6 // i

    mixture = jdl.MixedDataset([Damaged(), Items(3, lambda i: -1)], [1, 1])
    loader = jdl.DataLoader(mixture, batch_size=6, on_error="skip", pad_batches=True)
    with pytest.warns(UserWarning, match="Skipped row 0 of source 0"):
        batch = next(loader)
    assert sorted(batch.data[batch.mask].tolist()) == [-1, -1, -1, 3, 6]


def test_the_users_value_error_is_skipped_whatever_caused_it(tmp_path):
    def read(number):
        try:
            return number if number else (tmp_path / "gone").read_text()
        except FileNotFoundError as error:
            raise ValueError("no such picture") from error

    with pytest.warns(UserWarning, match="Skipped row 0.*no such picture"):
        assert whole(jdl.as_dataset([0, 1, 2]).map(read), on_error="skip").tolist() == [1, 2]


def test_a_librarys_value_error_that_wraps_an_outage_is_not_skipped():
    library = {}
    text = "def read(row):\n    raise ValueError('bad') from ConnectionError()"
    exec(compile(text, "/lib/site-packages/library.py", "exec"), library)
    with pytest.raises(ValueError, match="bad"), warnings.catch_warnings(action="error"):
        whole(jdl.as_dataset([0]).map(library["read"]), on_error="skip")


def test_drop_last_is_accepted_without_a_batch_size_on_one_shard():
    loader = jdl.DataLoader([np.arange(2), np.arange(3)], batch_size=None, drop_last=True)
    assert rows_of(loader) == [[0, 1], [0, 1, 2]]


def test_options_without_an_effect_on_files_are_refused_with_their_true_cause(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n{"id": 2}\n')
    filtered = jdl.FileDataset(tmp_path).filter(bool)
    with pytest.raises(ValueError, match="for endless data, and .* without a sampler, filter"):
        jdl.DataLoader(filtered, batch_size=2, num_lanes=2)
    assert next(jdl.DataLoader(filtered.repeat(), batch_size=2, num_lanes=2))["id"].tolist() == [
        1,
        2,
    ]
    with pytest.raises(ValueError, match="reads no iterable, and the loader divides it"):
        jdl.DataLoader(jdl.FileDataset(tmp_path, count=False), presplit="hosts")
