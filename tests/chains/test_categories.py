"""`Categories`, beside scikit-learn's MurmurHash3."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.utils import murmurhash3_32

import jax_dataloader as jdl
from jax_dataloader._columns.columns import Texts
from jax_dataloader.tables import Categories
from tests.support import Items, assert_same_tree, examples, whole

WORDS = ["red", None, "green", "é語", "68fd1e64", "a somewhat longer one"] * 20
BOTH = Categories({"site": 1000, "colour": ["green", "red"]})


def hashed(words, buckets):
    return np.int32([murmurhash3_32(word or "", positive=True) % buckets for word in words])


@settings(max_examples=examples(60), deadline=None)
@given(
    words=st.lists(st.none() | st.text(st.characters(codec="utf-8"), max_size=40), min_size=1),
    buckets=st.integers(1, 2**31),
    kind=st.sampled_from([None, pa.string(), pa.large_string()]),
    cut=st.integers(0, 20),
)
def test_the_hash_is_murmur3(words, buckets, kind, cut):
    listed = list(dict.fromkeys(word or "" for word in words[::2]))
    words = (words * 40)[:200]
    rows = [{"a": word, "b": word} for word in words]
    if kind:
        data = pa.Table.from_pylist(rows, pa.schema({"a": kind, "b": kind})).slice(cut)
    else:
        data = rows[cut:]
    found = whole(jdl.as_dataset(data).map(Categories({"a": buckets, "b": listed})))
    places = [[*listed, word or ""].index(word or "") for word in words[cut:]]
    assert_same_tree(found, {"a": hashed(words[cut:], buckets), "b": np.int32(places)})


def test_the_hash_is_pinned():
    """The first two are among the function's published test values."""
    fox = "The quick brown fox jumps over the lazy dog"
    pinned = {"": 0, fox: 0x2E4FF723, "68fd1e64": 1096960161, "é語": 1202622837}
    assert {word: Categories({"x": 2**31})({"x": word})["x"] for word in pinned} == pinned


def from_files(folder, suffix, **options):
    frame = pd.DataFrame({"n": range(len(WORDS)), "site": WORDS, "colour": WORDS})
    path = folder / f"a.{suffix}"
    if suffix == "csv":
        frame.to_csv(path, index=False)
    elif suffix == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows()))
    else:
        pq.write_table(pa.table(frame.astype({"colour": "category"})), path, row_group_size=50)
    return jdl.FileDataset(path, **options)


def rows():
    return [{"n": n, "site": word, "colour": word} for n, word in enumerate(WORDS)]


def from_hugging_face(_):
    import datasets

    return datasets.Dataset.from_list(rows())


def from_save(folder):
    jdl.as_dataset(rows()).save(folder / "save")
    return jdl.FileDataset(folder / "save")


SOURCES = {
    "csv": lambda folder: from_files(folder, "csv"),
    "uncounted csv": lambda folder: from_files(folder, "csv", count=False),
    "parquet": lambda folder: from_files(folder, "parquet"),
    "jsonl": lambda folder: from_files(folder, "jsonl"),
    "save": from_save,
    "rows": lambda _: rows(),
    "stream": lambda _: Items(len(WORDS), rows().__getitem__),
    "pandas": lambda _: pd.DataFrame(rows()).astype({"site": "string", "colour": "category"}),
    "polars": lambda _: pl.DataFrame(rows()),
    "hugging face": from_hugging_face,
    "numpy": lambda _: {
        "n": np.arange(len(WORDS)),
        "site": np.array([word or "" for word in WORDS]),
        "colour": np.array([(word or "").encode() for word in WORDS]),
    },
}


def assert_right(batch):
    words = [WORDS[n] for n in batch["n"]]
    colours = np.int32([{"green": 0, "red": 1}.get(word, 2) for word in words])
    assert_same_tree(batch, {"n": batch["n"], "site": hashed(words, 1000), "colour": colours})


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_numbers(tmp_path, source):
    dataset = jdl.as_dataset(SOURCES[source](tmp_path)).map(BOTH)
    batches = list(jdl.DataLoader(dataset, batch_size=55, shuffle=True))
    assert [len(batch["n"]) for batch in batches] == [55, 55, 10]
    for batch in batches:
        assert_right(batch)


def test_each_backend_gives_the_same_batches(tmp_path, backend):
    assert_right(whole(from_files(tmp_path, "csv").map(BOTH), backend, shuffle=True))


def test_in_worker_processes(tmp_path):
    dataset = from_files(tmp_path, "csv", count=False).map(BOTH)
    assert_right(whole(dataset, num_workers=1, worker_type="process"))


@pytest.mark.parametrize("count", [True, False])
def test_no_python_string_is_made(tmp_path, count, monkeypatch):
    dataset = from_files(tmp_path, "csv", count=count).map(BOTH)
    monkeypatch.setattr(Texts, "values", property(lambda _: pytest.fail("it made strings")))
    for batch in jdl.DataLoader(dataset, batch_size=60, shuffle=True, shuffle_buffer=1000):
        assert_right(batch)


def test_whole_numbers_count_as_their_digits_and_fields_may_be_nested():
    data = {"user": {"id": np.array([7, -12])}, "ad": np.array([7.0, np.nan])}
    found = whole(jdl.as_dataset(data).map(Categories({"user.id": 1000, "ad": [None, 7]})))
    assert_same_tree(found, {"user": {"id": hashed(["7", "-12"], 1000)}, "ad": np.int32([1, 0])})


@pytest.mark.parametrize("value", [0.5, True, ["a"], 2.0])
def test_another_value_names_its_row_and_field(value):
    dataset = jdl.as_dataset([{"x": "a"}, {"x": value}]).map(Categories({"x": 9}))
    with pytest.raises(ValueError, match="row 1.*field 'x' must hold text"):
        whole(dataset)


@pytest.mark.parametrize("cells", [["1.0", "2.0"], ["+44", "+1"], ["7", "None"], ["True", "False"]])
def test_text_that_was_read_as_numbers_is_refused_with_its_fix(tmp_path, cells):
    (tmp_path / "a.csv").write_text("\n".join(["x", *cells]))
    listed = Categories({"x": cells})
    with pytest.raises(ValueError, match="'dtypes': {'x': 'text'}"):
        whole(jdl.FileDataset(tmp_path).map(listed))
    fixed = jdl.FileDataset(tmp_path, csv={"dtypes": {"x": "text"}})
    assert whole(fixed.map(listed))["x"].tolist() == [0, 1]


def test_ids_that_a_left_join_made_floats():
    joined = pd.DataFrame({"n": [0, 1]}).merge(pd.DataFrame({"n": [0], "x": [7]}), how="left")
    for frame in (joined, joined[:1]):
        with pytest.raises(ValueError, match=r"astype\({'x': 'Int64'}\)"):
            whole(jdl.as_dataset(frame).map(Categories({"x": 1000})))
    fixed = jdl.as_dataset(joined.astype({"x": "Int64"})).map(Categories({"x": 1000}))
    assert_same_tree(whole(fixed)["x"], hashed(["7", ""], 1000))


def test_a_list_in_each_row():
    dataset = jdl.as_dataset([{"x": ["b", "a"]}])
    with pytest.raises(ValueError, match=r"one value for each row.*field='x'"):
        whole(dataset.map(Categories({"x": ["a", "b"]})))
    numbers = {"a": 0, "b": 1}
    fixed = dataset.map(lambda values: [numbers[value] for value in values], field="x")
    assert whole(fixed)["x"].tolist() == [[1, 0]]


def test_truth_values():
    dataset = jdl.as_dataset({"x": np.array([True, False])})
    assert whole(dataset.map(Categories({"x": [False, True]})))["x"].tolist() == [1, 0]


def test_a_mistyped_field():
    with pytest.raises(ValueError, match="no field 'y'"):
        whole(jdl.as_dataset([{"x": "a"}]).map(Categories({"y": 9})))


@pytest.mark.parametrize("given", [0, True, 2**31 + 1, 1e5, "red", {"red"}, [], ["a", "a"], None])
def test_bad_categories(given):
    with pytest.raises((TypeError, ValueError), match="'x'"):
        Categories({"x": given})


def test_categories_from_pandas_with_spaces_that_the_reader_drops(tmp_path):
    (tmp_path / "a.csv").write_text("age, work\n39, State-gov\n50, Private\n")
    listed = list(pd.read_csv(tmp_path / "a.csv")[" work"].unique())
    dataset = jdl.FileDataset(tmp_path)
    with pytest.raises(ValueError, match="only with a space before it"):
        whole(dataset.map(Categories({"work": listed})), on_error="skip")
    stripped = Categories({"work": [value.strip() for value in listed]})
    assert whole(dataset.map(stripped))["work"].tolist() == [0, 1]
    both = Categories({"x": [" a", "a", " b"]})
    assert [both({"x": value})["x"] for value in (" a", "a", " b", "c")] == [0, 1, 2, 3]


def test_a_column_of_only_gaps(tmp_path):
    frame = pd.DataFrame({"n": [1, 2], "x": np.nan})
    frame.to_csv(tmp_path / "a.csv", index=False, na_rep="NA")
    for dataset in (jdl.as_dataset(frame), jdl.FileDataset(tmp_path)):
        assert whole(dataset.map(Categories({"x": ["Gd", ""]})))["x"].tolist() == [1, 1]
        for spelling_matters in (100, ["Gd", "NA"]):
            with pytest.raises(ValueError, match="a gap or a word such as 'NA'"):
                whole(dataset.map(Categories({"x": spelling_matters})))
    as_text = jdl.FileDataset(tmp_path, csv={"dtypes": {"x": "text"}})
    assert whole(as_text.map(Categories({"x": ["Gd", "NA"]})))["x"].tolist() == [1, 1]
    as_text = jdl.as_dataset(frame.astype({"x": "string"}))
    assert whole(as_text.map(Categories({"x": 100})))["x"].tolist() == [0, 0]


@pytest.mark.parametrize("count", [True, False])
def test_a_plus_sign_makes_no_text(tmp_path, count):
    (tmp_path / "a.csv").write_text("label\n+1\n+1\n")
    (tmp_path / "b.csv").write_text("label\n-1\n")
    batch = whole(jdl.FileDataset(tmp_path, count=count))
    assert_same_tree(batch, {"label": np.array([1, 1, -1])})


@pytest.mark.parametrize(("word", "dtype"), [("NA", None), ("None", "string"), ("<NA>", object)])
def test_categories_from_pandas_with_nan_for_a_word(tmp_path, word, dtype):
    (path := tmp_path / "a.csv").write_text(f"n,x\n1,{word}\n2,Grvl\n3,Pave\n")
    frame = pd.read_csv(path, dtype=dtype)
    listed = frame["x"].unique().tolist()
    assert whole(jdl.as_dataset(frame).map(Categories({"x": listed})))["x"].tolist() == [0, 1, 2]
    dataset = jdl.FileDataset(path)
    with pytest.raises(ValueError, match=f"has '{word}'.*keep_default_na=False"):
        whole(dataset.map(Categories({"x": listed})), on_error="skip")
    words = pd.read_csv(path, keep_default_na=False)["x"].unique()
    assert whole(dataset.map(Categories({"x": words})))["x"].tolist() == [0, 1, 2]
    assert whole(dataset.map(Categories({"x": [*listed, word]})))["x"].tolist() == [3, 1, 2]
