"""Images with masks, boxes and captions."""

import io
import json
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import jax_dataloader as jdl
from jax_dataloader.vision import (
    CenterCrop,
    Decode,
    ImageFolder,
    RandomCrop,
    RandomResizedCrop,
    Resize,
    Together,
)
from tests.media.pictures import difference, encoded, opened, photograph, tile, write_folder
from tests.support import assert_same_tree, whole

CROPS = [
    Decode(),
    Resize(31),
    Resize((90, 25)),
    Resize(64, max_size=70, interpolation="bicubic"),
    CenterCrop(30, flip=True),
    CenterCrop((70, 33), resize=45, flip=True),
    RandomCrop(40, padding=9, flip=True),
    RandomResizedCrop((33, 47), flip=True),
    RandomResizedCrop(96, interpolation="nearest"),
]


def in_format(corners, box_format, height, width):
    left, top, right, bottom = corners
    return {
        "xyxy": [left, top, right, bottom],
        "xywh": [left, top, right - left, bottom - top],
        "tfds": [top / height, left / width, bottom / height, right / width],
    }[box_format]


def as_corners(box, box_format, height, width):
    a, b, c, d = box
    return {
        "xyxy": [a, b, c, d],
        "xywh": [a, b, a + c, b + d],
        "tfds": [b * width, a * height, d * width, c * height],
    }[box_format]


@settings(max_examples=600)
@given(
    crop=st.sampled_from(CROPS),
    turn=st.integers(1, 8),
    box_format=st.sampled_from(["xyxy", "xywh", "tfds"]),
    place=st.tuples(*[st.integers(0, 35)] * 2, *[st.integers(4, 24)] * 2),
    seed=st.integers(0, 99),
)
def test_a_box_encloses_its_objects_mask(crop, turn, box_format, place, seed):
    top, left, height, width = place
    stored = np.zeros((48, 60), np.uint8)
    stored[top : top + height, left : left + width] = 255
    exif = Image.Exif()
    exif[0x0112] = turn
    image = encoded(np.dstack([stored] * 3), "JPEG", exif=exif, quality=100)
    upright = np.asarray(ImageOps.exif_transpose(opened(image)).convert("L")) > 127
    rows, columns = np.nonzero(upright)
    corners = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    row = {
        "image": image,
        "mask": encoded(upright.astype(np.uint8) * 15, "PNG"),
        "boxes": [in_format(corners, box_format, *upright.shape)],
        "labels": [7],
    }
    together = Together(crop, masks="mask", boxes="boxes", per_box="labels", box_format=box_format)
    moved = together(row, np.random.default_rng(seed))

    assert_same_tree(moved["image"], crop(image, np.random.default_rng(seed)))
    assert set(np.unique(moved["mask"])) <= {0, 15}
    grey = moved["image"][..., 0]
    assert moved["mask"][grey > 235].all() and not moved["mask"][grey < 20].any()
    assert moved["boxes"].dtype == np.float32 and moved["boxes"].shape == (len(moved["labels"]), 4)
    rows, columns = np.nonzero(moved["mask"])
    if len(rows):
        found = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        box = as_corners(moved["boxes"][0], box_format, *grey.shape)
        np.testing.assert_allclose(box, found, atol=0.501)  # a pixel counts by its centre
    else:
        for box in moved["boxes"]:
            left, top, right, bottom = as_corners(box, box_format, *grey.shape)
            assert min(right - left, bottom - top) < 1


PICTURE = np.full((40, 80, 3), 200, np.uint8)
OBJECTS = [[], [], [([8, 4, 16, 8], 3)], [([0, 0, 80, 40], 1), ([40, 20, 20, 10], 2)]]  # as xywh
HALF = Resize((20, 40))


def coco(folder):
    (folder / "a.png").write_bytes(encoded(PICTURE, "PNG"))
    rows = [
        {"file_name": "a.png", "objects": [{"bbox": b, "label": n, "rle": [[1]]} for b, n in each]}
        for each in OBJECTS
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ImageFolder(folder, metadata="rows.jsonl"), "xywh"


def as_fields(objects):
    return {"bbox": [box for box, _ in objects], "label": [label for _, label in objects]}


def hugging_face(folder):
    import datasets

    features = datasets.Features(
        image=datasets.Image(),
        objects={
            "bbox": datasets.List(datasets.List(datasets.Value("float64"))),
            "label": datasets.List(datasets.Value("int64")),
        },
    )
    rows = [{"image": Image.fromarray(PICTURE), "objects": as_fields(each)} for each in OBJECTS]
    datasets.Dataset.from_list(rows, features).to_parquet(folder / "a.parquet")
    return jdl.FileDataset(folder / "a.parquet"), "xywh"


def tar(folder):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for i, each in enumerate(OBJECTS):
            parts = {"png": encoded(PICTURE, "PNG"), "json": json.dumps(as_fields(each)).encode()}
            for suffix, data in parts.items():
                member = tarfile.TarInfo(f"{i}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    rows = jdl.FileDataset(folder / "a.tar")
    return rows.map(lambda row: {"image": row["png"], "objects": json.loads(row["json"])}), "xywh"


def tfds_folder(folder):
    from tests.files.prepared import prepare, tfds

    def record(box, label):
        corners = in_format(as_corners(box, "xywh", 40, 80), "tfds", 40, 80)
        return {"bbox": tfds.features.BBox(*corners), "label": label}

    features = {
        "image": tfds.features.Image(),
        "objects": tfds.features.Sequence({"bbox": tfds.features.BBoxFeature(), "label": np.int64}),
    }
    rows = [{"image": PICTURE, "objects": [record(*one) for one in each]} for each in OBJECTS]
    prepare(folder, features, {"train": rows}, shards=1)
    return jdl.TFDSDataset(folder, "train"), "tfds"


@pytest.mark.parametrize("write", [coco, hugging_face, tar, tfds_folder])
def test_detection_data_reaches_one_shape(write, backend, tmp_path):
    rows, box_format = write(tmp_path)
    together = Together(HALF, boxes="objects.bbox", per_box="objects.label", box_format=box_format)
    collate = jdl.PadCollate(shapes={"objects.bbox": (3, 4), "objects.label": (3,)})
    empty, full = jdl.DataLoader(rows.map(together), backend, 2, collate_fn=collate)
    boxes = np.zeros((2, 3, 4), np.float32)
    labels = np.zeros((2, 3), np.int64)
    assert_same_tree(empty["objects"], {"bbox": boxes, "label": labels})
    for row, objects in enumerate(OBJECTS[2:]):
        for i, (box, label) in enumerate(objects):
            corners = np.divide(as_corners(box, "xywh", 40, 80), 2)
            boxes[row, i] = in_format(corners, box_format, 20, 40)
            labels[row, i] = label
    np.testing.assert_allclose(full["objects"]["bbox"], boxes, atol=1e-5, strict=True)
    assert_same_tree(full["objects"]["label"], labels)
    assert empty["image"].shape == full["image"].shape == (2, 20, 40, 3)


def test_a_box_outside_the_crop_goes_with_its_entries():
    stack = np.zeros((2, 40, 80), bool)
    stack[0, :5, :5] = stack[1, 15:25, 35:60] = True
    row = {"image": PICTURE, "masks": stack, "boxes": [[0, 0, 5, 5], [35, 15, 60, 25]]}
    row |= {"names": ["gone", "kept"], "id": 4}
    options = {"masks": "masks", "boxes": "boxes", "per_box": ["masks", "names"]}
    moved = Together(CenterCrop(20), **options)(row)
    expected = {"image": PICTURE[:20, :20], "masks": stack[1:, 10:30, 30:50]}
    expected |= {"boxes": np.float32([[5, 5, 20, 15]]), "names": ["kept"], "id": 4}
    assert_same_tree(moved, expected)


SIX = [[x, 15, x + 4, 25] for x in (0, 32, 10, 38, 70, 44)]  # every other one is in the middle


def test_tfds_lists_follow_their_boxes(backend, tmp_path):
    from tests.files.prepared import prepare, tfds

    kinds = {"area": np.int64, "bbox": tfds.features.BBoxFeature(), "is_crowd": np.bool_}
    objects = [
        {"area": i, "bbox": tfds.features.BBox(*in_format(box, "tfds", 40, 80)), "is_crowd": i == 3}
        for i, box in enumerate(SIX)
    ]
    features = {"image": tfds.features.Image(), "objects": tfds.features.Sequence(kinds)}
    prepare(tmp_path, features, {"train": [{"image": PICTURE, "objects": objects}]}, shards=1)
    together = Together(CenterCrop(20), boxes="objects.bbox", box_format="tfds")
    rows = jdl.TFDSDataset(tmp_path, "train").map(together)
    moved = whole(rows, backend, collate_fn=jdl.PadCollate())["objects"]
    assert moved["bbox"].shape == (1, 3, 4)
    assert_same_tree(moved["area"], np.int64([[1, 3, 5]]))
    assert_same_tree(moved["is_crowd"], np.array([[False, True, False]]))


@pytest.mark.parametrize("table", [False, True])
def test_every_kind_of_list_follows(table):
    import pyarrow as pa

    objects = {
        "bbox": SIX,
        "name": list("abcdef"),
        "polygon": [[0.5] * n for n in range(6)],
        "more": {"id": [*range(6)], "image_id": 7},
        "source": "camera",
    }
    rows = [{"image": encoded(PICTURE), "objects": objects, "size": [40, 80]}] * 2
    dataset = jdl.as_dataset(pa.Table.from_pylist(rows) if table else rows)
    row = dataset.map(Together(CenterCrop(20), boxes="objects.bbox"))[1]
    moved = row["objects"]
    assert moved["name"] == ["b", "d", "f"] and list(map(len, moved["polygon"])) == [1, 3, 5]
    assert list(moved["more"]["id"]) == [1, 3, 5] and moved["more"]["image_id"] == 7
    assert moved["source"] == "camera" and list(row["size"]) == [40, 80]


def test_lists_that_cannot_follow():
    together = Together(CenterCrop(20), boxes="target.boxes")
    with pytest.raises(ValueError, match="'target.size' has 2 entries.*move it to another dict"):
        together({"image": PICTURE, "target": {"boxes": SIX, "size": [40, 80]}})
    both = Together(CenterCrop(20), boxes=["a.boxes", "a.heads"])
    with pytest.raises(ValueError, match="'a.id' lies beside several fields of boxes"):
        both({"image": PICTURE, "a": {"boxes": SIX, "heads": SIX, "id": [*range(6)]}})
    apart = Together(CenterCrop(20), boxes=["a.boxes", "b.heads"])
    row = {"image": PICTURE, "a": {"boxes": SIX, "id": [*range(6)]}, "b": {"heads": SIX[:1]}}
    assert apart(row)["a"]["id"].tolist() == [1, 3, 5]


def test_the_image_is_as_without_the_others_on_any_workers(backend):
    mask = np.random.default_rng(0).choice(np.uint8([0, 1, 15, 255]), (70, 90))
    palette = Image.fromarray(mask).convert("P")
    rows = jdl.as_dataset([{"image": encoded(tile(0)), "mask": encoded(palette, "PNG")}] * 8)
    crop = RandomResizedCrop(32, flip=True)
    alone = whole(rows.map(crop, field="image"))["image"]
    both = whole(rows.map(Together(crop, masks="mask")), backend, num_workers=2)
    assert_same_tree(both["image"], alone)
    assert both["mask"].shape == (8, 32, 32) and set(np.unique(both["mask"])) == {0, 1, 15, 255}


def test_a_masks_padding():
    row = {"image": PICTURE[:2, :2], "mask": np.ones((2, 2), np.uint8)}
    moved = Together(CenterCrop((2, 4)), masks="mask", mask_fill=255)(row)
    assert moved["mask"].tolist() == [[255, 1, 1, 255]] * 2
    with pytest.raises(ValueError, match="uint8, which can't hold mask_fill=-1"):
        Together(CenterCrop(4), masks="mask", mask_fill=-1)(row)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh"])
def test_fractions_are_not_taken_for_pixels(box_format):
    move = Together(Resize((80, 160)), boxes="b", box_format=box_format)
    with pytest.raises(ValueError, match="seems to be from 0 to 1.*Multiply"):
        move({"image": PICTURE, "b": [[0, 0, 1, 1], [0.5, 0.4, 0.6, 0.7]]})
    # The first pixel, what a crop leaves in the corner, and a speck beside a true box.
    for boxes in [[0, 0, 1, 1]], [[0, 0, 0.5, 0.25]], [[0.25, 0.25, 0.5, 0.5], [1, 1, 9, 9]]:
        assert np.array_equal(move({"image": PICTURE, "b": boxes})["b"], np.multiply(boxes, 2))


def test_mistakes():
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = {"image": encoded(PICTURE, exif=exif), "mask": PICTURE[..., 0]}
    with pytest.raises(ValueError, match="'mask' is 40 x 80, but its image is 80 x 40.*exif=False"):
        Together(HALF, masks="mask")(turned)
    with pytest.raises(ValueError, match="ends before it starts.*'xywh'"):
        Together(HALF, boxes="b")({"image": PICTURE, "b": [[40, 20, 20, 10]]})
    with pytest.raises(ValueError, match="seems to be in pixels"):
        Together(HALF, boxes="b", box_format="tfds")({"image": PICTURE, "b": [[0, 0, 20, 10]]})
    with pytest.raises(ValueError, match="'n' has 2 entries, but there are 1 boxes"):
        Together(HALF, boxes="b", per_box="n")({"image": PICTURE, "b": [[0, 0, 2, 1]], "n": [1, 2]})
    with pytest.raises(ValueError, match="no effect without boxes"):
        Together(HALF, per_box="labels")


@pytest.mark.parametrize("size", [100, 224, 600])
@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_bicubic_is_pillows(size, form):
    data = encoded(photograph(), form)
    width = int(size * 640 / 427)
    left = round((width - size) / 2)
    theirs = opened(data).resize((width, size), Image.BICUBIC)
    assert difference(Resize(size, interpolation="bicubic")(data), theirs) < 0.1
    ours = CenterCrop(size, resize=size, interpolation="bicubic")(data)
    assert difference(ours, theirs.crop((left, 0, left + size, size))) < 0.1


def test_max_size_and_nearest():
    assert Resize(60, max_size=100)(PICTURE).shape == (50, 100, 3)
    assert Resize(20, max_size=100)(PICTURE).shape == (20, 40, 3)
    doubled = Resize((2, 4), interpolation="nearest")(np.uint8([[1, 15]]))
    assert doubled.tolist() == [[1, 1, 15, 15]] * 2


def test_a_clip_has_one_draw(backend):
    frame = np.asarray(tile(0))
    crop = RandomResizedCrop(16, flip=True)
    alone = whole(jdl.as_dataset([frame] * 5).map(crop))
    for clip in (np.stack([frame] * 3), [frame] * 3, [encoded(frame, "PNG")] * 3):
        clips = whole(jdl.as_dataset([{"x": clip}] * 5).map(crop, field="x"), backend)
        assert_same_tree(clips["x"], np.stack([alone] * 3, 1))


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "parquet", "table"])
def test_captions(kind, backend, tmp_path):
    import pandas as pd

    write_folder(tmp_path)
    table = pd.DataFrame(
        {"path": ["dog/04.jpg", "cat/00.jpg"], "text": ["Ein Hündchen, nass", "=1"]}
    )
    table.to_csv(tmp_path / "a.csv", index=False, encoding="utf-8-sig")
    table.to_csv(tmp_path / "a.tsv", index=False, sep="\t")
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    metadata = table if kind == "table" else f"a.{kind}"
    batch = whole(ImageFolder(tmp_path, metadata=metadata, path_column="path"), backend)
    assert_same_tree(batch, {"image": [encoded(tile(4)), encoded(tile(0))], "text": [*table.text]})


def test_mistakes_in_metadata(tmp_path):
    write_folder(tmp_path)
    with pytest.raises(FileNotFoundError, match="Row 1 of metadata names .*cat/99.jpg"):
        ImageFolder(tmp_path, metadata={"file_name": ["cat/00.jpg", "cat/99.jpg"]})
    with pytest.raises(ValueError, match="must give a path under the folder"):
        ImageFolder(tmp_path / "cat", metadata={"file_name": ["../dog/04.jpg"]})
    with pytest.raises(ValueError, match=r"path_column=. Its columns are \['path'\]"):
        ImageFolder(tmp_path, metadata={"path": ["cat/00.jpg"]})


def test_some_classes(tmp_path):
    write_folder(tmp_path)
    assert ImageFolder(tmp_path, classes=["dog"], others="skip").labels.tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="others='skip'"):
        ImageFolder(tmp_path, classes=["dog"])


def test_a_mask_for_each_frame():
    masks = np.random.default_rng(0).integers(0, 9, (6, 20, 24), np.uint8)
    row = {"image": np.zeros((6, 20, 24, 3), np.uint8), "mask": masks}
    with pytest.raises(ValueError, match="'mask' holds several masks"):
        Together(CenterCrop(8), masks="mask")(row)
    expected = masks[:, 6:14, 8:16]
    assert_same_tree(Together(CenterCrop(8), masks="mask", per_box="mask")(row)["mask"], expected)
    row["mask"] = np.stack(masks, -1)
    assert_same_tree(Together(CenterCrop(8), masks="mask")(row)["mask"], np.stack(expected, -1))
