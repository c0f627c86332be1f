"""However files are named and wherever they lie, all their rows come, or an error does."""

import json
import os
import tempfile
import traceback
import zipfile
from pathlib import Path

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.files.written import FORMATS, numbers, write
from tests.stores.web import web_server
from tests.support import examples, saved, whole


def rows(paths, **options):
    return numbers(jdl.DataLoader(jdl.FileDataset(paths, **options), batch_size=64))


@settings(max_examples=examples(17))
@given(
    st.sampled_from(FORMATS),
    st.lists(
        st.tuples(
            st.lists(st.sampled_from(["a", "b.c", "x=1", "_tmp"]), max_size=2), st.integers(0, 70)
        ),
        min_size=1,
        max_size=4,
    ),
)
def test_one_tree_by_every_way(suffix, files):
    with tempfile.TemporaryDirectory() as top, web_server(top) as server:
        data, links, expected, start = Path(top, "data"), Path(top, "links"), {}, 0
        written = sorted(write(data, suffix, [size for _, size in files], 16).iterdir())
        for file, (folders, size) in zip(written, files):
            data.joinpath(*folders).mkdir(parents=True, exist_ok=True)
            moved = file.rename(data.joinpath(*folders, file.name))
            if "_tmp" not in folders:
                expected[str(moved)] = range(start, start + size)
            start += size
        links.mkdir()
        for entry in data.iterdir():
            (links / entry.name).symlink_to(entry)
        (links / "loop").symlink_to(links)
        fsspec.filesystem("memory").put(str(data), top, recursive=True)
        for root in (data, links, f"memory://{top}", f"{server.url}/data", f"{server.url}/data/"):
            for end in ("", "/*", f"/**/*.{suffix}", "/**"):
                paths = f"{str(root).rstrip('/')}{end}" if end else root
                if not expected:
                    with pytest.raises(FileNotFoundError):
                        rows(paths)
                elif root != links or end != "/*":  # that glob names the loop itself
                    assert rows(paths) == [n for name in sorted(expected) for n in expected[name]]
        if expected:
            assert rows(list(expected)) == [n for each in expected.values() for n in each]
        fsspec.filesystem("memory").rm(top, recursive=True)


def test_globs_through_links_and_brackets(tmp_path, monkeypatch):
    write(tmp_path / "real/train", "jsonl", [2, 1], 9)
    (tmp_path / "run [1]").mkdir()
    for name in ("a", "b"):
        (tmp_path / "run [1]" / name).symlink_to(tmp_path / "real")
    monkeypatch.chdir(tmp_path / "run [1]")
    for paths in (".", "*/train/*.jsonl", "[ab]/*/0000?.jsonl", "**/*.jsonl"):
        assert rows(paths) == [0, 1, 2, 0, 1, 2]
    (tmp_path / "real/gone.jsonl").symlink_to(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="gone.jsonl"):
        rows("a")


def test_a_range_of_numbers(tmp_path):
    write(tmp_path, "tar", [1] * 12, 9)
    with web_server(tmp_path) as server:
        for root in (tmp_path, server.url):
            assert rows(f"{root}/00{{002..010}}.tar") == list(range(2, 11))
            with pytest.raises(FileNotFoundError, match="00012.tar"):
                rows(f"{root}/{{00010..99999999999}}.tar")


def test_servers_with_quirks(backend, tmp_path):
    write(tmp_path, "jsonl", [600, 3], 9)
    for quirk in ({"gzips": True}, {"ranges": False}):
        with web_server(tmp_path, **quirk) as server:
            assert numbers([whole(jdl.FileDataset(f"{server.url}/*.jsonl"), backend)]) == list(
                range(603)
            )
    with web_server(tmp_path, sizes=False) as server:
        for paths in (f"{server.url}/*.jsonl", f"{server.url}/00000.jsonl"):
            with pytest.raises(ValueError, match="00000.jsonl: its server doesn't say how large"):
                jdl.FileDataset(paths)


def test_a_signed_url_keeps_its_secret(tmp_path):
    write(tmp_path, "parquet", [3], 9)
    with web_server(tmp_path) as server:
        url = f"{server.url}/00000.parquet?Signature=made.up/secret"
        dataset = jdl.FileDataset(url, index=tmp_path / "index.json")
        loader = jdl.DataLoader(dataset)
        assert numbers(loader) == [0, 1, 2]
        jdl.DataLoader(jdl.FileDataset(f"{url}2")).load_state_dict(saved(loader))
        server.forbidden = True
        shown = [json.dumps(saved(loader)), (tmp_path / "index.json").read_text(), *dataset.files]
        for failing in (lambda: list(loader), lambda: jdl.FileDataset(url)):
            with pytest.raises(OSError, match="00000.parquet") as caught:
                failing()
            shown += traceback.format_exception(caught.value)
    assert "made.up" not in "".join(shown)


@pytest.mark.parametrize("dates", [True, False])
def test_a_web_file_replaced_by_one_of_its_size(dates, tmp_path):
    with web_server(tmp_path, dates=dates) as server:
        for time, (text, count) in enumerate([("1\n2\n", 2), ("123\n", 1)]):
            (tmp_path / "a.jsonl").write_text(text)
            os.utime(tmp_path / "a.jsonl", (time, time))
            assert len(jdl.FileDataset(f"{server.url}/a.jsonl")) == count


def test_zips_with_the_same_member(tmp_path):
    for texts, expected in [(["1\n2\n", "345\n"], [1, 2, 345]), (["678\n", "9\n0\n"], [678, 9, 0])]:
        for name, text in zip("ab", texts):
            with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
                archive.writestr("rows.jsonl", text)
        dataset = jdl.FileDataset([f"zip://rows.jsonl::{tmp_path}/{name}.zip" for name in "ab"])
        assert list(dataset) == expected


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "tar", "jsonl.gz", "jsonl"])
def test_a_file_of_no_bytes(suffix, tmp_path):
    (write(tmp_path, suffix, [3], 9) / f"lost.{suffix}").touch()
    if suffix == "jsonl":
        assert rows(tmp_path) == [0, 1, 2]
        return
    with pytest.raises(ValueError, match=f"lost.{suffix}: it has 0 bytes"):
        jdl.FileDataset(tmp_path)
    with pytest.warns(UserWarning, match=f"Skipped .*lost.{suffix}"):
        assert len(jdl.FileDataset(tmp_path, on_error="skip")) == 3


@pytest.mark.parametrize(
    "metadata, shard",
    [
        (["index.json"], "shard.00000.mds"),
        (["dataset_info.json", "features.json"], "x-train.riegeli-00000-of-00001"),
        (["meta.json"], "train.bin"),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_metadata_is_not_taken_for_the_data(metadata, shard, indent, tmp_path):
    for name in metadata:
        (tmp_path / name).write_text(json.dumps({"n": 7}, indent=indent))
    (tmp_path / "README.md").write_text("about")
    assert rows(tmp_path) == [7] * len(metadata)
    (tmp_path / shard).write_bytes(b"\0")
    with pytest.raises(ValueError, match=f"{shard}.*known.*format="):
        jdl.FileDataset(tmp_path)
    assert rows(f"{tmp_path}/*.json") == [7] * len(metadata)


def test_locate(tmp_path):
    dataset = jdl.FileDataset(write(tmp_path, "parquet", [3, 0, 20], 8))
    assert [dataset.locate(row) for row in (2, 3, -1)] == [
        (f"{tmp_path}/0000{file}.parquet", row) for file, row in ((0, 2), (2, 0), (2, 19))
    ]
    with pytest.raises(IndexError, match="23 rows"):
        dataset.locate(23)
