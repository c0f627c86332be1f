"""ImageFolder, and the transforms under a loader."""

import shutil
import tarfile
import zlib

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader.vision import CenterCrop, Decode, ImageFolder, RandomCrop, RandomResizedCrop
from tests.media.pictures import encoded, opened, photograph, tile, write_folder
from tests.support import Items, Rows, assert_same_tree, count_calls, first, python, saved, whole

CROP = RandomResizedCrop(16, flip=True)
JPEGS, LABELS = [encoded(tile(i)) for i in range(6)], [0, 0, 0, 1, 1, 1]


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "photos")


def images_of(loader):
    return np.concatenate([batch["image"] for batch in loader])


def test_a_folder_as_people_have_it(root, tmp_path):
    (root / "cat/deeper").mkdir()
    (root / "cat/00.jpg").rename(root / "cat/deeper/00.JPG")
    (root / "dog").rename(tmp_path / "elsewhere")
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    for name in ("cow", ".ipynb_checkpoints", "cat/.ipynb_checkpoints", "__MACOSX"):
        (root / name).mkdir()
    for name in (".DS_Store", "Thumbs.db", "._01.jpg", ".ipynb_checkpoints/01.jpg"):
        (root / "cat" / name).write_text("no image")
    dataset = ImageFolder(root)
    assert dataset.classes == ["cat", "cow", "dog"] and dataset.labels.tolist() == [
        0,
        0,
        0,
        2,
        2,
        2,
    ]
    assert dataset.files[2] == f"{root}/cat/deeper/00.JPG" == dataset.locate(2)[0]
    assert_same_tree(dataset[5], {"image": JPEGS[5], "label": 2})


def test_classes(root):
    assert ImageFolder(root, classes=["dog", "ant", "cat"]).labels.tolist() == [2, 2, 2, 0, 0, 0]
    assert whole(ImageFolder(root / "cat")) == {"image": JPEGS[:3]}
    with pytest.raises(ValueError, match=r"\['dog'\], which classes lacks"):
        ImageFolder(root, classes=["cat"])
    with pytest.raises(ValueError, match="no class's subfolder"):
        ImageFolder(root / "cat", classes=["cat"])
    with pytest.raises(FileNotFoundError, match="no folder"):
        ImageFolder(root / "bird")
    shutil.copy(root / "cat/00.jpg", root)
    with pytest.raises(ValueError, match="1 images lie directly.*classes="):
        ImageFolder(root)
    assert len(ImageFolder(root, classes=["cat", "dog"])) == 6


def test_a_state_follows_the_files_names_wherever_they_lie(root):
    def build(path):
        return jdl.DataLoader(ImageFolder(path).map(CROP, field="image"), "jax", 2, True)

    fsspec.filesystem("memory").put(str(root), f"/{root.parent.name}", recursive=True)
    next(batches := iter(local := build(root)))
    (remote := build(f"memory://{root.parent.name}")).load_state_dict(state := saved(local))
    assert_same_tree(list(remote), list(batches))
    (root / "cat/00.jpg").rename(root / "cat/99.jpg")
    with pytest.raises(ValueError, match="another loader"):
        build(root).load_state_dict(state)


def in_tar(root):
    with tarfile.open(root / "shard.tar", "w") as archive:
        for path in sorted(root.glob("*/*.jpg")):
            archive.add(path, f"{path.stem}.image")
    return jdl.FileDataset(root / "shard.tar")


def in_parquet(root):
    images = [{"bytes": path.read_bytes(), "path": None} for path in sorted(root.glob("*/*.jpg"))]
    pq.write_table(pa.table({"image": images}), root / "part.parquet")
    return jdl.FileDataset(root / "part.parquet")


def in_hugging_face(root):
    import datasets

    table = datasets.Dataset.from_dict({"image": JPEGS, "label": LABELS})
    return table.cast_column("image", datasets.Image())


KINDS = {
    "tar": in_tar,
    "Parquet": in_parquet,
    "Hugging Face": in_hugging_face,
    "Hugging Face stream": lambda root: in_hugging_face(root).to_iterable_dataset(),
    "joined": lambda root: jdl.ConcatDataset([in_hugging_face(root)]),
    "paths": lambda root: {"image": ImageFolder(root).files},
    "stream": lambda root: Items(6, lambda i: {"image": JPEGS[i]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_dataset_gives_the_same_crops(root, kind, backend):
    expected = whole(ImageFolder(root).map(CROP, field="image"))["image"]
    dataset = jdl.as_dataset(KINDS[kind](root)).map(CROP, field="image")
    assert_same_tree(images_of(jdl.DataLoader(dataset, backend, 4)), expected)


def test_pil_images_keep_their_mode_until_the_transform():
    data = encoded(tile(0).quantize(), "PNG")
    dataset = jdl.as_dataset(Rows(2, lambda i: (opened(data), i))).map(Decode(), field=0)
    assert_same_tree(whole(dataset), (np.stack([opened(data).convert("RGB")] * 2), np.arange(2)))


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_crops_are_the_same_with_workers_and_on_shards(root, backend, worker_type):
    dataset = ImageFolder(root).map(CROP, field="image")
    expected = whole(dataset, shuffle=True)["image"]
    with jdl.DataLoader(
        dataset, backend, 4, True, num_workers=2, worker_type=worker_type
    ) as loader:
        assert_same_tree(images_of(loader), expected)
        assert (images_of(loader) != expected).any()
    for shard in range(3):
        loader = jdl.DataLoader(dataset, backend, 1, True, num_shards=3, shard_index=shard)
        assert_same_tree(images_of(loader), expected[shard::3])


def test_endless_crops_depend_on_the_lanes_and_not_the_shards(root):
    dataset = ImageFolder(root).map(CROP, field="image").repeat()
    one = first(jdl.DataLoader(dataset, "jax", 4, True, num_lanes=2), 5)
    second = first(jdl.DataLoader(dataset, "jax", 2, True, num_shards=2, shard_index=1), 5)
    assert_same_tree([batch["image"] for batch in second], [batch["image"][2:] for batch in one])


def test_a_seed_keeps_its_crops():
    """Each pixel holds its own coordinates, so a crop's corners tell its box."""
    grid = np.stack(np.mgrid[:60, :80], -1).astype(np.float32)
    dataset = jdl.as_dataset(np.stack([grid] * 4))
    windows = whole(dataset.map(RandomCrop(32, padding=4, flip=True)), generator=7)
    assert windows[:, 16, [10, 20]].astype(int).reshape(4, 4).tolist() == [
        [12, 51, 12, 41],
        [25, 40, 25, 30],
        [40, 34, 40, 44],
        [36, 65, 36, 55],
    ]
    boxes = whole(dataset.map(RandomResizedCrop(128, flip=True)), generator=7)
    assert boxes[:, [0, -1], [0, -1]].round().astype(int).reshape(4, 4).tolist() == [
        [0, 62, 40, 25],
        [0, 76, 21, 54],
        [0, 72, 58, 19],
        [0, 70, 56, 0],
    ]


@pytest.mark.parametrize("shape", [(9, 12), (9, 12, 3), (9, 12, 5)])
@pytest.mark.parametrize("crop", [RandomCrop((8, 13), padding=3, flip=True), CenterCrop((4, 15))])
def test_stacked_arrays_are_cut_at_once_as_they_would_be_singly(shape, crop):
    images = np.random.default_rng(0).integers(1, 255, (600, *shape), np.uint8)
    before, stacked = zlib.crc32(images), jdl.as_dataset(images).map(crop)
    assert_same_tree(whole(stacked), whole(jdl.as_dataset(list(images)).map(crop)))
    assert count_calls(lambda: whole(stacked)) < 2400 and zlib.crc32(images) == before


@pytest.mark.parametrize(
    "build, named",
    [
        (ImageFolder, r"row 4 \(.*dog/04.jpg\)"),
        (in_tar, "shard.tar, row 4 with __key__ '04'"),
        (in_parquet, "part.parquet, row 4"),
        (KINDS["paths"], "row 4: .*dog/04.jpg"),
    ],
)
def test_a_cut_image_is_named_or_skipped(root, build, named, backend):
    (root / "dog/04.jpg").write_bytes(JPEGS[4][:-30])
    dataset = jdl.as_dataset(build(root)).map(CenterCrop(8), field="image")
    for read in (lambda: whole(dataset, backend)), (lambda: dataset[4]):
        with pytest.raises(ValueError, match=f"{named}.*cut short"):
            read()
    loader = jdl.DataLoader(dataset, backend, 6, on_error="skip")
    with pytest.warns(UserWarning, match=named):
        assert images_of(loader).shape == (5, 8, 8, 3) and loader.skipped == [4]


def test_the_advised_field_is_one_that_the_transform_takes():
    row = {"__key__": "a", "cls": b"1", "jpg": JPEGS[0], "mp4": b"clip", "wav": b"sound"}
    transforms = {"jpg": CROP, "mp4": jdl.video.RandomClip(4), "wav": jdl.audio.Decode(8)}
    for field, transform in transforms.items():
        with pytest.raises(TypeError, match=f"field='{field}'"):
            whole(jdl.as_dataset([row]).map(transform))
    with pytest.raises(TypeError, match="field='x'"):
        whole(jdl.as_dataset([{"id": "a", "cls": b"1", "x": JPEGS[0]}]).map(CROP))


def test_mistakes(root):
    with pytest.raises(ValueError, match=r"no field 'img'. Their fields are \['image', 'label'\]"):
        whole(ImageFolder(root).map(CROP, field="img"))
    with pytest.raises(TypeError, match=r"fields \['image', 'label'\].*field='image'"):
        whole(ImageFolder(root).map(CROP))
    with pytest.raises(TypeError, match="Pass an instance"):
        ImageFolder(root).map(Decode)
    with pytest.raises(ValueError, match="PadCollate"):
        whole(ImageFolder(root).map(Decode(), field="image"))


def test_diagnose_names_decoding(tmp_path):
    for i in range(8):
        (tmp_path / f"{i}.jpg").write_bytes(encoded(photograph()))

    def advice(fn):
        dataset = ImageFolder(tmp_path).map(fn, field="image")
        return " ".join(jdl.diagnose(jdl.DataLoader(dataset, batch_size=8)).advice)

    ours = advice(CenterCrop(400))
    assert "decode images" in ours and "Pillow" not in ours and "process" not in ours
    assert "jdl.vision" in advice(lambda data: np.asarray(opened(data).resize((64, 64))))
    assert "images" not in advice(lambda data: sum(data * 20))


@pytest.mark.slow
def test_memory_stays_flat_over_epochs(tmp_path):
    for i in range(32):
        (tmp_path / f"{i}.jpg").write_bytes(encoded(photograph()))
    script = f"""
import jax_dataloader as jdl, psutil
crops = jdl.vision.ImageFolder("{tmp_path}").map(jdl.vision.RandomResizedCrop(224), field="image")
sizes = []
for _ in range(40):
    list(jdl.DataLoader(crops, "jax", 4, True, num_workers=2))  # new threads, and so new decoders
    sizes.append(psutil.Process().memory_info().rss)
print(min(sizes[-10:]) - max(sizes[:10]))
"""
    assert int(python("-c", script)) < 10e6
