"""Splits stay apart, no data file is left out, and no secret gets out."""

import datetime
import json
import os
import shutil
import stat
import traceback

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import jax_dataloader as jdl
from tests.stores.web import web_server
from tests.support import ROOT, Items, saved, whole


def write(folder, *names):
    """A row in each file, which holds the file's name."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if ".json" in name:
            path.write_text(json.dumps({"name": name}))
        else:
            pq.write_table(pa.table({"name": [name]}), path)
    return folder


def names(paths, **options):
    return whole(jdl.FileDataset(paths, **options))["name"]


def test_the_splits_of_a_hub_folder(tmp_path):
    test, train, dev = (f"data/{n}-00000-of-00001.parquet" for n in ("test", "Train", "val"))
    root = write(tmp_path / "my-eval-run", test, train, dev)
    for paths in (root, f"{root}/data/*.parquet", [root]):
        with pytest.raises(ValueError, match=r"\['test', 'train', 'val'\].*split='train'"):
            jdl.FileDataset(paths)
        assert names(paths, split="train") == [train]
    assert names(root, split=["dev", "TESTING"]) == [test, dev]
    assert names([root / test, root / train]) == [test, train]
    assert names(f"{root}/data/test*") == [test]
    with pytest.raises(ValueError, match="No file is of split='tarin'"):
        jdl.FileDataset(root, split="tarin")


def test_only_a_whole_word_names_a_split(tmp_path):
    files = ["contest.jsonl", "pretrained.jsonl", "train/scores.jsonl"]
    assert names(write(tmp_path, *files)) == files
    write(tmp_path, "test_matched.jsonl", "test_mismatched.jsonl")
    assert names(tmp_path, split="test_matched") == ["test_matched.jsonl"]


def test_saves_and_tokens_in_splits(tmp_path):
    for name, token in (("train", 1), ("val", 2)):
        jdl.as_dataset([np.full(5, token)]).save(tmp_path / name)
    for open_saves in (jdl.FileDataset, lambda path: jdl.TokenDataset(path, 4)):
        with pytest.raises(ValueError, match="split="):
            open_saves(tmp_path)
    assert whole(jdl.FileDataset(tmp_path, split="validation")).tolist() == [[2] * 5]
    assert whole(jdl.TokenDataset(tmp_path, 4, split="train"))["inputs"].tolist() == [[1] * 4]


def test_splits_are_no_classes(tmp_path):
    for name in ("Train", "test"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (2, 2)).save(tmp_path / name / "a.png")
    with pytest.raises(ValueError, match="splits.*classes="):
        jdl.vision.ImageFolder(tmp_path)
    assert len(jdl.vision.ImageFolder(tmp_path, classes=["Train", "test"])) == 2
    (tmp_path / "test").rename(tmp_path / "tractor")
    assert jdl.vision.ImageFolder(tmp_path).classes == ["Train", "tractor"]


@pytest.mark.parametrize("remote", [False, True])
def test_which_names_are_data(tmp_path, remote):
    data = ["_x1.parquet", "a.pq", "b.parq"]
    write(tmp_path, *data, ".c.parquet", "_temporary/d.parquet", "_metadata", "_manifest.json")
    (tmp_path / "_SUCCESS").touch()
    root = str(tmp_path)
    if remote:
        fsspec.filesystem("memory").put(root, root, recursive=True)
        root = f"memory://{root}"
    assert names(root) == names(f"{root}/*") == names(root, format="parquet") == data


def test_json_whose_name_starts_with_an_underscore(tmp_path):
    assert names(write(tmp_path, "_a.json", "b.json")) == ["_a.json", "b.json"]


def test_more_suffixes_of_images(tmp_path):
    for name, kind in (("_a.jfif", "JPEG"), ("b.gif", "GIF"), ("c.avif", "AVIF")):
        Image.new("RGB", (8, 8), "white").save(tmp_path / name, kind)
    images = whole(jdl.vision.ImageFolder(tmp_path).map(jdl.vision.Decode(), field="image"))[
        "image"
    ]
    assert images.shape == (3, 8, 8, 3) and images.min() > 250


@pytest.mark.parametrize(
    "chain",
    [
        lambda data: data.filter(lambda row: True),
        lambda data: data.map(lambda row: [1, 2]).pack(8, 0),
        lambda data: data.map(dict),
    ],
)
def test_a_finished_save_refuses_other_files(tmp_path, chain):
    def save():
        chain(jdl.FileDataset(tmp_path / "in")).save(tmp_path / "out", resume=True, on_error="skip")

    write(tmp_path / "in", "a.jsonl", "b.jsonl")
    save()
    save()
    write(tmp_path / "in", "c.jsonl")
    with pytest.raises(ValueError, match="made from 2 rows, but there are now 3"):
        save()
    (tmp_path / "in/b.jsonl").unlink()
    with pytest.raises(ValueError, match="made from other files"):
        save()


def test_a_finished_save_refuses_a_longer_stream(tmp_path):
    for _ in range(2):
        jdl.as_dataset(Items(100)).save(tmp_path, resume=True)
    with pytest.raises(ValueError, match="100 rows, but the dataset has 101"):
        jdl.as_dataset(Items(101)).save(tmp_path, resume=True)


@pytest.mark.parametrize("query", ["", "?sig=hunter2"])
def test_no_password_gets_out(tmp_path, query, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "kept"))
    write(tmp_path / "web", "a.jsonl")
    (tmp_path / "web/bad.parquet").write_text("no table")
    said = []
    with web_server(tmp_path / "web") as server:
        url = server.url.replace("://", "://me:hunter2@")
        jdl.FileDataset(f"{url}/a.jsonl{query}", index=tmp_path / "index.json")
        dataset = jdl.FileDataset(f"{url}/a.jsonl{query}", cache=tmp_path / "kept/cache")
        loader = jdl.DataLoader(dataset)
        assert next(loader) == {"name": ["a.jsonl"]}
        said += [dataset.files, dataset.locate(0), saved(loader)]
        for name in ("bad.parquet", "gone.jsonl", "a.jsonl"):
            server.forbidden = name == "a.jsonl"
            address = f"{url}/{name}{query}"
            with pytest.raises((ValueError, OSError)) as caught:
                jdl.FileDataset(address)
            said.append(traceback.format_exception(caught.value))
    kept = list((tmp_path / "kept").rglob("*"))
    said += [path.read_bytes() for path in (*kept, tmp_path / "index.json") if path.is_file()]
    assert "hunter2" not in repr(said) and "a.jsonl" in dataset.files[0]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in kept}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert os.stat(tmp_path / "index.json").st_mode == os.stat(tmp_path / "web/a.jsonl").st_mode


def test_an_index_of_the_first_release_spares_the_count(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe("/indexed/a.jsonl", b'{"i": 0}\n{"i": 1}\n')
    file = memory.store["/indexed/a.jsonl"]
    file.created = file.modified = datetime.datetime.fromtimestamp(1e9, datetime.UTC)
    index = shutil.copy(ROOT / "tests/fixtures/index_1.json", tmp_path)
    written = os.stat(index).st_ino
    assert whole(jdl.FileDataset("memory://indexed", index=index))["i"].tolist() == [0, 1]
    assert os.stat(index).st_ino == written


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.csv"])
@pytest.mark.parametrize(("release", "is_renewed"), [("0_4", True), ("0_5", False)])
def test_a_released_index_of_tables_opens(tmp_path, name, release, is_renewed):
    fixtures = ROOT / "tests/fixtures/indexed"
    memory = fsspec.filesystem("memory")
    memory.pipe(f"/tables/{name}", (fixtures / name).read_bytes())
    file = memory.store[f"/tables/{name}"]
    file.created = file.modified = datetime.datetime.fromtimestamp(1e9, datetime.UTC)
    index = shutil.copy(fixtures / f"index_{release}.json", tmp_path)
    for renews in is_renewed, False:
        written = os.stat(index).st_ino
        dataset = jdl.FileDataset(f"memory://tables/{name}", index=index)
        assert whole(dataset)["i"].tolist() == [0, 1, 2]
        assert (os.stat(index).st_ino != written) == renews


def test_an_old_index_loses_its_passwords(tmp_path):
    index = tmp_path / "index.json"
    with web_server(write(tmp_path / "web", "a.jsonl")) as server:
        jdl.FileDataset(f"{server.url}/a.jsonl", index=index)
        clean = index.read_text()
        index.write_text(clean.replace("://", "://me:hunter2@"))
        sent = server.sent
        jdl.FileDataset(f"{server.url}/a.jsonl".replace("://", "://me:hunter2@"), index=index)
        assert index.read_text() == clean and server.sent == sent
