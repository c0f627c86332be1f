"""count=False, and an index that moves with its data."""

import gzip
import json
import os
import shutil

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.files.written import numbers
from tests.files.written import write as write_others
from tests.stores.web import web_server
from tests.support import first, saved, trained, whole

SUFFIXES = ["jsonl", "jsonl.gz", "json", "csv", "parquet", "arrow", "tar"]


def write(folder, suffix, sizes):
    if suffix != "csv":
        return write_others(folder, suffix, sizes, 20)
    for i, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        (folder / f"{i}.csv").write_text("".join(f"{n}\n" for n in ["n", *rows]))
    return folder


def hosts(dataset, count, size, backend="jax", **options):
    shards = [{"num_shards": count, "shard_index": i} for i in range(count)]
    options = {"shuffle_buffer": 64, **options}
    return [
        jdl.DataLoader(dataset, backend, size // count, True, **each, **options) for each in shards
    ]


def steps(loaders, count):
    return [numbers(step) for step in zip(*(trained(loader, count) for loader in loaders))]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_row_comes_once_in_a_pass_on_any_lanes(tmp_path, suffix):
    dataset = jdl.FileDataset(write(tmp_path, suffix, [150, 3, 90, 40, 60, 7]), count=False)
    assert numbers([whole(dataset)]) == list(range(350))
    assert sorted(numbers([whole(dataset, shuffle=True)])) == list(range(350))
    stream = jdl.DataLoader(
        dataset, shuffle=True, shuffle_buffer=50
    ).dataloader._pipeline.plan.stream
    from jax_dataloader._base.tasks import Lane
    from jax_dataloader._sources.base import Want
    from jax_dataloader._streams.base import Context, Run

    for lanes in (2, 5):
        runs = [Run(Context.without_workers(0, 0), 0, 0, Lane(i, lanes)) for i in range(lanes)]
        blocks = [block for run in runs for block, _ in stream.open(run, 8, None)]
        assert sorted(numbers(block.read(Want(), None) for block in blocks)) == list(range(350))


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet"])
def test_resume_on_another_number_of_hosts(tmp_path, suffix, backend):
    dataset = jdl.FileDataset(write(tmp_path, suffix, [50, 70] * 4), count=False).repeat()
    unbroken = steps(hosts(dataset, 1, 16, num_lanes=4), 45)
    old, new = hosts(dataset, 4, 16, backend, num_workers=1), hosts(dataset, 2, 16)
    assert steps(old, 23) == unbroken[:23]
    for each in new:
        each.load_state_dict([saved(one) for one in old])
    assert steps(new, 22) == unbroken[23:]


def test_the_order_is_pinned(tmp_path):
    dataset = jdl.FileDataset(write(tmp_path, "jsonl", [50, 70]), count=False).repeat()
    assert steps(hosts(dataset, 2, 8, generator=0), 1) == [[100, 66, 94, 59, 3, 4, 38, 113]]


def test_a_start_reads_few_files_and_a_state_is_small_and_refuses_others(tmp_path):
    data = gzip.compress(b'{"n": 1}\n' * 50)
    for i in range(3000):
        (tmp_path / f"{i}.jsonl.gz").write_bytes(data)
    opened = []
    dataset = jdl.FileDataset(tmp_path, count=False, read=lambda p: opened.append(p) or [1] * 50)
    assert not opened and not hasattr(dataset, "__len__")
    loader = hosts(dataset.repeat(), 8, 64)[3]
    next(loader)
    assert len(opened) <= 24 and len(json.dumps(state := saved(loader))) < 1500
    (tmp_path / "7.jsonl.gz").unlink()
    with pytest.raises(ValueError, match="another loader"):
        hosts(jdl.FileDataset(tmp_path, count=False).repeat(), 8, 64)[3].load_state_dict(state)


def test_lanes_that_pack_end_a_pass_together(tmp_path):
    total = 0
    for i in range(16):
        length = 128 if i % 2 else 8
        rows = [[10_000 + total + j] * length for j in range(4096 // length)]
        (tmp_path / f"{i}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        total += len(rows)
    packed = jdl.FileDataset(tmp_path, count=False).repeat().pack(8, 0, split=True)
    loader = jdl.DataLoader(packed, batch_size=16, shuffle=True, num_lanes=16)
    # A window of packing is 128 rows, so a pass of 512 steps ends with a window.
    _, counts = np.unique([batch["inputs"] for batch in first(loader, 512)], return_counts=True)
    assert counts.sum() == 16 * 4096 and len(counts) > 0.9 * total


def test_too_few_files_for_the_lanes_or_for_a_buffer(tmp_path):
    dataset = jdl.FileDataset(write(tmp_path, "jsonl.gz", [15_000, 15_000]), count=False)
    with pytest.raises(ValueError, match="2 files for 4 lanes"):
        next(hosts(dataset.repeat(), 4, 8)[0])
    assert len(set(next(jdl.DataLoader(dataset, batch_size=200, shuffle=True))["n"] // 3000)) == 10
    os.truncate(tmp_path / "00000.jsonl.gz", 2 * 10**9)
    with pytest.raises(ValueError, match="too few.*save"):
        jdl.DataLoader(jdl.FileDataset(tmp_path, count=False), shuffle=True)


def test_damage(tmp_path):
    write(tmp_path, "jsonl.gz", [5, 5, 5])
    (tmp_path / "00001.jsonl.gz").write_bytes(b"no gzip")
    with pytest.raises(ValueError, match="00001.jsonl.gz"):
        whole(jdl.FileDataset(tmp_path, count=False))
    for of_dataset, of_loader in [("skip", "raise"), ("raise", "skip")]:
        dataset = jdl.FileDataset(tmp_path, count=False, on_error=of_dataset)
        with pytest.warns(UserWarning, match="00001.jsonl.gz"):
            assert numbers([whole(dataset, on_error=of_loader)]) == [*range(5), *range(10, 15)]


def test_retries_the_cache_and_a_resumed_save(tmp_path):
    failing = [True]

    def row(sample):
        if sample["n"] == 700 and failing:
            raise OSError("made up")
        return sample

    with web_server(write(tmp_path / "site", "jsonl", [400, 400])) as server:
        dataset = jdl.FileDataset(server.url, count=False, cache=tmp_path / "cache").map(row)
        server.cuts = 1
        with pytest.warns(UserWarning, match="retry_for"), pytest.raises(OSError, match="made up"):
            dataset.save(tmp_path / "save", rows_per_file=300)
        failing.clear()
        server.sent = 0
        dataset.save(tmp_path / "save", rows_per_file=300, resume=True)
        assert server.sent == 0
    assert numbers([whole(jdl.FileDataset(tmp_path / "save"))]) == list(range(800))


def test_an_index_moves_with_its_data(tmp_path, monkeypatch):
    from jax_dataloader._formats.jsonl import Json

    write(tmp_path / "old", "jsonl", [5, 5, 5])
    jdl.FileDataset(tmp_path / "old", index=tmp_path / "old/index.json")
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    edited = tmp_path / "new/00001.jsonl"
    edited.write_bytes(edited.read_bytes().replace(b'5}\n{"n": 6', b'5,"nn":  6'))
    counted, count = [], Json.count
    monkeypatch.setattr(
        Json, "count", lambda self, file: counted.append(file.name) or count(self, file)
    )
    assert len(jdl.FileDataset(tmp_path / "new", index=tmp_path / "new/index.json")) == 14
    assert counted == ["00001.jsonl"]


def test_a_long_remote_count_names_the_way_around_it(tmp_path, monkeypatch):
    monkeypatch.setattr("jax_dataloader._storage.index._LONG_COUNT", 10)
    with (
        web_server(write(tmp_path, "jsonl", [5])) as server,
        pytest.warns(UserWarning, match="count=False"),
    ):
        jdl.FileDataset(server.url)


def test_a_long_line_is_fetched_few_times(tmp_path):
    rows = [{"t": "a"}, {"t": "x" * 200_000}, {"t": "b"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with web_server(tmp_path) as server:
        dataset = jdl.FileDataset(f"{server.url}/a.jsonl", count=False)
        assert whole(dataset) == {"t": [row["t"] for row in rows]}
        assert server.sent < 5 * 200_000
