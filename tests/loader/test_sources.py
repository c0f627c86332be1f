"""The smallest use of each module in `_sources/`."""

import io
import tempfile

import numpy as np
import pyarrow as pa

from jax_dataloader._formats.format import runs_of
from jax_dataloader._formats.json_array import elements
from jax_dataloader._formats.jsonl import Json
from jax_dataloader._formats.saves.layout import Field
from jax_dataloader._formats.schemas import fits
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.arrow import ArrowSource
from jax_dataloader._sources.base import ColumnSource, Want
from jax_dataloader._sources.buffers import build_reader
from jax_dataloader._sources.detect import open_source
from jax_dataloader._sources.foreign import known_column
from jax_dataloader._sources.held import Items
from jax_dataloader._sources.huggingface import HuggingFaceSource
from jax_dataloader._sources.joined import Joined
from jax_dataloader._sources.samples import SampleSource
from jax_dataloader._sources.skipping import read_skipping
from jax_dataloader._sources.spans import Episodes
from jax_dataloader._sources.views import Selected
from jax_dataloader._sources.visits import first_visit
from jax_dataloader._sources.windows import Windows
from jax_dataloader._steps.map import Step
from jax_dataloader._storage.listing import list_files
from jax_dataloader._storage.retrying import may_pass
from jax_dataloader._storage.storage import Store


def test_arrays():
    source = ArraySource({"x": np.arange(4) * 2, "name": np.array(list("abcd"))})
    assert source.reader(Want("samples"))(np.array([3]), None) == [{"x": 6, "name": "d"}]
    assert source.reader(Want())(np.array([2, 0]), None)["name"] == ["c", "a"]


def test_arrow():
    import pyarrow as pa

    source = ArrowSource(pa.table({"x": [[1], [2, 3]], "name": ["a", None]}))
    batch = source.reader(Want())(np.array([1]), None)
    assert batch["x"][0].tolist() == [2, 3] and batch["name"] == [None]


def test_base():
    class Evens(ColumnSource):
        size = 5

        def columns(self, rows, want):
            return {"n": 2 * rows}

    assert Evens().reader(Want("samples"))(np.array([4, 1]), None) == [{"n": 8}, {"n": 2}]


def test_buffers():
    import pyarrow as pa

    chunks = [
        pa.array([[1], [2, 3]], pa.list_(pa.int8())),
        pa.array([[], [4, 5, 6]], pa.list_(pa.int8())),
    ]
    ragged = build_reader(chunks, lambda: [None, None], stream=False).take(
        np.array([1, 0]), np.array([1, 1])
    )
    assert ragged.values.tolist() == [4, 5, 6, 2, 3] and ragged.lengths.tolist() == [3, 2]


def test_detect():

    assert type(open_source((np.ones(3), range(3)), None)) is ArraySource
    assert open_source(iter([1]), None) is None


def test_fields():

    source = ArraySource({"x": np.arange(3), "y": np.arange(3, dtype=np.uint8)})
    batch = Step(lambda x: -x, True, "map", 0, "x")(source).reader(Want())(np.arange(3), None)
    assert batch["x"].tolist() == [0, -1, -2] and batch["y"].dtype == np.uint8


def test_files_format():
    assert runs_of(iter(range(0, 50, 10)), 2, compressed=False) == {
        "counts": [2, 2, 1],
        "starts": [0, 20, 40],
    }


def test_files_json_array():
    text = io.BytesIO(b'[1,\n "a,\\"]", {"b": [2, 3]}]')
    assert list(elements(text, 100)) == [(b"1", 1), (b'"a,\\"]"', 2), (b'{"b": [2, 3]}', 2)]


def test_files_jsonl():

    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/a.jsonl", "w") as file:
            file.write('{"n": 1}\n\n{"n": 2}')
        (file,), _ = list_files(Store(folder))
        (lines,) = Json().scan(file, Json().count(file), chunk=0, skip=1, size=8)
        assert lines.samples(np.arange(1), Want()) == [{"n": 2}]


def test_files_layout():
    narrow, wide = Field("uint8", 1, shape=[2]), Field("int32", 1, shape=[3])
    assert narrow | wide | Field(nulls=True) == Field("int32", 1, varies=True, nulls=True)


def test_files_listing():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("b.jsonl", "a.jsonl", "_SUCCESS"):
            open(f"{folder}/{name}", "w").close()
        for path in (folder, f"{folder}/*"):
            assert [file.name for file in list_files(Store(path))[0]] == ["a.jsonl", "b.jsonl"]


def test_files_retrying():
    assert may_pass(ConnectionResetError()) and not may_pass(PermissionError())


def test_files_storage():
    with tempfile.TemporaryDirectory() as folder:
        store = Store(f"{folder}/a.JSONL.GZ")
        with store.fs.open(store.root, "wb", compression="gzip") as written:
            written.write(b"{}")
        file = store.file(store.root)
        assert (file.suffix, file.compression, file.open().read()) == ("jsonl", "gzip", b"{}")


def test_files_tables():
    assert fits(pa.list_(pa.null()), pa.list_(pa.int32()))
    assert not fits(pa.list_(pa.int8()), pa.list_(pa.int32()))


def test_foreign():
    import scipy.sparse

    column = known_column(scipy.sparse.eye_array(3, format="coo"))
    assert column.take(np.array([2, 2])).tolist() == [[0, 0, 1], [0, 0, 1]]


def test_held():
    merged, starts = Items(["a"]).merge([Items(["a"]), Items(["b", "c"])])
    assert starts == [0, 1] and merged.reader(Want())(np.array([2, 0]), None) == ["c", "a"]


def test_huggingface():
    import datasets

    dataset = datasets.Dataset.from_dict({"x": np.float32([1, 2, 3])}).select([2, 0])
    batch = HuggingFaceSource(dataset).reader(Want())(np.array([0, 1]), None)
    assert batch["x"].dtype == np.float32 and batch["x"].tolist() == [3, 1]


def test_joined():
    both = Joined([ArraySource(np.int8([1, 2])), ArraySource(np.int32([3]))])
    batch = both.reader(Want())(np.array([1, 0]), None)
    assert batch.tolist() == [2, 1] and batch.dtype == np.int32


def test_mapped():
    doubled = Step(lambda x: 2 * x, True, "map", 1)(ArraySource(np.arange(5)))
    assert doubled.reader(Want())(np.array([4, 1]), None).tolist() == [8, 2]


def test_samples():
    source = SampleSource([{"x": 1}, {"x": 2}])
    assert source.reader(Want())(np.array([1, 0]), None)["x"].tolist() == [2, 1]


def test_skipping():
    rows = np.arange(3)
    source = Step(lambda x: 6 // x, False, "map", 1)(SampleSource([2, 0, 3]))
    data, kept, skipped = read_skipping(source, Want(), rows, first_visit(rows))
    assert data.tolist() == [3, 2] and kept.tolist() == [0, 2] and "ZeroDivisionError" in skipped[1]


def test_views():
    view = Selected(ArraySource(np.arange(5) * 10), np.array([4, 2]))
    assert view.reader(Want())(np.array([1, 0]), None).tolist() == [20, 40]


def test_windows():

    windows = Windows(
        SampleSource(range(10)), Episodes(np.array([0, 10]), length=4, stride=3, pad=None)
    )
    assert windows.reader(Want())(np.array([2]), None).tolist() == [[6, 7, 8, 9]]
