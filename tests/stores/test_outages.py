"""Retries, the cache and bad files, against a web server on this machine."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from tests.media.pictures import write_folder
from tests.stores.web import web_server
from tests.support import ROOT, assert_same_tree, eventually, first, saved, whole


def write_table(path, start):
    noise = pa.FixedSizeListArray.from_arrays(np.random.default_rng(start).random(400 * 128), 128)
    table = pa.table({"n": np.arange(400) + start, "x": noise})
    pq.write_table(table, path, 100, use_dictionary=False, write_page_checksum=True)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for i in range(12):
        write_table(tmp_path / f"data/{i:02}.parquet", 400 * i)
    return tmp_path / "data"


@pytest.fixture
def server(folder):
    with web_server(folder) as server:
        yield server


def loader(dataset, backend="jax", **options):
    return jdl.DataLoader(dataset, backend, 50, True, shuffle_buffer=400, **options)


def local(folder):
    return list(loader(jdl.FileDataset(folder)))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("fault", ["cuts", "busy"])
def test_a_fault_that_passes(server, folder, fault, backend):
    batches = loader(jdl.FileDataset(server.url), backend)
    vars(server).update({"cuts": 2} if fault == "cuts" else {"busy_until": time.monotonic() + 1})
    with pytest.warns(UserWarning, match="retry_for=120") as caught:
        assert_same_tree(list(batches), local(folder))
    assert len(caught) == 1 and server.cuts <= 0


@pytest.mark.slow
def test_503_for_five_seconds_also_where_files_are_checked(server, folder):
    batches = iter(loader(jdl.FileDataset(server.url, retry_for=12)))  # pauses of at most 3 s
    server.busy_until = time.monotonic() + 5
    with pytest.warns(UserWarning, match="503"):
        assert_same_tree(list(batches), local(folder))


@pytest.mark.parametrize("kind", ["Parquet", "filtered", "images", "tokens"])
def test_an_outage_is_never_skipped_and_the_state_resumes(server, folder, kind):
    write_folder(folder / "photos", 12)
    np.save(folder / "t.npy", np.arange(900))
    options = {"retry_for": 0.2}
    dataset = {
        "Parquet": lambda: jdl.FileDataset(server.url, **options),
        "filtered": lambda: jdl.FileDataset(server.url, **options).filter(len),
        "images": lambda: jdl.vision.ImageFolder(f"{server.url}/photos", **options).map(
            len, field="image"
        ),
        "tokens": lambda: jdl.TokenDataset(f"{server.url}/t.npy", 4, **options),
    }[kind]()
    run, unbroken = (
        jdl.DataLoader(dataset, batch_size=4 if kind == "images" else 90, on_error="skip")
        for _ in "ab"
    )
    seen = first(batches := iter(run), 1)
    server.busy_until = float("inf")
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(OSError, match="Cannot read http.*503.*retry_for"),
    ):
        for batch in batches:
            seen.append(batch)
    server.busy_until = 0
    run.load_state_dict(saved(run))
    assert_same_tree([*seen, *run], list(unbroken))
    assert not run.skipped


def test_what_cant_pass_fails_at_once(server, folder):
    dataset, start = jdl.FileDataset(server.url), time.monotonic()
    server.forbidden = True
    with pytest.raises(OSError, match="403"):
        whole(dataset, on_error="skip")
    server.forbidden = False
    (folder / "00.parquet").unlink()
    with pytest.raises(OSError, match="00.parquet"):
        whole(dataset, on_error="skip")
    server.busy_until = float("inf")
    with pytest.raises(OSError):
        jdl.FileDataset(server.url, retry_for=0)
    assert time.monotonic() - start < 30


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"num_workers": 2}])
@pytest.mark.parametrize("kind", ["in chunks", "at random"])
def test_ctrl_c_and_close_dont_wait_for_the_store(server, folder, options, kind):
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job starts out ignoring it
    np.save(folder / "a.npy", np.arange(9999))
    dataset = jdl.FileDataset(
        server.url if kind == "in chunks" else f"{server.url}/a.npy", retry_for=20
    )
    before, server.busy_until = set(threading.enumerate()), float("inf")
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with (
        pytest.raises(KeyboardInterrupt),
        jdl.DataLoader(dataset, "jax", 8, True, **options) as run,
    ):
        next(run)
    assert time.monotonic() - start < 8
    eventually(
        lambda: (
            not any(each.name.startswith("jdl-") for each in set(threading.enumerate()) - before)
        )
    )


def test_a_second_epoch_fetches_nothing_and_a_replaced_file_is_seen(
    server, folder, tmp_path, backend
):
    def epoch():
        server.sent = 0
        dataset = jdl.FileDataset(server.url, cache=tmp_path / "cache")
        assert_same_tree(list(loader(dataset, backend)), local(folder))
        return server.sent

    assert epoch() >= size_of(folder) and epoch() == 0
    write_table(folder / "03.parquet", 9000)
    os.utime(folder / "03.parquet", (1, 1))
    assert 0 < epoch() < size_of(folder) / 4


@pytest.mark.parametrize("kind", ["JSON", "read=", "images", "tokens"])
def test_every_dataset_is_cached_and_counting_too(folder, server, tmp_path, kind):
    (folder / "a.jsonl").write_text("".join(f"{i}\n" for i in range(60_000)))
    write_folder(folder / "photos")
    np.save(folder / "t.npy", np.arange(99_999))

    def build(root, **options):
        return {
            "JSON": lambda: jdl.FileDataset(f"{root}/a.jsonl", **options),
            "read=": lambda: jdl.FileDataset(
                f"{root}/t.npy", read=lambda path: np.load(path)[:50], **options
            ),
            "images": lambda: jdl.vision.ImageFolder(f"{root}/photos", **options),
            "tokens": lambda: jdl.TokenDataset(f"{root}/t.npy", 2000, **options),
        }[kind]()

    dataset = build(server.url, cache=tmp_path / "cache")
    if kind in ("images", "tokens"):
        whole(dataset)
    sent = server.sent
    assert_same_tree(
        *(list(jdl.DataLoader(each, "jax", 9999, True)) for each in (dataset, build(folder)))
    )
    assert server.sent == sent > 0


def test_a_damaged_full_or_small_cache_gives_the_right_rows(server, folder, tmp_path):
    cache, expected = tmp_path / "cache", local(folder)
    list(loader(dataset := jdl.FileDataset(server.url, cache=cache)))
    blocks = sorted(cache.glob("*/*.0"))
    blocks[0].write_bytes(blocks[1].read_bytes())
    os.truncate(blocks[2], 200_000)
    blocks[3].write_bytes(bytes(blocks[3].stat().st_size))
    blocks[4].write_bytes(blocks[4].read_bytes()[:9999] + b"!" + blocks[4].read_bytes()[10_000:])
    (blocks[0].parent / "used").write_text("junk")
    assert_same_tree(list(loader(dataset)), expected)
    server.sent = 0
    assert_same_tree(list(loader(dataset)), expected)
    assert server.sent == 0

    (mine := blocks[0].with_name("mine.txt")).write_text("mine")
    small = jdl.FileDataset(server.url, cache=cache, cache_bytes=1_500_000)
    assert_same_tree(list(loader(small)), expected)
    assert 0 < size_of(cache) <= 1_500_000 and mine.exists()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        batches = list(loader(jdl.FileDataset(server.url, cache=tmp_path / "full")))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_tree(batches, expected)


@pytest.mark.parametrize("limit", [10**9, 2_000_000])
def test_four_processes_on_a_cold_cache(server, folder, tmp_path, limit):
    script = f"""
import sys, jax_dataloader as jdl
sys.modules["pandas"] = None  # or pyarrow would import it, which is slow
dataset = jdl.FileDataset("{server.url}", cache="{tmp_path}/cache", cache_bytes={limit})
print(sum(b["x"].sum() * b["n"][0] for b in jdl.DataLoader(dataset, "jax", 50, True, shuffle_buffer=400)))
"""
    pipes = {"cwd": ROOT, "stdout": subprocess.PIPE, "text": True}
    runs = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(4)]
    expected = sum(batch["x"].sum() * batch["n"][0] for batch in local(folder))
    assert [float(run.communicate()[0]) for run in runs] == [expected] * 4
    assert size_of(tmp_path / "cache") <= min(limit, 1.01 * size_of(folder))


def test_storage_arguments_that_could_have_no_effect(server, folder, tmp_path):
    for path, options in [
        (folder, {"storage_options": {"anon": True}}),
        (server.url, {"cache_bytes": 5}),
        (server.url, {"retry_for": -1}),
        (server.url, {"cache": "s3://bucket"}),
    ]:
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            jdl.FileDataset(path, **options)
    server.dates = False
    with pytest.warns(UserWarning, match="will not be cached"):
        jdl.FileDataset(server.url, cache=tmp_path / "c")


def test_files_that_cant_be_counted_are_left_out(folder):
    os.truncate(folder / "01.parquet", 999)
    os.truncate(folder / "05.parquet", 0)
    with pytest.raises(ValueError, match="01.parquet"):
        jdl.FileDataset(folder)
    with pytest.warns(UserWarning, match="Skipped .*0[15].parquet"):
        dataset = jdl.FileDataset(folder, on_error="skip")
    assert dataset.skipped == [f"{folder}/01.parquet", f"{folder}/05.parquet"]
    assert (
        len(dataset) == 4000
        and dataset[400]["n"] == 800
        and dataset.locate(400) == (f"{folder}/02.parquet", 0)
    )
    with pytest.raises(ValueError, match="None of the files"):
        jdl.FileDataset(folder / "01.parquet", on_error="skip")


def corrupt(path, group):
    at = pq.read_metadata(path).row_group(group).column(1).data_page_offset
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(b"\xff" * 64)


def test_a_corrupt_row_group_on_one_of_four_hosts(folder, backend):
    corrupt(folder / "02.parquet", 1)
    dataset = jdl.FileDataset(folder)
    with pytest.raises(ValueError, match="02.parquet"):
        list(loader(dataset, backend))
    hosts = [
        loader(dataset, backend, on_error="skip", num_shards=4, shard_index=i) for i in range(4)
    ]
    with pytest.warns(UserWarning, match="rows of a chunk.*02.parquet") as caught:
        epochs = list(map(list, hosts))
    assert {len(epoch) for epoch in epochs} == {24} and len(caught) == 1
    assert sorted(row for host in hosts for row in host.skipped) == list(range(900, 1000))
    assert sorted(n for epoch in epochs for batch in epoch for n in batch["n"]) == [
        *range(900),
        *range(1000, 4800),
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_a_corrupt_chunk_under_other_steps(folder, worker_type):
    corrupt(folder / "00.parquet", 0)
    dataset, options = (
        jdl.FileDataset(folder),
        {"on_error": "skip", "num_workers": 1, "worker_type": worker_type},
    )
    for chain, rows in (
        (dataset.map(dict).filter(len), 4700),
        (jdl.WindowDataset(dataset, 2, stride=2, by=False), 2350),
    ):
        with loader(chain, **options) as run:
            assert sum(len(batch["n"]) for batch in run) == rows


@pytest.mark.filterwarnings("ignore")
def test_a_corrupt_chunk_under_offsets(folder):
    corrupt(folder / "00.parquet", 1)
    around = jdl.WindowDataset(jdl.FileDataset(folder), offsets={"n": [0, 1]}, by=False)
    found = [n for batch in loader(around, on_error="skip") for n in batch["n"][:, 0]]
    assert sorted(found) == [*range(99), *range(200, 4800)]


@pytest.mark.parametrize("count", [True, False])
def test_the_timeout_holds_for_a_stalled_server(server, count):
    dataset = jdl.FileDataset(f"{server.url}/00.parquet", count=count, retry_for=0)
    batches = jdl.DataLoader(dataset, num_workers=1, worker_type="thread", timeout=0.1)
    server.delay = 0.8
    with pytest.raises(TimeoutError, match="files within timeout=0.1"):
        list(batches)
