"""Arrow and Parquet files whose types differ, or that their writers spell in an unusual way."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader._formats import ipc
from tests.files.written import SAMPLES, write_table
from tests.support import whole

pytestmark = pytest.mark.filterwarnings("ignore:The data has only", "ignore:The files will be read")

VIEW = pa.string_view()
WORDS = [f"a word that is not inlined, {i}" for i in range(150)]
PAIRS = [[(word, word)] for word in WORDS]


def coded(values, kind=None, ordered=False):
    codes = pa.array(range(len(values)), pa.int16())
    return pa.DictionaryArray.from_arrays(codes, pa.array(values, kind), ordered=ordered)


def lay_out(folder, columns, suffix="arrow"):
    for i, column in enumerate(columns):
        write_table(pa.table({"x": column}), folder / f"{i}.{suffix}")
    return [value for column in columns for value in column.to_pylist()]


def read(folder, count=True, **options):
    rows = whole(jdl.FileDataset(folder, count=count), collate_fn=SAMPLES, **options)
    return [row["x"] for row in rows]


@pytest.mark.parametrize(
    "columns",
    [
        [pa.array([{"a": 1, "b": 2}]), pa.array([{"b": i, "a": -i} for i in range(150)])],
        [pa.array([{"a": None, "b": 1}]), pa.array([{"a": 2, "b": None}])],
        [coded(["a"]), pa.array(["b"]), coded(["c"], ordered=True), coded(WORDS, VIEW)],
        [pa.array([[]]), pa.array([["a"]]), pa.array([[w] for w in WORDS], pa.large_list(VIEW))],
        [pa.array([1], pa.timestamp("us", zone)) for zone in ("UTC", "Etc/UTC")],
        [pa.array(PAIRS, pa.map_(kind, kind)) for kind in (pa.string(), VIEW)],
    ],
)
def test_types_that_give_the_same_values_are_read_together(columns, tmp_path):
    expected = lay_out(tmp_path, columns)
    assert read(tmp_path) == read(tmp_path, count=False) == expected


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("names", [("large_url", "url"), ("page_views", "pages")])
def test_fields_of_other_names_are_refused(names, suffix, tmp_path):
    lay_out(tmp_path, [pa.array([None]), *(pa.array([{name: 1}]) for name in names)], suffix)
    with pytest.raises(ValueError, match=f"{names[0]}.*1.{suffix} but .*{names[1]}.*2.{suffix}"):
        jdl.FileDataset(tmp_path)


class Shaped(pa.ExtensionType):
    "As Hugging Face's arrays, which `import datasets` registers."

    def __init__(self, text):
        self.text = text
        super().__init__(pa.list_(pa.int64()), "tests.shaped")

    def __arrow_ext_serialize__(self):
        return self.text

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, text):
        return cls(text)


def test_counts_hold_whichever_extensions_are_imported(tmp_path):
    def write(name, text):
        column = Shaped(text).wrap_array(pa.array([[1, 2]]))
        write_table(pa.table({"x": column}), tmp_path / f"{name}.parquet")

    write("a", b"1x2"), write("c", b"2x1")
    assert len(jdl.FileDataset(tmp_path)) == 2
    pa.register_extension_type(Shaped(b""))
    try:
        write("b", b"1x2")
        assert read(tmp_path / "[ab].parquet") == [[1, 2]] * 2
        with pytest.raises(ValueError, match="1x2 in .*a.parquet but .*2x1 in .*c.parquet"):
            jdl.FileDataset(tmp_path)
    finally:
        pa.unregister_extension_type("tests.shaped")


@pytest.mark.parametrize("large", [0, 2**30], ids=["mapped", "read"])
@pytest.mark.parametrize(
    "column",
    [
        pa.array(PAIRS, pa.map_(VIEW, VIEW)),
        pa.json_(VIEW).wrap_array(pa.array([f'"{word}"' for word in WORDS], VIEW)),
        coded(WORDS, VIEW),
        pa.array([{"a": [word]} for word in WORDS], pa.struct({"a": pa.list_(VIEW)})),
    ],
)
def test_views_within_other_types(column, large, tmp_path, monkeypatch):
    monkeypatch.setattr(ipc, "_LARGE", large)
    expected = lay_out(tmp_path, [column])
    assert read(tmp_path, sampler=[149, 3, 70]) == [expected[i] for i in (149, 3, 70)]
    loader = jdl.DataLoader(jdl.FileDataset(tmp_path), batch_size=7)
    assert [value for batch in loader for value in rows_of(batch["x"])] == expected


def rows_of(column):
    return [{"a": value} for value in column["a"]] if isinstance(column, dict) else column


def test_int96_timestamps(tmp_path):
    times = [dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1), dt.datetime(2020, 1, 1, 0, 0, 0, 1)]
    path = tmp_path / "a.parquet"
    for values, stored in ((np.array(times, "M8[us]"), False), (np.array([1001], "M8[ns]"), True)):
        table = pa.table({"t": values})
        pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=stored)
        np.testing.assert_array_equal(whole(jdl.FileDataset(path))["t"], values, strict=True)


def test_a_null_in_a_later_file_that_is_not_counted(tmp_path):
    day = dt.datetime(2020, 1, 1)
    files = [
        {"x": [{"l": [1]}, {"l": []}], "t": [day] * 2},
        {"x": [{"l": [3]}, None], "t": [day, None]},
    ]
    for i, columns in enumerate(files):
        write_table(pa.table(columns), tmp_path / f"{i}.parquet")
    batch = whole(jdl.FileDataset(tmp_path, count=False))
    assert repr(batch) == repr({name: files[0][name] + files[1][name] for name in "xt"})
