"""CSV and TSV that were misread or refused: types, headers, quotes, limits, and released states."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader._formats.csv import reader
from jax_dataloader._storage.storage import Handle
from tests.support import ROOT, assert_same_tree, count_calls, first, saved, whole

counted_or_not = pytest.mark.parametrize("count", [True, False])
IDS = [1700000000000000001, 1700000000000000002]


def read(folder, text, name="a.csv", count=True, **csv):
    (folder / name).write_bytes(text.encode())
    dataset = jdl.FileDataset(folder / name, csv=csv or None, count=count)
    (batch,) = jdl.DataLoader(dataset, batch_size=10**6)
    return batch


@counted_or_not
@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["", *map(str, IDS)], {}, [None, *IDS]),
        (["0.5", str(IDS[0])], {}, ["0.5", str(IDS[0])]),
        (["1", str(2**64)], {}, ["1", str(2**64)]),
        (["NaN", str(IDS[0])], {}, [None, IDS[0]]),
        (["+1", "-2"], {}, np.array([1, -2])),
        (["1e300", "2"], {}, np.array([1e300, 2])),
        (["113803", "373450", "PC 17599"], {}, ["113803", "373450", "PC 17599"]),
        (["94110", "02134"], {}, ["94110", "02134"]),
        (["003.1", "250.0"], {}, ["003.1", "250.0"]),
        (["0x1F", "12"], {}, ["0x1F", "12"]),
        (["0", "-0.5", "0e3"], {}, np.array([0, -0.5, 0])),
        (["1", "true"], {}, ["1", "true"]),
        (['"1,2,3"', "4"], {}, ["1,2,3", "4"]),
        (["1", "?"], {}, ["1", "?"]),
        (["1", " ?", ""], {"missing": "?"}, np.array([1, np.nan, np.nan])),
        (["1", " -999"], {"missing": ["-999"]}, np.array([1, np.nan])),
        (['"1,200"', "7"], {"thousands": ","}, np.array([1200, 7])),
        (['"1,200"', "7"], {"decimal": ","}, np.array([1.2, 7])),
        (['"1.200,5"'], {"thousands": ".", "decimal": ","}, np.array([1200.5])),
        (["02134"], {"dtypes": {"x": "int32"}}, np.int32([2134])),
        ([r'"say \"hi\" now"', r"C:\data"], {"escape": "\\"}, ['say "hi" now', r"C:\data"]),
        (['6" nails', '2" pipe'], {}, ['6" nails', '2" pipe']),
    ],
)
def test_what_a_column_becomes(tmp_path, cells, options, expected, count):
    text = "x,n\n" + "".join(f"{cell},1\n" for cell in cells)
    assert_same_tree(read(tmp_path, text, count=count, **options)["x"], expected)


@counted_or_not
@pytest.mark.parametrize(
    ("name", "text", "message", "fix", "expected"),
    [
        (
            "a.tsv",
            "a fine film\t1\ndull\t0\ngreat\t1\n",
            "may have none.*'header': False",
            {"header": False},
            ["a fine film", "dull", "great"],
        ),
        ("a.csv", "x,2024\nu,1\n", "'header': True", {"header": True}, ["u"]),
        (
            "a.csv",
            'x,n\n"1,200",1\n',
            "line 2.*'thousands': ','} to read it as 1200,.*'decimal': ','} to read it as 1.2,",
            {"thousands": ","},
            [1200],
        ),
        (
            "a.csv",
            'x,n\n"Wait here,0\nso,1\nit is 6" long,1\n',
            "line 2 is closed in the middle.*'quote': None",
            {"quote": None},
            ['"Wait here', "so", 'it is 6" long'],
        ),
        ("a.csv", '"x,n\nu,1\n', "line 1 is never closed.*'quote': None", {"quote": None}, ["u"]),
        ("a.csv", 'x,n\n"a \\"b\\" c",1\n', "'escape'", {"escape": "\\"}, ['a "b" c']),
        ("a.tsv", 'x\tn\n"a \\"b\\" c"\t1\n', "'escape'", {"escape": "\\"}, ['a "b" c']),
        (
            "a.tsv",
            'x\tn\n"Wait\t0\nhe said"\t1\n',
            "span lines.*'quote': None",
            {"quote": None},
            ['"Wait', 'he said"'],
        ),
        ("a.tsv", 'x\tn\n"u"\t0\n"v"\t1\n', "each of its rows", {"quote": '"'}, ["u", "v"]),
        ("a.csv", "x;n, EUR\nu;2,5\n", "several ways", {"delimiter": ";", "decimal": ","}, ["u"]),
        ("a.csv", "x\nu\n\nv\n", "line 3 has no values", {"blank_rows": "keep"}, ["u", "", "v"]),
        ("a.csv", "x,n\n,\nv,1\n", "line 2 has no values", {"blank_rows": "skip"}, ["v"]),
        ("a.csv", "x,n\r\n,\r\nv,1\r\n", "line 2 has no", {"blank_rows": "keep"}, ["", "v"]),
        ("a.csv", "x,x\nu,v\n", "repeats 'x'", {"names": ["x", "y"], "header": True}, ["u"]),
    ],
)
def test_a_refusal_and_its_fix(tmp_path, name, text, message, fix, expected, count):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, text, name, count)
    column, *_ = read(tmp_path, text, name, count, **fix).values()
    assert list(column) == expected


@counted_or_not
@pytest.mark.parametrize(
    ("kind", "cell", "wider"),
    [("float16", "70000.5", "float64"), ("float32", "1e50", "float64"), ("uint8", "300", "int64")],
)
def test_a_value_that_its_dtype_cannot_hold(tmp_path, kind, cell, wider, count):
    found = read(tmp_path, "x\n2\n", count=count, dtypes={"x": kind})
    assert_same_tree(found["x"], np.array([2], kind))
    with pytest.raises(ValueError, match=f"line 3 has '{cell}'.*'x': '{wider}'"):
        read(tmp_path, f"x\n2\n{cell}\n", count=count, dtypes={"x": kind})


def test_names_do_not_make_a_header_a_row(tmp_path):
    text = "town,size\nUlm,3\n"
    with pytest.raises(ValueError, match="'size' over a column of numbers.*'header': True"):
        read(tmp_path, text, names=["a", "b"])
    found = read(tmp_path, text, names=["a", "b"], header=True)
    assert_same_tree(found, {"a": ["Ulm"], "b": np.array([3])})


@counted_or_not
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.tsv", 'x\tn\n"She said ""no""."\t1\nso\t2\n', ['She said "no".', "so"]),
        ("a.tsv", 'x\tn\n"Yes," she said.\t1\n"No."\t2\n', ['"Yes," she said.', '"No."']),
        ("a.tsv", 'x\tn\nYes.\t1\n"No."\t2\n', ["Yes.", '"No."']),
        ("a.tsv", '"x"\t"n"\n"u"\t1\n', ["u"]),
        ("a.csv", "sep=;\nx;n,m\nu,v;w\n", ["u,v"]),
        ("a.csv", 'x\nu\n""\nv\n\n', ["u", "", "v"]),
        ("a.csv", '"n", "x"\n1, "u, v"\n', ["u, v"]),
    ],
)
def test_quotes_and_excels_first_line(tmp_path, name, text, expected, count):
    assert read(tmp_path, text, name, count)["x"] == expected


@counted_or_not
@pytest.mark.parametrize(("name", "sep"), [("a.csv", ","), ("a.tsv", "\t")])
def test_what_comes_late_in_a_file(tmp_path, name, sep, count):
    zips = ["94110"] * 40_000 + ["02134"] * 300
    notes = ["u" * 30] * 40_000 + [f'"\n1{sep}v\n' * 50] * 300
    text = pd.DataFrame({"zip": zips, "note": notes}).to_csv(index=False, sep=sep)
    assert read(tmp_path, text, name, count) == {"zip": zips, "note": notes}


@pytest.mark.parametrize("late", ["02134", "0.5", "", str(2**64), "PC 17599"])
def test_without_counting_no_row_comes_in_a_type_that_it_does_not_fit(tmp_path, late):
    (tmp_path / "0.csv").write_text("x,n\n1,1\n")
    (tmp_path / "1.csv").write_text(f"x,n\n2,1\n{late},1\n")
    wider = "float64" if late in ("0.5", "") else "text"
    with pytest.raises(ValueError, match=f"1.csv.*line 3 has '{late}'.*'x': '{wider}'"):
        whole(jdl.FileDataset(tmp_path, count=False))
    fixed = jdl.FileDataset(tmp_path, count=False, csv={"dtypes": {"x": wider}})
    assert_same_tree(whole(fixed), whole(jdl.FileDataset(tmp_path)))


def test_without_counting_late_damage_in_the_first_file_can_be_skipped(tmp_path):
    (tmp_path / "0.csv").write_text("x,n\n" + f"{'u' * 100},1\n" * 4000 + "u,1,1\n")
    (tmp_path / "1.csv").write_text("x,n\nv,2\n")
    with pytest.raises(ValueError, match="0.csv: line 4002 has 3 fields"):
        whole(jdl.FileDataset(tmp_path, count=False))
    with pytest.warns(UserWarning, match="Skipped the rest of .*0.csv"):
        assert whole(jdl.FileDataset(tmp_path, count=False, on_error="skip"))["x"][-1] == "v"


def test_only_files_without_quotes_are_cut(tmp_path, backend):
    (tmp_path / "a.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(20_000)))

    def shards(**csv):
        endless = jdl.FileDataset(tmp_path, count=False, csv=csv).repeat()
        options = {"num_shards": 2, "num_lanes": 2, "batch_size": 4}
        return [next(jdl.DataLoader(endless, backend, shard_index=i, **options)) for i in (0, 1)]

    with pytest.raises(ValueError, match="1 files for 2 lanes.*'quote': None"):
        shards()
    assert len({n for batch in shards(quote=None) for n in batch["n"]}) == 8


def test_the_order_of_uncounted_files_is_pinned(tmp_path):
    for i in range(20):
        (tmp_path / f"{i:02}.csv").write_text(
            "n\n" + "".join(f"{9000 * i + n}\n" for n in range(9000))
        )
    loader = jdl.DataLoader(jdl.FileDataset(tmp_path, count=False), "jax", 4, True, generator=0)
    assert next(loader)["n"].tolist() == [54292, 283, 36228, 491]


def test_partitions_keep_their_leading_zeros(tmp_path):
    for folder in ("zip=02134", "zip=2134"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.csv").write_text("n\n1\n")
    assert whole(jdl.FileDataset(tmp_path))["zip"] == ["02134", "2134"]


def test_the_new_options_on_each_backend(tmp_path, backend):
    (tmp_path / "a.csv").write_text('"a \\"b\\"","1,200",?\nc,7,2\n')
    csv = {"header": False, "escape": "\\", "thousands": ",", "missing": "?"}
    expected = [['a "b"', "c"], np.array([1200, 7]), np.array([np.nan, 2])]
    found = whole(jdl.FileDataset(tmp_path, csv=csv), backend)
    assert_same_tree(found, {f"column_{i}": column for i, column in enumerate(expected)})


@pytest.mark.parametrize(
    "csv",
    [{"missing": -999}, {"thousands": "."}, {"thousands": ",,"}, {"escape": '"'}, {"header": 0.5}],
)
def test_bad_options(tmp_path, csv):
    with pytest.raises((TypeError, ValueError), match=f"csv's {min(csv)}"):
        read(tmp_path, "x\n1\n", **csv)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.csv", {}),
        ("a.csv", {"csv": {"quote": None}}),
        ("a.jsonl", {}),
        ("a", {"format": "lines"}),
    ],
)
def test_a_long_line_is_refused_after_little_reading(tmp_path, name, options, shuffle, monkeypatch):
    (tmp_path / name).write_bytes(b'"x"\n' * 30 + b"u" * 12_000_000 + b'\n"v"\n')
    sizes = []
    read_next = Handle._next
    monkeypatch.setattr(Handle, "_next", lambda *at: sizes.append(at[1]) or read_next(*at))
    dataset = jdl.FileDataset(tmp_path / name, count=False, max_row_bytes=1000, **options)
    with pytest.raises(ValueError, match="max_row_bytes=1000"):
        whole(dataset, shuffle=shuffle)
    assert sum(sizes) < 3 * 12_000_000


def test_the_work_of_counting_does_not_grow_with_columns_times_chunks(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (1000, 100))
    pd.DataFrame(pixels).add_prefix("p").to_csv(tmp_path / "a.csv", index=False)
    (file,) = jdl.FileDataset(tmp_path)._source.listed
    assert count_calls(lambda: reader.Csv().count(file)) < 100 * 100


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), "str")])
@pytest.mark.parametrize("group", [10, 500, 2000])
@pytest.mark.parametrize("most_joined", [0, 10**6])
def test_text_is_gathered_from_any_chunks(tmp_path, kind, group, most_joined, monkeypatch):
    monkeypatch.setattr("jax_dataloader._sources.buffers._MOST_JOINED", most_joined)
    words = [None if n % 7 == 0 else f"é{n % 50}" for n in range(2000)]
    table = pa.table({"n": range(2000), "word": pa.array(words).cast(kind)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group)
    for dataset in (jdl.FileDataset(tmp_path), pa.Table.from_batches(table.to_batches(group))):
        for batch in jdl.DataLoader(dataset, batch_size=300, shuffle=True):
            assert batch["word"] == [words[n] for n in batch["n"]]


def test_text_is_not_converted_cell_by_cell():
    from jax_dataloader._sources.buffers import build_reader

    column = build_reader([pa.array(["u"] * 1000)], list, True)
    assert column.take(np.zeros(1000, int), np.arange(1000)).array.type == pa.string()


RELEASED = ROOT / "tests/fixtures/csv_format_4.json"


def write_released_files(folder):
    """Those that the fixture was made of."""
    rows = "".join(f'{n},"{n}\n""",{IDS[0] + n if n else ""}\n' for n in range(6000))
    (folder / "quoted.csv").write_text("n,note,id\n" + rows)
    (folder / "plain.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(30_000)))


@pytest.mark.parametrize(("name", "count"), [("quoted.csv", True), ("plain.csv", False)])
def test_a_released_state_goes_on(tmp_path, name, count):
    write_released_files(tmp_path)
    state, following = json.loads(RELEASED.read_text())[name]

    def restored(state):
        dataset = jdl.FileDataset(tmp_path / name, count=count)
        loader = jdl.DataLoader(dataset, batch_size=4, shuffle=True)
        loader.load_state_dict(state)
        return loader

    assert next(loader := restored(state))["n"].tolist() == following[0]
    assert [batch["n"].tolist() for batch in first(restored(saved(loader)), 2)] == following[1:]


def test_a_released_index_brings_back_no_wrong_type(tmp_path):
    write_released_files(tmp_path)
    shutil.copy(ROOT / "tests/fixtures/csv_index.json", tmp_path / "index.json")
    dataset = jdl.FileDataset(tmp_path / "quoted.csv", index=tmp_path / "index.json")
    assert len(dataset) == 6000 and dataset[1]["id"] == IDS[1]


@counted_or_not
def test_one_column_with_doubled_carriage_returns(tmp_path, count):
    assert list(read(tmp_path, "x\r\r\nu\r\r\nv\r\r\n", "a.csv", count)["x"]) == ["u", "v"]
