"""TFDSDataset, against TFDS's own reader."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

import jax_dataloader as jdl
from tests.files.prepared import prepare
from tests.files.written import in_memory
from tests.media.pictures import photograph
from tests.stores.web import web_server
from tests.support import ROOT, assert_same_tree, whole

F = tfds.features
FEATURES = {
    "id": np.int32,
    "flag": np.bool_,
    "big": np.uint64,
    "double": F.Scalar(np.float64),
    "half": F.Tensor(shape=(2,), dtype=np.float16),
    "small": F.Tensor(shape=(None, 2), dtype=np.uint8),
    "last axis": F.Tensor(shape=(2, None), dtype=np.int16),
    "raw": F.Tensor(shape=(2,), dtype=np.float64, encoding="bytes"),
    "zipped": F.Tensor(shape=(None, 2), dtype=np.bool_, encoding="zlib"),
    "any shape": F.Tensor(shape=(None, None), dtype=np.uint16, encoding="zlib"),
    "string": F.Tensor(shape=(), dtype=np.str_),
    "meta": {"text": F.Text(), "coarse/label": F.ClassLabel(names=["a b", "é"])},
    "image": F.Image(),
    "two": F.Sequence(np.int8, length=2),
    "objects": F.Sequence({"box": F.BBoxFeature(), "label": F.ClassLabel(num_classes=3)}),
    "steps": F.Dataset(
        {
            "action": F.Tensor(shape=(2,), dtype=np.float32),
            "is_last": np.bool_,
            "observation": {
                "image": F.Image(),
                "depth": F.Tensor(shape=(2, 2), dtype=np.float32, encoding="zlib"),
                "order": F.Text(),
            },
        }
    ),
}


def row(i):
    image, n = np.full((3, 4, 3), i, np.uint8), i % 3
    seen = {"image": image, "depth": np.full((2, 2), i, np.float32), "order": "go"}
    return {
        **{"id": i, "flag": i % 2 == 0, "big": np.uint64(2**64 - 1 - i), "double": i / 3},
        **{"half": np.float16([i, 0.1]), "small": np.full((n, 2), 200, np.uint8)},
        **{"last axis": np.full((2, n + 1), -i, np.int16), "raw": np.array([i, 1 / 3])},
        **{"zipped": np.ones((n + 1, 2), bool), "any shape": np.full((n + 1, 2), i, np.uint16)},
        **{"string": "x", "meta": {"text": "é" * n, "coarse/label": i % 2}, "image": image},
        "two": [-1, i],
        "objects": [{"box": F.BBox(0.0, 0.25, 0.5, 1.0), "label": k} for k in range(n)],
        "steps": [{"action": [i, k], "is_last": k == n, "observation": seen} for k in range(n + 1)],
    }


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    splits = {"train": list(map(row, range(25))), "test": list(map(row, range(3)))}
    return prepare(tmp_path_factory.mktemp("tfds"), FEATURES, splits)


def their_rows(builder, split):
    config = tfds.ReadConfig(interleave_cycle_length=1)
    for each in tfds.as_numpy(builder.as_dataset(split=split, read_config=config)):
        steps = list(each["steps"])
        seen = {
            key: [step["observation"][key] for step in steps] for key in steps[0]["observation"]
        }
        seen = {
            **seen,
            "depth": np.stack(seen["depth"]),
            "order": [text.decode() for text in seen["order"]],
        }
        each["steps"] = {
            key: np.stack([step[key] for step in steps]) for key in ("action", "is_last")
        }
        each["steps"]["observation"], each["meta"]["text"] = seen, each["meta"]["text"].decode()
        yield each


def decoded(dataset, decode=jdl.vision.Decode()):  # noqa: B008
    frames = dataset.map(lambda frames: list(map(decode, frames)), field="steps.observation.image")
    return frames.map(decode, field="image")


def test_rows_are_what_tfds_gives(builder):
    ours, theirs = jdl.TFDSDataset(builder.data_dir, "train"), list(their_rows(builder, "train"))
    assert_same_tree([decoded(ours)[i] for i in range(25)], theirs)
    assert ours.class_names("meta.coarse/label") == ["a b", "é"]
    assert ours.class_names("objects.label") == ["0", "1", "2"]
    with pytest.raises(
        ValueError, match=r"The labels are \['meta.coarse/label', 'objects.label'\]"
    ):
        ours.class_names("id")


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_both_formats_give_the_same_batches(builder, tmp_path, backend, worker_type):
    other = prepare(tmp_path, FEATURES, {"train": list(map(row, range(25)))}, "array_record")
    expected = whole(jdl.TFDSDataset(builder.data_dir, "train"))
    for folder in (builder.data_dir, other.data_dir):
        batch = whole(
            jdl.TFDSDataset(folder, "train"), backend, num_workers=1, worker_type=worker_type
        )
        assert_same_tree(batch, expected)
    assert expected["two"].shape == (25, 2) and type(expected["steps"]["action"]) is list
    padded = whole(
        jdl.TFDSDataset(other.data_dir, "train", columns=["objects"]), collate_fn=jdl.PadCollate()
    )
    assert padded["objects"]["box"].shape == (25, 2, 4)


@pytest.mark.parametrize(
    "part", [":90%", "10%:50%", "-30%:", "2.5%:", "3:20", "-5:", ":-1", "9:10"]
)
def test_slices_are_tfdss(builder, part):
    dataset = jdl.TFDSDataset(os.path.dirname(builder.data_dir), f"train[{part}]", columns=["id"])
    expected = [each["id"] for each in their_rows(builder, f"train[{part}]")]
    assert whole(dataset)["id"].tolist() == expected == sorted(whole(dataset, shuffle=True)["id"])
    file, within = dataset.locate(-1)
    assert (
        jdl.ParseExample({"id": ()})(jdl.FileDataset(file)[within])["id"]
        == expected[-1]
        == dataset[-1]["id"]
    )


def test_many_shards_are_not_read_to_count_and_two_hosts_see_each_row_once(tmp_path):
    prepare(tmp_path, {"id": np.int64}, {"train": [{"id": i} for i in range(2000)]}, shards=32)
    with web_server(tmp_path) as server:
        dataset = jdl.TFDSDataset(f"{server.url}/made_up", "train")
        assert server.sent < 2000
        hosts = [
            list(jdl.DataLoader(dataset, "jax", 64, True, num_shards=2, shard_index=i))
            for i in (0, 1)
        ]
    assert sorted(i for host in hosts for batch in host for i in batch["id"]) == list(range(2000))
    assert len(hosts[0]) == len(hosts[1])


def test_refusals(builder, tmp_path):
    for split, cause in [
        ("val", r"\['train', 'test'\]"),
        ("train[:26]", "25 rows"),
        ("train[1:50%]", "percent"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jdl.TFDSDataset(builder.data_dir, split)
    with pytest.raises(ValueError, match="no feature 'nope'"):
        jdl.TFDSDataset(builder.data_dir, "train", columns=["nope"])
    with pytest.raises(ValueError, match="TFDSDataset"):
        jdl.FileDataset(builder.data_dir)
    for version in ("1.0.0", "2.0.0"):
        copy = shutil.copytree(builder.data_dir, tmp_path / version)
    with pytest.raises(ValueError, match="1.0.0.*2.0.0"):
        jdl.TFDSDataset(tmp_path, "train")
    shutil.copy(
        copy / "made_up-test.tfrecord-00000-of-00003",
        shard := copy / "made_up-train.tfrecord-00001-of-00003",
    )
    with pytest.raises(ValueError, match=f"{shard.name} has 1 rows"):
        jdl.TFDSDataset(copy, "train")
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        jdl.TFDSDataset(in_memory(copy), "train")


def test_other_features_are_refused_by_name(tmp_path):
    features = {"id": np.int64, "own": F.Text()}
    folder = prepare(tmp_path, features, {"train": [{"id": 7, "own": "a"}]}, shards=1).data_dir
    described = Path(folder, "features.json")
    described.write_text(described.read_text().replace("text_feature.Text", "mine.OwnKind"))
    with pytest.raises(ValueError, match="feature 'own', of type OwnKind.*columns="):
        jdl.TFDSDataset(folder, "train")
    assert jdl.TFDSDataset(folder, "train", columns=["id"])[0] == {"id": 7}


def test_the_manuals_imagenet_port(tmp_path):
    cells = json.loads((ROOT / "nbs/migrating.ipynb").read_text())["cells"]
    blocks = re.findall(
        r"```python\n(.*?)```", "".join(line for cell in cells for line in cell["source"]), re.S
    )
    features = {"image": F.Image(encoding_format="jpeg"), "label": F.ClassLabel(num_classes=128)}
    rows = [{"image": np.asarray(photograph().reduce(4)), "label": i} for i in range(128)]
    path, found = prepare(tmp_path, features, {"train": rows}, ordered=False).data_dir, []
    for block in blocks:
        exec(block, names := {"path": path})
        found.append([next(names["batches"]) for _ in range(4)])
    assert len(found) == 2
    for batches in found:
        assert batches[0]["image"].shape == (64, 224, 224, 3)
        assert len({label for batch in batches for label in batch["label"]}) > 100
    assert abs(np.subtract(*(np.mean([batch["image"] for batch in each]) for each in found))) < 8
