"""TFRecord, ArrayRecord and Examples, written by their makers."""

import struct
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from array_record.python.array_record_module import ArrayRecordReader
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.files.records import RECORDS, array_record, tfrecord
from tests.files.written import in_memory
from tests.support import assert_same_tree, python, saved, whole


def example(**features):
    def feature(values):
        if values is None:
            return tf.train.Feature()
        kind = {"i": "int64", "f": "float"}.get(np.asarray(values).dtype.kind, "bytes")
        return tf.train.Feature(**{f"{kind}_list": {"value": values}})

    made = tf.train.Features(feature={name: feature(values) for name, values in features.items()})
    return tf.train.Example(features=made).SerializeToString()


@pytest.mark.parametrize(
    "name, compression, options",
    [
        ("a.tfrecord", "", {}),
        ("a.tfrecords-00000-of-00001", "", {}),
        ("a.tfrecord.gz", "GZIP", {}),
        ("a.tfrecord.gz-00000-of-00001", "GZIP", {}),
        ("a.tfrecord", "GZIP", {}),
        ("train-00000-of-00001", "", {"format": "tfrecord"}),
        ("a.dat", "", {"format": ".tfrecord"}),
    ],
)
def test_tfrecord(tmp_path, name, compression, options, backend):
    path = tfrecord(tmp_path / name, RECORDS, compression)
    (tmp_path / "README.md").write_text("Notes")
    assert list(tf.data.TFRecordDataset(path, compression).as_numpy_iterator()) == RECORDS
    for folder in (tmp_path, in_memory(tmp_path)):
        dataset = jdl.FileDataset(folder, **options)
        batch = whole(dataset, backend, shuffle=True, with_info=True)
        assert batch.data == [RECORDS[i] for i in batch.index] and len(set(batch.index)) == 300
        assert dataset[299] == RECORDS[299]


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_array_record(tmp_path, backend, worker_type):
    for i in range(2):
        array_record(tmp_path / f"a.array_record-0000{i}-of-00002", RECORDS[150 * i :][:150])
    dataset, workers = jdl.FileDataset(tmp_path), {"num_workers": 2, "worker_type": worker_type}
    assert whole(dataset, backend)[150:] == ArrayRecordReader(dataset.files[1]).read_all()
    order = whole(np.arange(300), shuffle=True)
    assert whole(dataset, backend, shuffle=True, **workers) == [RECORDS[i] for i in order]
    assert sorted(whole(dataset, shuffle=True, shuffle_buffer=50)) == sorted(RECORDS)


def test_array_record_in_large_groups_or_damaged(tmp_path):
    with pytest.warns(UserWarning, match="group_size:1"):
        assert (
            whole(
                jdl.FileDataset(array_record(tmp_path / "a.arrayrecord", options="group_size:100"))
            )
            == RECORDS
        )
    data = array_record(path := tmp_path / "b.arrayrecord").read_bytes()
    for damaged in (data[:-100], data[:999] + b"xx" + data[1001:], b"abc"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="Cannot read .*b.arrayrecord"):
            whole(jdl.FileDataset(path))


def test_tfrecords_resume_on_shards(tmp_path):
    for i in range(4):
        tfrecord(tmp_path / f"{i}.tfrecord", [b"%d" % n for n in range(150 * i, 150 * i + 150)])
    seen = []
    for shard in range(2):
        options = {"shuffle_buffer": 40, "num_shards": 2, "shard_index": shard}
        one, other = (
            jdl.DataLoader(jdl.FileDataset(tmp_path), "jax", 7, True, **options) for _ in "ab"
        )
        batches = iter(one)
        seen += [row for _ in range(20) for row in next(batches)]
        other.load_state_dict(saved(one))
        seen += [row for batch in other for row in batch]
    assert sorted(map(int, seen)) == list(range(600))


def test_refusals(tmp_path):
    for i in (0, 1, 3):
        tfrecord(tmp_path / f"train-0000{i}-of-00004")
    with pytest.raises(ValueError, match="format="):
        jdl.FileDataset(tmp_path)
    with pytest.raises(FileNotFoundError, match="train-00002-of-00004 is missing"):
        jdl.FileDataset(tmp_path, format="tfrecord")
    assert len(jdl.FileDataset(tmp_path / "train-*", format="tfrecord")) == 900
    with pytest.raises(ValueError, match="train-00000.*max_row_bytes=8"):
        jdl.FileDataset(tmp_path / "train-*", format="tfrecord", max_row_bytes=8)
    with pytest.raises(ValueError, match="format must be one of"):
        jdl.FileDataset(tmp_path, format="xlsx")


@settings(max_examples=150)
@given(
    st.sampled_from(["", "GZIP"]), st.sampled_from(["flip", "cut", "insert", "length"]), st.data()
)
def test_damage_gives_the_right_rows_or_names_the_file(tmp_path_factory, compression, damage, data):
    path = tfrecord(tmp_path_factory.mktemp("damaged") / "a.tfrecord", RECORDS, compression)
    content = bytearray(path.read_bytes())
    at = data.draw(st.integers(1, len(content) - 8))
    if damage == "flip":
        content[at] ^= data.draw(st.integers(1, 255))
    elif damage == "length":
        struct.pack_into("<Q", content, at, 2 ** data.draw(st.integers(20, 63)))
    else:
        content[at:] = b"" if damage == "cut" else b"\0" + content[at:]
    path.write_bytes(content)
    jdl.FileDataset(tfrecord(path.with_name("warm.tfrecord"), [b""]))
    tracemalloc.start()
    try:
        rows = whole(jdl.FileDataset(path))
    except ValueError as error:
        assert str(path) in str(error)
    else:  # nothing marks a TFRecord's end, so a cut between two records can't be seen
        assert rows == (RECORDS[: len(rows)] if damage == "cut" and not compression else RECORDS)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20e6


def test_examples_are_parsed_as_tensorflow_does(backend):
    rng, shapes = np.random.default_rng(0), {"n": (), "pose": (2, 20), "name": (), "words": (2,)}
    records = [
        example(
            n=[-(2**63) + i], pose=rng.random(40), name=[b"a\0"], words=[b"", b"\xff"], unused=[1]
        )
        for i in range(5)
    ]
    types = {"n": tf.int64, "pose": tf.float32, "name": tf.string, "words": tf.string}
    theirs = tf.io.parse_example(
        records, {k: tf.io.FixedLenFeature(shapes[k], types[k]) for k in types}
    )
    expected = {
        k: theirs[k].numpy().tolist() if types[k] == tf.string else theirs[k].numpy()
        for k in shapes
    }
    assert_same_tree(
        whole(jdl.as_dataset(records).map(jdl.ParseExample(shapes)), backend), expected
    )


def test_axes_of_any_length():
    records = [example(x=values, y=[1, 2], z=[b"a"]) for values in ([0.5, 1.5], np.zeros(0), None)]
    parse = jdl.ParseExample({"x": (-1,), "y": (2, -1), "z": (-1,)})
    expected = {
        "x": [np.float32([0.5, 1.5]), *[np.float32([])] * 2],
        "y": [np.array([[1], [2]])] * 3,
        "z": [[b"a"]] * 3,
    }
    assert_same_tree(whole(jdl.as_dataset(records).map(parse)), expected)
    assert_same_tree(
        jdl.ParseExample()(records[1]), {"x": np.float32([]), "y": np.array([1, 2]), "z": [b"a"]}
    )


@pytest.mark.parametrize(
    "record, cause",
    [
        (example(y=[1]), r"no feature 'x'. Its features are \['y'\]"),
        (example(x=[1, 2, 3]), r"'x' has 3 values, which don't fit the shape \(4,\)"),
        (b"not an Example", "not a tf.train.Example"),
    ],
)
def test_a_bad_example_is_named_or_skipped(tmp_path, record, cause):
    path = tfrecord(tmp_path / "a.tfrecord", [example(x=[1, 2, 3, 4]), record])
    dataset = jdl.FileDataset(path).map(jdl.ParseExample({"x": (4,)}))
    with pytest.raises(ValueError, match=f"a.tfrecord, row 1.*{cause}"):
        whole(dataset)
    with pytest.warns(UserWarning, match="Skipped row 1"):
        assert whole(dataset, on_error="skip")["x"].tolist() == [[1, 2, 3, 4]]


def test_bad_shapes():
    for shapes in ({"x": 3}, {"x": (-1, -1)}, {"x": (None,)}, ["x"]):
        with pytest.raises((TypeError, ValueError), match="shape|axis"):
            jdl.ParseExample(shapes)


@pytest.mark.slow
def test_tensorflow_may_be_imported_later():
    script = f"""
import sys, jax_dataloader as jdl
before = jdl.ParseExample()(record := {example(x=[1])!r})
assert "tensorflow" not in sys.modules
import tensorflow as tf
print(before, jdl.ParseExample()(record), tf.train.Example.FromString(record).features.feature["x"].int64_list.value)
"""
    assert python("-c", script) == "{'x': array([1])} {'x': array([1])} [1]\n"
