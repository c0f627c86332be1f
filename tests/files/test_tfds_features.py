"""TFDS's rarer features, against TFDS's own reader; and TFRecord's rarer forms."""

import numpy as np
import pytest
import tensorflow as tf

import jax_dataloader as jdl
from tests.files.prepared import prepare, tfds
from tests.support import assert_same_tree, whole

F = tfds.features
FEATURES = {
    "pair": F.Translation(["en", "de"]),
    "many": F.TranslationVariableLanguages(["en", "de"]),
    "depth": F.Image(shape=(None, None, 1), dtype=np.float32),
    "labels": F.LabeledImage(shape=(None, None, 1), labels=3),
    "sound": F.Audio(),
    "video": F.Video((None, 4, 4, 3)),
    "maybe": F.Tensor(shape=(2,), dtype=np.int32, optional=True),
    "deep": F.Sequence(F.Sequence(np.int64)),
    "words": F.Sequence(F.Sequence(F.Text())),
    "masks": F.Sequence(F.Tensor(shape=(None, None), dtype=np.uint8, encoding="zlib")),
    "steps": F.Dataset({"action": np.float32, "stack": F.Sequence(np.int32, length=2)}),
}


def row(i):
    return {
        "pair": {"en": f"e{i}", "de": "ü"},
        "many": {"en": ["a", "b"], "de": "c"},
        "depth": np.full((2, 3, 1), i + 0.25, np.float32),
        "labels": np.full((2, 2, 1), i % 3, np.uint8),
        "sound": np.arange(i + 1),
        "video": np.full((i + 1, 4, 4, 3), i, np.uint8),
        "maybe": None if i % 2 else [i, i],
        "deep": [[i], [], [1, 2]][: i + 1],
        "words": [["a"], ["b", "c"]],
        "masks": [np.ones((i + 1, 2), np.uint8)] * (i + 1),
        "steps": [{"action": j / 2, "stack": [i, j]} for j in range(i + 1)],
    }


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    splits = {"train": list(map(row, range(3))), "test": [row(3)]}
    return prepare(tmp_path_factory.mktemp("tfds"), FEATURES, splits, shards=1)


def test_the_values_are_those_of_tfds(builder):
    ours, decode = jdl.TFDSDataset(builder.data_dir, "train"), jdl.vision.Decode(None)
    # TFDS's reader can't decode a fixed stack in steps, so that is compared with what was written.
    readable = tfds.decode.PartialDecoding(set(FEATURES) - {"steps"})
    for i, theirs in enumerate(builder.as_dataset(split="train", decoders=readable)):
        mine = ours[i]
        for name in ("depth", "sound", "maybe"):
            assert_same_tree(mine[name], theirs[name].numpy())
        assert mine["pair"] == {k: v.numpy().decode() for k, v in theirs["pair"].items()}
        assert mine["many"] == {"language": ["de", "en", "en"], "translation": ["c", "a", "b"]}
        assert mine["deep"] == theirs["deep"].to_list() and mine["words"] == row(i)["words"]
        assert_same_tree(decode(mine["labels"]), theirs["labels"].numpy()[..., 0])
        assert_same_tree(np.stack(list(map(decode, mine["video"]))), theirs["video"].numpy())
        stacks = np.int32([step["stack"] for step in row(i)["steps"]])
        assert_same_tree(mine["steps"]["stack"], stacks)


def test_dotted_columns_and_padded_masks(builder, backend):
    dataset = jdl.TFDSDataset(builder.data_dir, "train", columns=["steps.action", "masks"])
    batch = whole(dataset, backend, collate_fn=jdl.PadCollate())
    assert_same_tree(batch["steps"], {"action": np.tril(np.float32([[0, 0.5, 1]] * 3))})
    assert batch["masks"].shape == (3, 3, 3, 2) and batch["masks"].sum() == 28


@pytest.mark.parametrize(
    ("split", "rows"), [("all", "0123"), ("train+test", "0123"), ("test + train[1:]", "312")]
)
def test_sums_of_splits(builder, split, rows):
    dataset = jdl.TFDSDataset(builder.data_dir, split, columns=["pair.en"])
    found = "".join(text[1] for text in whole(dataset)["pair"]["en"])
    assert found == rows or (split == "all" and sorted(found) == list(rows))
    assert sorted(whole(dataset, shuffle=True)["pair"]["en"]) == sorted(f"e{i}" for i in rows)
    assert "-test." in dataset.locate(found.index("3"))[0]


@pytest.mark.parametrize("name", ["a.tfrecord.zz", "a.tfrecord"])
def test_zlib_and_a_feature_that_is_absent(tmp_path, name):
    with tf.io.TFRecordWriter(str(tmp_path / name), "ZLIB") as writer:
        for i in range(300):
            example = tf.train.Example()
            example.features.feature["id"].int64_list.value.append(i)
            if i % 2:
                example.features.feature["boxes"].float_list.value.append(i)
            writer.write(example.SerializeToString())
    dataset = jdl.FileDataset(tmp_path).map(jdl.ParseExample({"id": (), "boxes": (-1,)}))
    batch = whole(dataset)
    assert batch["id"].tolist() == list(range(300)) and dataset[299]["id"] == 299
    assert_same_tree(batch["boxes"][:2], [np.float32([]), np.float32([1])])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"{name}.*cut short"):
        jdl.FileDataset(tmp_path)


def test_text_that_is_not_utf_8(tmp_path):
    rows = [{"word": b"caf\xe9", "number": 1}]
    features = {"word": F.Text(), "number": np.int32}
    folder = prepare(tmp_path, features, {"train": rows}, shards=1).data_dir
    dataset = jdl.TFDSDataset(folder, "train")
    with pytest.raises(ValueError, match=r"(?s)row 0.*'word'.*UTF-8.*\{'word': \(-1,\)\}"):
        whole(dataset)
    parsed = jdl.FileDataset(dataset.files).map(jdl.ParseExample({"word": (-1,)}))
    assert parsed[0] == {"word": [b"caf\xe9"]}
    assert jdl.TFDSDataset(folder, "train", columns=["number"])[0] == {"number": 1}
