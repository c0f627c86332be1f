"""CSV, TSV and lines of text, as people and spreadsheets save them; partitions; nulls in floats."""

import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from tests.support import assert_same_tree, saved, whole

CLEAN = 'n,x,ok,name\n1,0.5,true,"é, b"\n2,,false,2024-01-02\n'
EXPECTED = {
    "n": np.array([1, 2]),
    "x": np.array([0.5, np.nan]),
    "ok": np.array([True, False]),
    "name": ["é, b", "2024-01-02"],
}


def read(folder, text, name="a.csv", count=True, **csv):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return whole(jdl.FileDataset(folder / name, csv=csv or None, count=count))


@pytest.mark.parametrize("count", [True, False])
@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r").rstrip(), {}),
        ("\n" + CLEAN.replace("\n", "\n\n,,,\n   \n"), {"blank_rows": "skip"}),
        (CLEAN.replace("\n", "\r\n,,,\r\n"), {"blank_rows": "skip"}),
        ((CLEAN + ",,,\n").replace("\n", "\r\n"), {}),
        (CLEAN + ",,,\n\n,,,\n", {}),
        (" n ; x ;ok;name;;\n 1 ; 0.5 ;TRUE;é, b;;\n+2; NA;False;2024-01-02;;\n", {}),
        ("n|x|ok|name\n1|0,5|true|é, b\n2||false|2024-01-02\n", {"decimal": ","}),
        ("Sales\n" + CLEAN, {"skip_rows": 1}),
        (CLEAN.partition("\n")[2], {"names": list(EXPECTED)}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "a.csv.gz"}),
    ],
)
def test_one_table_in_many_forms(tmp_path, text, options, count):
    assert_same_tree(read(tmp_path, text, count=count, **options), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Sales\na,b\n1,2\n3,4\n", "line 2 has 2 fields.*skip_rows"),
        ("Sales\na;b\n1;2\n3;4\n", "line 1 has one name.*skip_rows"),
        ("Sales,,\na,b,c\nx,y,z\n", "line 1, must name each.*skip_rows"),
        ("a,b\n1,2\n\n3\n", "line 4 has 1 fields"),
        ("1,2.5\n3,4\n", "line 1, holds numbers.*names"),
        ("a;b\n1,5;2\n", "'a' has numbers with commas or points: line 2.*decimal"),
        ("a,b\nx,y\na,b\n", "line 3 repeats the names"),
        ('a,b\nx,y\nz,"w\n', "line 3 is never closed.*quote"),
        ("a,b\nx,é\n".encode("cp1252"), "line 2 is not UTF-8.*encoding"),
        ("a,b\nx,y\n".encode("utf-16-le"), "NUL.*encoding"),
    ],
)
def test_what_is_ambiguous_names_the_file_the_line_and_the_option(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"a.csv.*{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize("count", [True, False])
def test_a_space_after_each_delimiter_is_no_part_of_the_text(tmp_path, count):
    assert read(tmp_path, "age, job\n39, clerk\n", count=count)["job"] == ["clerk"]
    assert read(tmp_path, "39, clerk\n", count=count, names=["age", "job"])["job"] == ["clerk"]
    assert read(tmp_path, "id,token\n1, the\n", count=count)["token"] == [" the"]


def test_a_buffer_of_small_chunks_is_read_as_one(tmp_path, monkeypatch):
    from jax_dataloader._sources import arrow

    build, counts = arrow.build_reader, []
    monkeypatch.setattr(
        arrow, "build_reader", lambda chunks, *a: counts.append(len(chunks)) or build(chunks, *a)
    )
    pd.DataFrame({"n": range(50_000)}).to_csv(tmp_path / "a.csv", index=False)
    batches = list(jdl.DataLoader(jdl.FileDataset(tmp_path), batch_size=1000, shuffle=True))
    assert sorted(np.concatenate([batch["n"] for batch in batches])) == list(range(50_000))
    assert set(counts) == {1}


def test_tsv_has_no_quoting_unless_asked(tmp_path):
    text = 'id\ttext\n1\t"So, he said\n2\t"no"\n'
    assert read(tmp_path, text, "a.tsv")["text"] == ['"So, he said', '"no"']
    assert read(tmp_path, text.replace("said", 'said"'), "a.tsv", quote='"')["text"] == [
        "So, he said",
        "no",
    ]


def test_a_column_has_one_type_in_all_files(tmp_path, backend):
    (tmp_path / "0.csv").write_text("a,b,c\n1,007,1\n")
    (tmp_path / "1.csv").write_text("b,a,c\n12,2.5,2\n")
    dataset = jdl.FileDataset(tmp_path, csv={"dtypes": {"c": "uint8"}})
    one, _ = jdl.DataLoader(dataset, backend)
    assert_same_tree(one, {"a": np.array([1.0]), "b": ["007"], "c": np.uint8([1])})
    with pytest.raises(ValueError, match="1.csv: the column 'a' is int64, but line 2 has '2.5'"):
        whole(jdl.FileDataset(tmp_path, count=False))


def test_a_large_file_is_read_as_pandas_reads_it_shuffles_and_resumes(tmp_path):
    rows = np.arange(30_000)
    frame = pd.DataFrame(
        {"label": rows // 3000, "x": rows / 7, "text": [f'a "{i}"\nb,' for i in rows]}
    )
    frame.to_csv(tmp_path / "a.csv")
    dataset = jdl.FileDataset(tmp_path)
    loader, other = (jdl.DataLoader(dataset, batch_size=500, shuffle=True) for _ in "ab")
    head = next(loader)
    other.load_state_dict(saved(loader))
    found = pd.concat(map(pd.DataFrame, [head, *other])).sort_values("column_0")
    assert len(set(head["label"])) == 10
    assert found[list(frame)].to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize("count", [True, False])
@pytest.mark.parametrize("text", ["é\n\n b \n", "\ufeffé\r\n\r\n b ", "é\r\r b \r"])
def test_lines(tmp_path, text, count, backend):
    (tmp_path / "a.txt").write_bytes(text.encode())
    (tmp_path / "README.md").write_text("No data")
    assert whole(jdl.FileDataset(tmp_path, format="lines", count=count), backend) == {
        "text": ["é", "", " b "]
    }


def test_lines_that_are_not_utf8(tmp_path):
    (tmp_path / "a.txt").write_bytes("a\né\n".encode("cp1252"))
    with pytest.raises(ValueError, match="a.txt: line 2 is not UTF-8"):
        jdl.FileDataset(tmp_path, format="lines")


@pytest.mark.parametrize("count", [True, False])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_partitions_are_columns_as_in_pyarrow(tmp_path, suffix, count):
    table = pa.table({"n": [1, 2, 3], "year": [2023, 2024, 2024], "city": ["a b", "a b", "c/d"]})
    layout = {"format": suffix, "partitioning": ["year", "city"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(table, tmp_path, **layout)
    theirs = pyarrow.dataset.dataset(tmp_path, format=suffix, partitioning="hive").to_table()
    assert_same_tree(whole(jdl.FileDataset(tmp_path, count=count)), whole(theirs))
    chosen = jdl.FileDataset(tmp_path, columns=["year"], count=count)
    assert_same_tree(whole(chosen), {"year": np.int32([2023, 2024, 2024])})


def test_partitions_of_json(tmp_path):
    (tmp_path / "lang=de").mkdir()
    (tmp_path / "lang=de/a.jsonl").write_text('{"n": 1}\n')
    assert list(jdl.FileDataset(tmp_path)) == [{"n": 1, "lang": "de"}]


def test_a_null_among_floats_is_nan_but_a_save_keeps_its_none(tmp_path):
    pq.write_table(pa.table({"x": pa.array([1, None], pa.float32())}), tmp_path / "a.parquet")
    assert_same_tree(whole(jdl.FileDataset(tmp_path / "a.parquet")), {"x": np.float32([1, np.nan])})
    jdl.as_dataset([{"x": 1.0}, {"x": None}]).save(tmp_path / "save")
    assert whole(jdl.FileDataset(tmp_path / "save")) == {"x": [1.0, None]}
