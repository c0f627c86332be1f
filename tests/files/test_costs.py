"""Work that must stay in proportion: bytes fetched, chunks decoded and calls made."""

import io
import os

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

import jax_dataloader as jdl
from tests.files.written import numbers, write, write_table
from tests.stores.web import web_server
from tests.support import count_calls, python, whole


def test_counting_parquet_fetches_little(tmp_path):
    rng = np.random.default_rng(0)
    ids = [[], *rng.integers(0, 2**40, (19_999, 50)).tolist()]
    turns = [[{"text": None}], *([{"text": rng.bytes(200)}] for _ in range(19_999))]
    pq.write_table(pa.table({"ids": ids, "turns": turns}), tmp_path / "a.parquet", 2000)
    with web_server(tmp_path) as server:
        dataset = jdl.FileDataset(f"{server.url}/a.parquet")
        assert server.sent < 0.1 * (tmp_path / "a.parquet").stat().st_size
        batch = next(jdl.DataLoader(dataset, batch_size=2, collate_fn=jdl.PadCollate()))
    assert batch["ids"].tolist() == [[0] * 50, ids[1]] and batch["turns"] == turns[:2]


class OnlyOpens(fsspec.AbstractFileSystem):
    """Like hf://, it has buffered files and no `cat_file` of its own."""

    protocol, fetched = "onlyopens", 0

    def info(self, path, **_):
        return {"name": path, "size": os.path.getsize(path), "type": "file"}

    def _open(self, path, mode="rb", **options):
        class Buffered(fsspec.spec.AbstractBufferedFile):
            def _fetch_range(self, start, end):
                data = fsspec.filesystem("file").cat_file(path, start, end)
                OnlyOpens.fetched += len(data)
                return data

        return Buffered(self, path, mode, **options)


def test_a_file_system_that_only_opens_files(tmp_path):
    fsspec.register_implementation("onlyopens", OnlyOpens)
    (file,) = write(tmp_path, "parquet", [200_000], 5000).iterdir()
    dataset = jdl.FileDataset(f"onlyopens://{file}")
    assert len(numbers(jdl.DataLoader(dataset, batch_size=5000))) == 200_000
    assert OnlyOpens.fetched < 1.2 * file.stat().st_size


def test_many_datasets_from_one_folder(tmp_path):
    files = sorted(write(tmp_path, "jsonl", [1] * 200, 9).iterdir())
    list(map(jdl.FileDataset, files))
    indexes = os.scandir(f"{os.environ['XDG_CACHE_HOME']}/jax_dataloader")
    texts = [fsspec.filesystem("file").cat_file(index.path) for index in indexes]
    assert max(text.count(str(tmp_path).encode()) for text in texts) == 1  # none is read 200 times


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_wide_tables(suffix, tmp_path):
    def cost(count):
        path = tmp_path / f"{count}.{suffix}"
        write_table(pa.table({f"c{i}": [i, None] for i in range(count)}), path)
        source = jdl.FileDataset(path)._source
        return count_calls(
            lambda: (source.format.count(source.listed[0]), jdl.FileDataset(path)[0])
        )

    assert cost(2000) < 11 * cost(200)


def test_an_arrow_stream_with_a_dictionary_is_read_about_once(tmp_path):
    coded = pa.array(["a", "b"] * 50_000).dictionary_encode()
    write_table(pa.table({"n": np.arange(100_000), "word": coded}), tmp_path / "a.arrow", 2000)
    with web_server(tmp_path) as server:
        dataset = jdl.FileDataset(f"{server.url}/a.arrow")
        server.sent = 0
        assert numbers(jdl.DataLoader(dataset, batch_size=2000)) == list(range(100_000))
        assert server.sent < 2.5 * (tmp_path / "a.arrow").stat().st_size


@pytest.mark.slow
def test_a_batch_does_not_copy_a_chunked_text_column():
    script = """
import pandas as pd, pyarrow as pa, jax_dataloader as jdl
chunk = pa.array([f"{n:01000}" for n in range(1000)])
frame = pa.table({"text": pa.chunked_array([chunk] * 100)}).to_pandas()
before = pa.default_memory_pool().total_bytes_allocated()
batch = next(jdl.DataLoader(frame, batch_size=2, sampler=[1001, 99_999]))
print(list(map(int, batch["text"])), pa.default_memory_pool().total_bytes_allocated() - before < 1e6)
"""
    assert python("-c", script) == "[1, 999] True\n"


def test_chunked_pandas_columns_keep_their_values():
    file = io.BytesIO()
    pq.write_table(pa.table({"text": ["a", None, "c"], "n": [1, None, 3]}), file, 1)
    for options in ({}, {"dtype_backend": "pyarrow"}):
        assert whole(pd.read_parquet(file, **options), sampler=[2, 1])["text"] == ["c", None]
    assert whole(pd.read_parquet(file, dtype_backend="pyarrow"))["n"] == [1, None, 3]


def test_a_transposed_xarray_decodes_each_chunk_once(tmp_path, monkeypatch):
    values = np.arange(4 * 6400).reshape(4, 6400)
    stored = xr.Dataset({"x": (("feature", "time"), values)})
    stored.to_zarr(tmp_path, encoding={"x": {"chunks": (4, 100)}}, consolidated=False)
    data = xr.open_zarr(tmp_path, chunks=None, consolidated=False).transpose("time", "feature")
    read = []

    def counting(get):
        return lambda store, key, *rest, **options: (
            read.append(key) or get(store, key, *rest, **options)
        )

    for name in {"get", "get_sync"} & set(vars(store := zarr.storage.LocalStore)):
        monkeypatch.setattr(store, name, counting(getattr(store, name)))
    batches = jdl.DataLoader(data, batch_size=64, shuffle=True, shuffle_buffer=1000)
    assert sorted(np.concatenate([b["x"] for b in batches]).tolist()) == values.T.tolist()
    assert 64 <= len(read) <= 70


def test_a_small_part_of_files_reads_each_chunk_once(backend, tmp_path, recwarn):
    opened = []
    files = jdl.FileDataset(
        write(tmp_path, "jsonl", [1] * 50, 9),
        read=lambda path: opened.append(path) or range(n := 200 * int(path[-11:-6]), n + 200),
    )
    _, part = jdl.random_split(files.map(lambda n: -n), [0.99, 0.01])
    opened.clear()
    assert (
        np.concatenate(list(jdl.DataLoader(part, backend, 8))).tolist() == (-part.indices).tolist()
    )
    assert len(opened) == len(set(opened)) and not [
        w for w in recwarn if "random" in str(w.message)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["parquet", "json"])
def test_memory_does_not_follow_the_rows_of_open_files(suffix, tmp_path):
    script = """
import sys, jax_dataloader as jdl
from tests.support import first, peak_memory
sys.modules["pandas"] = None  # or pyarrow would import it, which is slow
first(jdl.DataLoader(jdl.FileDataset(sys.argv[1]), batch_size=500), 0)
loader = jdl.DataLoader(jdl.FileDataset(sys.argv[1]), batch_size=500, shuffle=True)
sum(1 for _ in zip(range(60), loader))
print(peak_memory() // 10**6)
"""
    peaks, rng = [], np.random.default_rng(0)
    for size in (3000, 30_000) if suffix == "json" else (20_000, 200_000):
        (folder := tmp_path / str(size)).mkdir()
        frame = pd.DataFrame(rng.random((size, 6)), columns=list("abcdef"))
        if suffix == "json":
            frame.to_json(folder / "0.json", orient="records")
        else:  # pages are what an open chunk holds, so the manual advises small ones
            frame.to_parquet(
                folder / "0.parquet", data_page_size=2**16, dictionary_pagesize_limit=2**16
            )
        for i in range(1, 64):
            (folder / f"{i}.{suffix}").hardlink_to(folder / f"0.{suffix}")
        peaks.append(int(python("-c", script, folder)))
    assert peaks[1] < 1.25 * peaks[0]
