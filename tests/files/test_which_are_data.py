"""A folder's files are taken for the data only where their kinds and sizes leave no doubt."""

import gzip

import fsspec
import numpy as np
import pytest

import jax_dataloader as jdl
from tests.files.layouts import chosen, lay_out, offered
from tests.support import whole

UUID = "0a1b2c3d-1111-2222-3333-444455556666"
PART = f"part-00000-{UUID}-c000.snappy.parquet"
SAMPLES = " ".join(f"{i:02}.json" for i in range(50))


@pytest.mark.parametrize(
    "data, beside",
    [
        (
            "data/0.parquet data/1.parquet",
            ".gitattributes README.md LICENSE load.py dataset_infos.json+",
        ),
        ("data-0.arrow", "dataset_info.json+ state.json+ cache-0123456789abcdef.arrow"),
        (f"y=1/{PART}", f"_SUCCESS y=1/.{PART}.crc y=1/_committed_1 _temporary/0/a.parquet"),
        (f"part-00000-{UUID}-c000.csv", "_SUCCESS"),
        ("0.tar 1.tar", "sizes.json classes.txt labels.csv mean.npy 0.tar.idx 1_stats.json"),
        ("0.jsonl 1.jsonl", "stats.json 0.json"),
        ("rows.csv+", "README.txt datapackage.json+ plot.png CITATION.cff"),
        ("index.json state.json", "README.md"),
        ("a.npy", "dataset_info.json+"),
        ("data/a.parquet", "old/_delta_log/0.json"),
    ],
)
def test_what_is_passed_over(tmp_path, data, beside):
    lay_out(tmp_path, f"{data} {beside}")
    assert chosen(tmp_path) == chosen(tmp_path, "/**") == data.replace("+", "")


@pytest.mark.parametrize(
    "kinds, counts",
    [
        ({"json": SAMPLES, "csv": "classes.csv"}, "50 .json, 1 .csv"),
        ({"csv": "rows.csv+", "npy": "mean.npy"}, "1 .npy"),
        ({"csv": "rows.csv+", "lines": "notes.txt"}, "1 .txt"),
        ({"csv": "a.csv+", "tsv": "a.tsv"}, "1 .tsv"),
        ({"csv": "rows.csv+", "parquet": "sample.parquet"}, "1 .parquet"),
        ({"tar": "0.tar", "parquet": "0.parquet"}, "1 .tar"),
        ({"json": "rows.json+", "jsonl": "errors.jsonl"}, "1 .jsonl"),
        ({"jsonl": "a.jsonl+", "json": "b.json.gz"}, "1 .json"),
        ({"parquet": "part-1.parquet", "csv": "part-2.csv"}, "1 .csv"),
        ({"csv": "labels.csv", None: "a.h5+ b.h5+"}, "2 .h5, 1 .csv"),
    ],
)
def test_a_mix_is_refused_and_each_format_on_offer_works(tmp_path, kinds, counts):
    lay_out(tmp_path, " ".join(kinds.values()))
    with pytest.raises(ValueError, match=f"several formats.*{counts}"):
        chosen(tmp_path)
    expected = {name: files.replace("+", "") for name, files in kinds.items() if name}
    for pattern in ("", "/*"):
        names = offered(lambda: chosen(tmp_path, pattern), "format")  # noqa: B023
        assert {name: chosen(tmp_path, pattern, format=name) for name in names} == expected


@pytest.mark.parametrize(
    "kind, data, log, inner",
    [
        ("Delta Lake", f"y=1/{PART}", "_delta_log/00000000000000000000.json", "y=1"),
        ("Iceberg", f"data/00000-0-{UUID}.parquet", f"metadata/00001-{UUID}.metadata.json", "data"),
        (
            "Hudi",
            f"eu/{UUID}-0_0-1-1_2024.parquet",
            ".hoodie/hoodie.properties eu/.hoodie_partition_metadata",
            "eu",
        ),
    ],
)
@pytest.mark.parametrize("remote", [False, True])
def test_a_table_with_a_log_is_refused(tmp_path, kind, data, log, inner, remote):
    lay_out(tmp_path / "t", f"{data} {log}")
    root = str(tmp_path)
    if remote:
        fsspec.filesystem("memory").put(root, root, recursive=True)
        root = f"memory://{root}"
    for paths in ("", "/t", "/t/**/*.parquet", f"/t/{inner}", f"/t/{inner}/*.parquet"):
        for options in ({}, {"format": "parquet"}, {"count": False}):
            with pytest.raises(ValueError, match=f"table of {kind}.*deleted"):
                jdl.FileDataset(root + paths, **options)
    assert list(jdl.FileDataset([f"{root}/t/{data}"])) == [{"n": 1}]


@pytest.mark.parametrize("count", [True, False])
def test_text_is_read_by_lines_or_by_files(tmp_path, count, backend):
    (tmp_path / "a.txt").write_bytes("\ufeffé\r\nb\n".encode())
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"c"))
    (tmp_path / "README.txt").write_text("No data")
    for paths in (tmp_path, tmp_path / "a.txt"):
        assert offered(lambda: jdl.FileDataset(paths), "format") == ["lines", "text", "csv"]  # noqa: B023
    for name, texts in [("lines", ["é", "b", "c"]), ("text", ["é\r\nb\n", "c"])]:
        dataset = jdl.FileDataset(tmp_path, format=name, count=count)
        assert whole(dataset, backend) == {"text": texts}


def test_one_txt_file_among_documents_is_not_taken_for_them(tmp_path):
    lay_out(tmp_path, "a.md+ b.md robots.txt")
    with pytest.raises(ValueError, match="may be the text.*glob"):
        chosen(tmp_path, format="text")
    assert chosen(tmp_path, "/*.md", format="text") == "a.md b.md"


def test_a_document_that_is_too_long_or_not_utf8(tmp_path):
    (tmp_path / "a.md").write_text("x" * 100)
    (tmp_path / "b.md").write_bytes("a\né".encode("cp1252"))
    with pytest.raises(ValueError, match="a.md: it is longer than max_row_bytes=99"):
        jdl.FileDataset(tmp_path, format="text", max_row_bytes=99)[0]
    dataset = jdl.FileDataset(tmp_path, format="text", max_row_bytes=100)
    with pytest.raises(ValueError, match="b.md: line 2 is not UTF-8"):
        whole(dataset)
    with pytest.warns(UserWarning, match="Skipping"):
        assert whole(dataset, on_error="skip") == {"text": ["x" * 100]}


def test_a_folder_that_hugging_face_saved_twice(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"n": [9] * 6}).save_to_disk(tmp_path, num_shards=3)
    datasets.Dataset.from_dict({"n": range(4)}).save_to_disk(tmp_path, num_shards=2)
    assert whole(jdl.FileDataset(tmp_path))["n"].tolist() == [0, 1, 2, 3]
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(FileNotFoundError, match="data-00001-of-00002.arrow, which is missing"):
        jdl.FileDataset(tmp_path)


def test_shards_of_two_series(tmp_path):
    lay_out(tmp_path, "train-0-of-1.csv train-0-of-2.csv test-0-of-3.csv")
    for pattern in ("", "/*.csv"):
        with pytest.raises(ValueError, match=r"two series.*'\*-of-1\*'"):
            chosen(tmp_path, pattern, split="train")
    assert chosen(tmp_path, "/*-of-1*") == "train-0-of-1.csv"
    assert chosen(tmp_path, split="test") == "test-0-of-3.csv"  # a part of a series may be meant
    assert len(jdl.FileDataset([tmp_path / "*-of-1*", tmp_path / "*-of-2*"])) == 2


@pytest.mark.parametrize(
    "build",
    [
        lambda paths: jdl.FileDataset(paths, read=lambda path: [0]),
        lambda paths: jdl.TokenDataset(paths, 4),
    ],
)
def test_other_readers_refuse_two_series(tmp_path, build):
    for name in ("0-of-1", "0-of-2", "1-of-2"):
        np.save(tmp_path / f"tokens-{name}.npy", np.arange(5, dtype="u2"))
    with pytest.raises(ValueError, match="two series"):
        build(tmp_path)
    assert len(build(tmp_path / "*-of-2*")) == 2
    assert len(build([tmp_path / "*-of-1*", tmp_path / "*-of-2*"])) == 3
