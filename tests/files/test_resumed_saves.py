"""`resume=True` doesn't pass off a stale save as a fresh one."""

import os

import pytest
from PIL import Image

import jax_dataloader as jdl


def write(path, last):
    path.parent.mkdir(exist_ok=True)
    path.write_text('{"n": 0}\n' * 199 + f'{{"n": {last}}}\n')
    os.utime(path, (last, last))


@pytest.mark.parametrize(
    "build",
    [
        jdl.FileDataset,
        lambda path: jdl.FileDataset(path, count=False),
        lambda path: jdl.ConcatDataset([jdl.FileDataset(path)[100:]]).map(dict).filter(bool),
    ],
)
def test_a_finished_save_sees_an_edited_file(tmp_path, build):
    write(source := tmp_path / "in/a.jsonl", 1)
    build(source).save(tmp_path / "out", resume=True)
    with pytest.warns(
        UserWarning, match="nothing was written.*can't see that a function has"
    ) as said:
        build(source).save(tmp_path / "out", resume=True)
    assert said[0].filename == __file__
    write(source, 2)
    with pytest.raises(ValueError, match="edited.*Save to a new folder"):
        build(source).save(tmp_path / "out", resume=True)
    build(source).save(tmp_path / "new", resume=True)
    assert jdl.FileDataset(tmp_path / "new")[-1] == {"n": 2}


def test_an_unfinished_save_sees_an_edited_file(tmp_path):
    def save(fn):
        jdl.FileDataset(source).map(fn).save(tmp_path / "out", rows_per_file=50, resume=True)

    write(source := tmp_path / "in/a.jsonl", 1)
    with pytest.raises(ZeroDivisionError):
        save(lambda row: 1 // (1 - row["n"]))
    write(source, 2)
    with pytest.raises(ValueError, match="edited"):
        save(lambda row: 1)


def test_a_save_sees_a_replaced_image(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for i in range(40):
        Image.new("L", (1, 1)).save(folder / f"{i:02}.png")
    jdl.vision.ImageFolder(folder).save(tmp_path / "out")
    Image.new("L", (9, 9), 7).save(folder / "39.png")
    with pytest.raises(ValueError, match="edited"):
        jdl.vision.ImageFolder(folder).save(tmp_path / "out", resume=True)
