"""Folders of media: their classes, and the table that describes them."""

import io
import struct

import fsspec
import numpy as np
import pytest
from PIL import Image

import jax_dataloader as jdl
from jax_dataloader.vision import CenterCrop, Decode, ImageFolder, Together
from tests.media.pictures import encoded
from tests.support import assert_same_tree, whole

KINDS = {"png": ImageFolder, "wav": jdl.audio.AudioFolder, "mp4": jdl.video.VideoFolder}


def write(root, *folders, suffix="png"):
    for folder in folders:
        with fsspec.open(f"{root}/{folder}/a.{suffix}", "wb") as file:
            file.write(folder.encode())


@pytest.fixture(params=["local", "remote"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{tmp_path}"


@pytest.mark.parametrize("suffix", KINDS)
@pytest.mark.parametrize(
    "names", [["train2017", "val2017"], ["Test", "extra", "train_1"], ["train"]]
)
def test_splits_are_no_classes(names, suffix, tmp_path):
    write(tmp_path, *names, suffix=suffix)
    with pytest.raises(ValueError, match="for the splits.*as root.*classes="):
        KINDS[suffix](tmp_path)
    assert KINDS[suffix](tmp_path / names[0]).labels is None
    assert KINDS[suffix](tmp_path, classes=names).labels.tolist() == [*range(len(names))]


def test_a_train_among_vehicles_is_a_class(tmp_path):
    write(tmp_path, "bus", "train", "trainers", "valley")
    assert ImageFolder(tmp_path).classes == ["bus", "train", "trainers", "valley"]


@pytest.mark.parametrize("suffix", KINDS)
def test_a_class_that_validation_lacks_shifts_no_label(root, suffix):
    write(root, "train/ant", "train/bee", "train/cat", "val/ant", "val/cat", suffix=suffix)
    folder = KINDS[suffix]
    with pytest.raises(
        ValueError, match=r"other classes than .*train, .*lacks \['bee'\].*classes="
    ):
        folder(f"{root}/val/")
    train = folder(f"{root}/train")
    assert folder(f"{root}/val", classes=train.classes).labels.tolist() == [0, 2]
    assert folder(f"{root}/val", classes=["ant", "cat"]).labels.tolist() == [0, 1]


def test_a_class_that_training_lacks(tmp_path, monkeypatch):
    write(tmp_path, "Training/bee", "test/ant", "test/bee")
    monkeypatch.chdir(tmp_path / "test")
    with pytest.raises(ValueError, match=r"has \['ant'\] besides.*others='skip'"):
        ImageFolder(".")
    classes = ImageFolder("../Training").classes
    assert whole(ImageFolder(".", classes=classes, others="skip"))["image"] == [b"test/bee"]


def test_folders_that_agree_or_have_no_labels(root):
    write(root, "train2018/ant", "train2019/bee", "train2019/cat", "val2019/bee", "val2019/cat")
    write(root, "test2019", "val2018/bee", "val2018/cat", "birds/owl")
    assert ImageFolder(f"{root}/val2019").classes == ["bee", "cat"]
    assert ImageFolder(f"{root}/test2019").labels is None
    assert ImageFolder(f"{root}/birds").classes == ["owl"]
    with pytest.raises(ValueError, match="other classes than .*train2018"):
        ImageFolder(f"{root}/val2018")


def test_csv_options_and_a_column_in_another_case(tmp_path):
    write(tmp_path, "x", "y")
    (tmp_path / "rows.csv").write_text("y/a.png;7\nx/a.png;8\n")
    csv = {"names": ["File_Name", "id"], "delimiter": ";", "dtypes": {"id": "text"}}
    batch = whole(ImageFolder(tmp_path, metadata="rows.csv", csv=csv))
    assert_same_tree(batch, {"image": [b"y", b"x"], "id": ["7", "8"]})
    both = {"PATH": ["x/a.png"], "Path": ["y/a.png"]}
    with pytest.raises(ValueError, match="path_column="):
        ImageFolder(tmp_path, metadata=both, path_column="path")
    assert ImageFolder(tmp_path, metadata=both, path_column="Path")[0]["image"] == b"y"


def test_full_paths_under_the_root(root):
    write(root, "data/x", "data/y", "data2/x")
    names = [f"{root}/data/y/a.png", "x/a.png"]
    assert whole(ImageFolder(f"{root}/data", metadata={"file_name": names}))["image"] == [
        b"data/y",
        b"data/x",
    ]
    for outside in (f"{root}/data2/x/a.png", f"{root}/data/../data2/x/a.png"):
        with pytest.raises(ValueError, match="Row 0 .* under the folder.*pass a root"):
            ImageFolder(f"{root}/data", metadata={"file_name": [outside]})
    assert len(ImageFolder(root, metadata={"file_name": [f"{root}/data2/x/a.png"]})) == 1


def test_full_paths_under_a_linked_root(tmp_path):
    write(tmp_path, "data/x")
    (tmp_path / "link").symlink_to(tmp_path / "data")
    table = {"file_name": [str(tmp_path / "data/x/a.png")]}
    assert ImageFolder(tmp_path / "link", metadata=table)[0] == {"image": b"data/x"}


def test_masks_are_read_as_images_are(root, backend):
    image = np.full((4, 4, 3), 9, np.uint8)
    mask = np.arange(16, dtype=np.uint8).reshape(4, 4)
    files = {"a.png": encoded(image, "PNG"), "masks/a.png": encoded(mask, "PNG")}
    files["rows.csv"] = b"file_name,weight,mask\na.png,3,masks/a.png\n"
    for name, data in files.items():
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(data)
    rows = ImageFolder(root, metadata="rows.csv", paths="mask")
    assert rows[0] == {"image": files["a.png"], "mask": files["masks/a.png"], "weight": 3}
    batch = whole(rows.map(Together(CenterCrop(2), masks="mask")), backend)
    expected = {"image": image[None, :2, :2], "mask": np.uint8([[[5, 6], [9, 10]]])}
    assert_same_tree(batch, {**expected, "weight": np.int64([3])})


@pytest.mark.parametrize(
    "options, message",
    [
        ({"paths": "masks"}, r"no column 'masks'.*paths="),
        ({"paths": "file_name"}, "is the path_column"),
        ({"paths": "mask"}, "Row 0 of metadata names .*gone.png"),
        ({"csv": {"delimiter": ";"}}, "csv has no effect"),
        ({"metadata": None, "csv": {}}, "csv has no effect without metadata"),
        ({"metadata": None, "paths": "mask"}, "paths has no effect without metadata"),
        ({"classes": ["x"]}, "either metadata or classes"),
    ],
)
def test_mistakes(options, message, tmp_path):
    write(tmp_path, "x")
    table = {"file_name": ["x/a.png"], "mask": ["gone.png"]}
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ImageFolder(tmp_path, **{"metadata": table, **options})


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_a_signed_tiff(dtype):
    values = np.array([[-100, 0, 100]], dtype)
    bits = 8 * values.itemsize
    tags = {256: 3, 257: 1, 258: bits, 262: 1, 273: 98, 279: values.nbytes, 339: 2}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    data = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + values.tobytes()
    for image in (data, Image.open(io.BytesIO(data))):
        with pytest.raises(ValueError, match=f"signed values of {bits} bits.*mode=None"):
            Decode()(image)
        assert Decode(None)(image).tolist() == [[-100, 0, 100]]


@pytest.mark.parametrize(
    "names", ["seg_test seg_train", "test_images train_images", "X12_img_train X12_img_val"]
)
def test_splits_with_longer_names(tmp_path, names):
    write(tmp_path, *names.split())
    with pytest.raises(ValueError, match="for the splits"):
        ImageFolder(tmp_path)


@pytest.mark.parametrize("names", ["bullet_train freight_train test_tube", "faces", "eve valley"])
def test_classes_that_only_hold_such_words(root, names):
    write(root, *names.split())
    assert ImageFolder(root).classes == names.split()


def test_a_wrapper_is_no_class(root):
    write(root, "a/seg/forest", "a/seg/sea", "yolo/images")
    write(root, "yolo/labels", suffix="txt")
    for folder, inner in [("a", "seg"), ("yolo", "images")]:
        with pytest.raises(ValueError, match=f"subfolder '{inner}'.*as root.*classes="):
            ImageFolder(f"{root}/{folder}")
    assert ImageFolder(f"{root}/a/seg").labels.tolist() == [0, 1]
    assert ImageFolder(f"{root}/a", classes=["seg"]).labels.tolist() == [0, 0]
    assert ImageFolder(f"{root}/yolo/images").labels is None


def test_images_beside_their_masks(tmp_path):
    for folder, content in [("JPEGImages", b"photo"), ("SegmentationClass", b"mask")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.png").write_bytes(content)
    with pytest.raises(ValueError, match="'JPEGImages'.*metadata=.*paths="):
        ImageFolder(tmp_path)
    table = {"file_name": ["JPEGImages/a.png"], "mask": ["SegmentationClass/a.png"]}
    row = ImageFolder(tmp_path, metadata=table, paths="mask")[0]
    assert (row["image"], row["mask"]) == (b"photo", b"mask")


@pytest.mark.parametrize("form", ["{0}/{0}", "seg_{0}", "seg_{0}/seg_{0}", "{0}/photos"])
def test_a_nested_split_that_lacks_a_class(root, form):
    train, test = form.format("train"), form.format("test")
    write(root, f"{train}/ant", f"{train}/bee", f"{test}/bee")
    with pytest.raises(ValueError, match=r"lacks \['ant'\]"):
        ImageFolder(f"{root}/{test}")
    classes = ImageFolder(f"{root}/{train}").classes
    assert ImageFolder(f"{root}/{test}", classes=classes).labels.tolist() == [1]


@pytest.mark.parametrize("kind", KINDS.values())
def test_a_folder_takes_no_split(tmp_path, kind):
    with pytest.raises(TypeError, match=f"{kind.__name__} takes no split.*as root"):
        kind(tmp_path, split="train")


def test_windows_over_frames_that_are_sorted_as_text(tmp_path):
    names = ["1.png", "2.png", "10.png"]
    for name in names:
        (tmp_path / name).write_text(name)
    with pytest.raises(ValueError, match="10.png comes before 2.png.*metadata="):
        jdl.WindowDataset(ImageFolder(tmp_path), 3)
    frames = ImageFolder(tmp_path, metadata={"file_name": names})
    assert list(jdl.WindowDataset(frames, 3)[0]["image"]) == [name.encode() for name in names]


def test_metadata_in_a_text_file(tmp_path):
    (tmp_path / "a.png").write_bytes(b"first")
    (tmp_path / "list.txt").write_text("a.png 7\n")
    with pytest.raises(ValueError, match="pass csv="):
        ImageFolder(tmp_path, metadata="list.txt")
    csv = {"delimiter": " ", "names": ["file_name", "label"]}
    assert ImageFolder(tmp_path, metadata="list.txt", csv=csv)[0] == {"image": b"first", "label": 7}


@pytest.mark.parametrize(
    "name, pattern", [("a.png", "clips/{}"), ("a", "clips/{}.png"), (17, "{}.png")]
)
def test_metadata_that_gives_a_part_of_each_path(tmp_path, name, pattern):
    (tmp_path / "clips").mkdir()
    (tmp_path / pattern.format(name)).write_bytes(b"first")
    (tmp_path / "table.csv").write_text(f"file_name\n{name}\n")
    with pytest.raises((ValueError, FileNotFoundError)) as raised:
        ImageFolder(tmp_path, metadata="table.csv")
    assert f".map({pattern!r}.format, field='file_name')" in str(raised.value)
    table = jdl.FileDataset(tmp_path / "table.csv").map(pattern.format, field="file_name")
    assert ImageFolder(tmp_path, metadata=table)[0] == {"image": b"first"}


def test_a_name_that_several_folders_have(tmp_path):
    write(tmp_path, "train", "test")
    (tmp_path / "a.csv").write_text("file_name\na.png\n")
    with pytest.raises(FileNotFoundError) as raised:
        ImageFolder(tmp_path, metadata="a.csv")
    assert "['test/{}', 'train/{}']" in str(raised.value)
    assert ".map(pattern.format" in str(raised.value)


@pytest.mark.parametrize("name, format", [("a.csv", None), ("a.txt", "csv")])
def test_advice_on_paths_keeps_csv(tmp_path, name, format):
    write(tmp_path, "wavs")
    (tmp_path / name).write_text("a|7\n")
    csv = {"names": ["file_name", "label"], "delimiter": "|"}
    with pytest.raises(FileNotFoundError, match=r"csv=\.\.\.\)\.map") as raised:
        ImageFolder(tmp_path, metadata=name, csv=csv)
    assert ("format='csv'" in str(raised.value)) == bool(format)
    table = jdl.FileDataset(tmp_path / name, format=format, csv=csv)
    table = table.map("wavs/{}.png".format, field="file_name")
    assert ImageFolder(tmp_path, metadata=table)[0] == {"image": b"wavs", "label": 7}


def test_a_video_is_no_image(tmp_path):
    data = b"\0\0\0\x20ftypisom" + bytes(20)
    (tmp_path / "a.mp4").write_bytes(data)
    for dataset in (jdl.video.VideoFolder(tmp_path), jdl.as_dataset([{"video": data}])):
        with pytest.raises(ValueError, match="CenterClip.16, crop="):
            whole(dataset.map(CenterCrop(8), field="video"))
