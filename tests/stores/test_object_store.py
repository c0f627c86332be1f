"""Files in a real S3 server."""

import gzip
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs

import jax_dataloader as jdl
from tests.files.written import FORMATS, numbers, write
from tests.stores.object_store import Proxy, free_ports, options_for, s3_server
from tests.support import assert_same_tree, first, saved, whole

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """For 15 s after each start it takes no writes, so all tests share one."""
    folder, ports = tmp_path_factory.mktemp("s3"), free_ports()
    with ExitStack() as running:

        def start():
            return running.enter_context(s3_server(folder, ports))

        yield SimpleNamespace(port=start(), start=start, kill=running.close)


@pytest.fixture(scope="module")
def port(server):
    return server.port


@pytest.fixture(scope="module")
def store(port):
    return s3fs.S3FileSystem(**options_for(port))


@pytest.fixture
def proxy(port):
    with closing(Proxy(port)) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def tables(store, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    for i in range(128):
        noise = pa.FixedSizeListArray.from_arrays(rng.random(80 * 256), 256)
        pq.write_table(
            pa.table({"n": np.arange(80) + 80 * i, "x": noise}), folder / f"{i:03}.parquet"
        )
    store.put(f"{folder}/", "data/tables/", recursive=True)
    return folder


def remote(path, port, **options):
    return jdl.FileDataset(f"s3://data/{path}", storage_options=options_for(port), **options)


def shuffled(dataset, backend="jax", **options):
    return jdl.DataLoader(dataset, backend, 64, shuffle=True, shuffle_buffer=1000, **options)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format(port, store, suffix, tmp_path):
    write(tmp_path, suffix, [300, 0, 77], 100)
    store.put(f"{tmp_path}/", f"data/{suffix}/", recursive=True)
    assert numbers(shuffled(remote(suffix, port))) == numbers(shuffled(jdl.FileDataset(tmp_path)))


def test_a_state_moves_from_a_folder_to_the_store(backend, port, tables):
    first(batches := iter(local := shuffled(jdl.FileDataset(tables))), 150)
    loader = shuffled(remote("tables/*.parquet", port, index="s3://data/index.json"), backend)
    loader.load_state_dict(saved(local))
    assert_same_tree(list(loader), list(batches))


def test_a_host_fetches_only_its_part(proxy, tables):
    dataset = remote("tables", proxy.port)
    proxy.sent = 0
    assert len(numbers(shuffled(dataset, num_shards=4, shard_index=2))) == 2560
    assert proxy.sent < 0.35 * sum(file.stat().st_size for file in tables.iterdir())


def test_dropped_connections(proxy, tables):
    proxy.drop_every, proxy.delay = 5_000_000, 0.002
    assert numbers(shuffled(remote("tables", proxy.port))) == numbers(
        shuffled(jdl.FileDataset(tables))
    )
    assert proxy.sent > 4 * proxy.drop_every


def test_a_store_that_is_gone(proxy, tables, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    dataset, seen = remote("tables", proxy.port, retry_for=0), []
    seen += first(batches := iter(loader := shuffled(dataset)), 3)
    proxy.gone = True
    with pytest.raises(OSError, match=r"Cannot read s3://data/tables/\d+.parquet"):
        seen.extend(batches)
    proxy.gone = False
    loader.load_state_dict(saved(loader))
    assert numbers([*seen, *loader]) == numbers(shuffled(jdl.FileDataset(tables)))


def test_an_object_that_is_rewritten(port, store):
    store.pipe_file("data/one.jsonl.gz", gzip.compress(b"1\n2\n"))
    dataset = remote("one.jsonl.gz", port)
    store.pipe_file("data/one.jsonl.gz", gzip.compress(b"3\n4\n"))
    with pytest.raises(ValueError, match="one.jsonl.gz: it has changed"):
        whole(dataset)
    assert whole(remote("one.jsonl.gz", port)).tolist() == [3, 4]
    assert whole(remote("one.jsonl.gz", port, read=lambda url: [url])) == ["s3://data/one.jsonl.gz"]


def test_as_many_requests_at_once_as_there_are_threads(proxy, tables, tmp_path):
    proxy.delay = 0.2
    remote("tables", proxy.port, index=tmp_path / "index.json")  # or an earlier test has counted
    assert proxy.connections > 32


def test_a_save_is_written_resumed_and_read(port, store, tmp_path):
    from tests.files.saving import Failing, contents

    dataset, options = jdl.as_dataset(np.arange(5000)), {"storage_options": options_for(port)}
    with pytest.raises(KeyboardInterrupt):
        dataset.map(Failing(4000)).save("s3://data/save", rows_per_file=900, **options)
    with pytest.raises(ValueError, match="unfinished"):
        remote("save", port)
    with pytest.raises(FileExistsError):
        dataset.save("s3://data/save", **options)
    dataset.map(Failing()).save("s3://data/save", rows_per_file=900, resume=True, **options)
    dataset.map(Failing()).save(tmp_path, rows_per_file=900)
    store.invalidate_cache()
    assert {p.split("/")[-1]: data for p, data in store.cat("data/save/*").items()} == contents(
        tmp_path
    )
    for there, here in [
        (remote("save", port), jdl.FileDataset(tmp_path)),
        (jdl.TokenDataset("s3://data/save", 16, **options), jdl.TokenDataset(tmp_path, 16)),
    ]:
        loaders = (jdl.DataLoader(d, "jax", 64, True, shuffle_buffer=500) for d in (there, here))
        assert_same_tree(*map(list, loaders))
        with pytest.warns(UserWarning, match="read at random"):
            assert_same_tree(*(next(jdl.DataLoader(d, "jax", 64, True)) for d in (there, here)))


def test_records(port, store, tmp_path):
    from tests.files.records import RECORDS, array_record, tfrecord

    store.put(str(tfrecord(tmp_path / "a")), "data/a.tfrecord")
    store.put(str(array_record(tmp_path / "b")), "data/b.array_record")
    assert whole(remote("a.tfrecord", port)) == RECORDS
    with pytest.raises(ValueError, match="only local files. Pass cache="):
        remote("b.array_record", port)
    assert whole(dataset := remote("b.array_record", port, cache=tmp_path)) == RECORDS
    (copy,) = tmp_path.glob("*/*.whole")
    copy.write_bytes(copy.read_bytes().replace(b"99\0", b"00\0")[::-1])
    assert whole(dataset) == RECORDS


def test_fsspecs_own_caches_are_replaced(proxy, tables, tmp_path):
    for kind in ("simplecache", "filecache", "blockcache"):
        options, before = (
            {"s3": options_for(proxy.port), kind: {"cache_storage": str(tmp_path)}},
            proxy.sent,
        )
        dataset = jdl.FileDataset(f"{kind}::s3://data/tables", storage_options=options)
        assert numbers(shuffled(dataset)) == numbers(shuffled(jdl.FileDataset(tables)))
        assert (proxy.sent - before > 5e6) == (kind == "simplecache")


def test_a_replaced_object_is_never_read(port, store):
    from tests.files.written import parquet

    store.pipe_file("data/replaced/a.parquet", parquet(0))
    dataset = remote("replaced", port)
    assert dataset[0] == {"n": 0}
    for rows in (400, 3):
        store.pipe_file("data/replaced/a.parquet", parquet(1000, rows))
        with pytest.raises(ValueError, match="a.parquet: it has changed"):
            whole(dataset)


def test_wrong_keys_give_their_status(port):
    for path in ("s3://data/tables", "s3://data/tables/*.parquet"):
        with pytest.raises(OSError, match="Cannot read.*403"):
            jdl.FileDataset(path, storage_options={**options_for(port), "secret": "wrong"})


def test_the_server_is_killed_and_restarted_in_mid_epoch(server, tables):
    seen = first(batches := iter(shuffled(remote("tables", server.port))), 3)
    server.kill()
    with pytest.warns(UserWarning, match="retry_for=120") as caught:
        (later := threading.Timer(1, server.start)).start()
        try:
            seen += batches
        finally:
            later.join()
    assert_same_tree(seen, list(shuffled(jdl.FileDataset(tables))))
    assert sum("retry_for" in str(each.message) for each in caught) == 1
