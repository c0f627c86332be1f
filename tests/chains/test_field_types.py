"""The dtype and inner axes of pack_fields' fields, and documents that have none."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from tests.support import assert_same_tree, first, saved, whole

ROOM = {"text": 2, "patches": 2}  # a row for each document
PATCH = [[0.5, 1.0, 2.0]]


def documents(*stretches):
    return [{"text": [1, 2], "patches": value} for value, count in stretches for _ in range(count)]


def parquet(path, rows, kind):
    schema = pa.schema({"text": pa.list_(pa.int32()), "patches": kind})
    pq.write_table(pa.Table.from_pylist(rows, schema), path / "a.parquet")
    return jdl.FileDataset(path / "a.parquet")


def stored(kind, rows, path):
    if kind == "parquet":
        return parquet(path, rows, pa.list_(pa.list_(pa.float32())))
    if kind == "jsonl":
        (path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return jdl.FileDataset(path / "a.jsonl", count=False)
    if kind == "save":
        jdl.as_dataset(rows).save(path / "save")
        return jdl.FileDataset(path / "save")
    return jdl.as_dataset(rows)


@pytest.mark.parametrize("place", [0, 700])
@pytest.mark.parametrize(
    ("kind", "value", "other", "dtype"),
    [
        ("list", PATCH, [], np.float64),
        ("jsonl", PATCH, [], np.float64),
        ("save", PATCH, [], np.float64),
        ("parquet", PATCH, [], np.float32),
        ("list", np.float16(PATCH), np.zeros((0, 3)), np.float16),
        ("list", np.float16(PATCH), np.array([]), np.float16),
    ],
)
def test_text_only_stretches(tmp_path, kind, value, other, dtype, place):
    rows = documents((other, place), (value, 1), (other, 700 - place))
    packed = stored(kind, rows, tmp_path).pack_fields(ROOM)
    # A window has 128 rows, and starts with its longest document.
    expected = np.zeros((701, 2, 3), dtype)
    expected[place - place % 128, 0] = PATCH[0]
    assert_same_tree(whole(packed)["patches"], expected)
    loader, restored = (jdl.DataLoader(packed, "jax", 100) for _ in range(2))
    first(loader, 6)
    restored.load_state_dict(saved(loader))
    assert_same_tree(next(restored)["patches"], expected[600:700])
    for shard in range(2):
        loader = jdl.DataLoader(packed, "jax", 4, num_shards=2, shard_index=shard)
        patches = next(loader)["patches"]
        assert (patches.shape, patches.dtype) == ((4, 2, 3), dtype)


@pytest.mark.parametrize("is_stream", [False, True])
def test_whole_numbers_among_floats(backend, is_stream):
    rows = documents(([0.5], 1), ([1], 700))

    class Stream:
        def __iter__(self):
            return iter(rows)

    packed = jdl.as_dataset(Stream() if is_stream else rows).pack_fields(ROOM)
    loader, restored = (jdl.DataLoader(packed, backend, 100) for _ in range(2))
    first(loader, 6)
    restored.load_state_dict(saved(loader))
    assert_same_tree(next(restored)["patches"], np.tile([1.0, 0.0], (100, 1)))


def test_an_iterator_is_read_once():
    rows = iter(documents(([1], 3)))
    assert whole(jdl.as_dataset(rows).pack_fields(ROOM))["patches"].tolist() == [[1, 0]] * 3


def test_a_late_value_that_the_dtype_cannot_hold():
    dataset = jdl.as_dataset(documents(([1], 700), ([0.5], 1)))
    with pytest.raises(ValueError, match=r"row 700\) has 0.5.*int64.*np.asarray\(x, np.float64\)"):
        whole(dataset.pack_fields(ROOM))
    mended = dataset.map(lambda x: np.asarray(x, np.float64), field="patches")
    assert whole(mended.pack_fields(ROOM))["patches"][-2:].tolist() == [[1, 0], [0.5, 0]]


def test_a_field_that_is_always_empty(tmp_path):
    rows = documents(([], 3))
    typed = parquet(tmp_path, rows, pa.list_(pa.int64()))
    assert_same_tree(whole(typed.pack_fields(ROOM))["patches"], np.zeros((3, 2), np.int64))
    dataset = jdl.as_dataset(rows)
    with pytest.raises(ValueError, match=r"'patches' is empty.*reshape\(-1, 768\)"):
        next(jdl.DataLoader(dataset.repeat().pack_fields(ROOM)))
    mended = dataset.map(lambda x: np.asarray(x, np.float32).reshape(-1, 768), field="patches")
    assert_same_tree(whole(mended.pack_fields(ROOM))["patches"], np.zeros((3, 2, 768), np.float32))


def test_a_null_in_a_list_column(tmp_path):
    rows = documents((PATCH, 1), (None, 1), ([], 1))
    dataset = parquet(tmp_path, rows, pa.list_(pa.list_(pa.float32())))
    with pytest.raises(ValueError, match=r"row 1 .* has None.*filter"):
        whole(dataset.pack_fields(ROOM))
    batch = whole(dataset.filter(lambda row: row["patches"] is not None).pack_fields(ROOM))
    assert_same_tree(batch["patches"], np.float32([[*PATCH, [0, 0, 0]], [[0, 0, 0]] * 2]))


def test_pack_after_a_filter_has_removed_the_nulls(tmp_path):
    tokens = pa.array([[1, 2], None, [3]], pa.list_(pa.int32()))
    pq.write_table(pa.table({"input_ids": tokens}), tmp_path / "a.parquet")
    dataset = jdl.FileDataset(tmp_path).filter(lambda row: row["input_ids"] is not None)
    assert_same_tree(whole(dataset.pack(4, 0))["inputs"], np.int32([[1, 2, 3, 0]]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": [1, None], "patches": []}, r"has \[1, None\], which is no array"),
        ({"text": [1]}, "has no field 'patches'"),
        ({"text": [1], "patches": [], "id": 3}, r"also has the fields \['id'\]"),
        (None, "has no field"),
    ],
)
def test_the_document_at_fault_is_named(row, message):
    with pytest.raises(ValueError, match=rf"document \(row 2\) {message}"):
        whole(jdl.as_dataset([*documents(([1], 2)), row]).pack_fields(ROOM))


def test_the_order_of_lengths_decides_only_that_of_the_fields():
    rows = [{"a": [i] * (i % 4), "b": [i] * (i % 3 + 1)} for i in range(200)]
    loader, restored = (
        jdl.DataLoader(jdl.as_dataset(rows).pack_fields(room), "jax", 4, True, generator=0)
        for room in ({"a": 7, "b": 5}, {"b": 5, "a": 7})
    )
    next(loader)
    restored.load_state_dict(saved(loader))
    found, expected = next(restored), next(loader)
    assert list(found)[::3] == ["b", "a"]
    assert_same_tree({name: found[name] for name in expected}, expected)
