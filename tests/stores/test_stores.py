"""Versions, listings and failures, through the real clients of the web, GCS and the Hub."""

import io
import os
import socket
import threading
import time

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import jax_dataloader as jdl
from jax_dataloader._storage.arguments import Storage
from jax_dataloader._storage.retrying import may_pass
from tests.files.written import numbers, parquet
from tests.media.pictures import encoded, tile
from tests.stores.servers import GCS, Hub, serving
from tests.stores.web import Handler, web_server
from tests.support import first, whole

os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"


def npy(start):
    np.save(file := io.BytesIO(), np.arange(start, start + 400))
    return file.getvalue()


class Remote:
    """A store with a way to write to it behind the client's back."""

    def __init__(self, url, put, server=None, **options):
        self.url, self.put, self.server, self.options = url, put, server, options

    def open(self, path, kind=jdl.FileDataset, **options):
        return kind(f"{self.url}/{path}", storage_options=self.options, **options)


@pytest.fixture
def hub():
    with serving(Hub) as server:
        yield Remote("hf://datasets/org/data", server.put, server, endpoint=server.url, token=False)


@pytest.fixture
def gcs():
    import gcsfs  # noqa: F401

    with serving(GCS) as server:
        yield Remote(
            "gs://b", server.put, server, endpoint_url=server.url, token="anon", project="p"
        )


@pytest.fixture
def web(tmp_path):
    times = iter(range(1000, 10**6, 10))

    def put(name, data):
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (now := next(times), now))

    with web_server(tmp_path / "site") as server:
        yield Remote(server.url, put, server)


@pytest.fixture
def memory(tmp_path):
    url = f"memory://{tmp_path.name}"
    return Remote(url, lambda name, data: fsspec.filesystem("memory").pipe(f"{url}/{name}", data))


@pytest.fixture(params=["hub", "gcs", "web", "memory"])
def remote(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("name", "content"), [("d/a.parquet", parquet), ("d/a.npy", npy)])
def test_a_replaced_file_is_never_read_nor_cached(remote, name, content, tmp_path):
    remote.put(name, content(0))
    uncached, cached = remote.open(name), remote.open(name, cache=tmp_path / "cache")
    assert uncached[0] in (0, {"n": 0})
    remote.put(name, content(1000))  # of the same size
    with pytest.raises(ValueError, match="a.(parquet|npy): it has changed"):
        whole(uncached, on_error="skip")
    with pytest.raises(ValueError, match="has changed"):
        whole(cached)
    remote.put(name, content(0))
    again = whole(remote.open(name, cache=tmp_path / "cache"))
    assert (again["n"] if isinstance(again, dict) else again).tolist() == list(range(400))


def test_a_replaced_image_is_not_cut_to_its_old_size(remote):
    remote.put("photos/cat/0.png", encoded(tile(0), "PNG"))
    photos = remote.open("photos", jdl.vision.ImageFolder)
    assert photos[0] == {"image": encoded(tile(0), "PNG"), "label": 0}
    remote.put("photos/cat/0.png", encoded(tile(1).resize((99, 99)), "PNG"))
    with pytest.raises(ValueError, match="0.png: it has changed"):
        photos[0]


def test_an_epoch_on_the_hub_makes_no_call_of_its_api(hub, backend):
    for i in range(20):
        hub.put(f"data/{i:02}.parquet", parquet(40 * i, 40))
    dataset = hub.open("data")
    assert hub.server.count("/api/") <= 5
    hub.server.log.clear()
    fs = fsspec.filesystem("hf", **hub.options)
    seen = []
    for batch in jdl.DataLoader(dataset, backend, 500, shuffle=True):
        fs.dircache.clear()  # as another thread may
        seen += batch["n"].tolist()
    assert sorted(seen) == list(range(800)) and hub.server.count("/api/") == 0


def test_a_list_of_files_on_the_hub_is_listed_once(hub):
    for i in range(20):
        hub.put(f"data/{i:02}.jsonl", b'{"n": %d}\n' % i)
    urls = [f"{hub.url}/data/{i:02}.jsonl" for i in range(20)]
    assert numbers([whole(jdl.FileDataset(urls, storage_options=hub.options))]) == list(range(20))
    assert hub.server.count("/api/") <= 3


def test_the_hub_drops_a_connection(hub):
    hub.put("a.parquet", parquet(0))
    dataset = hub.open("a.parquet")
    hub.server.faults = [("resolve", "drop")]
    with pytest.warns(UserWarning, match="RemoteProtocolError"):
        assert numbers([whole(dataset)]) == list(range(400))


def test_a_token_that_cant_be_renewed_for_want_of_a_connection():
    from gcsfs.retry import HttpError
    from google.auth.exceptions import RefreshError, TransportError

    def refused(cause):
        error = HttpError({"code": 401, "message": "Invalid Credentials"})
        error.__cause__ = RefreshError("made up")
        error.__cause__.__cause__ = cause
        return error

    assert may_pass(refused(TransportError("no route"))) and not may_pass(refused(None))


@pytest.mark.slow
def test_a_request_that_sends_nothing_is_made_again(web, monkeypatch):
    def with_less_patience(storage, *arguments, init=Storage.__init__, **options):
        init(storage, *arguments, **options)
        storage.silence /= 5

    monkeypatch.setattr(Storage, "__init__", with_less_patience)
    web.put("a.npy", npy(0))
    dataset, answer, hung = web.open("a.npy", retry_for=5), Handler.do_GET, threading.Event()

    def hang_once(handler):
        if hung.is_set():
            return answer(handler)
        hung.set()
        handler.connection.recv(1, socket.MSG_PEEK)  # until the client gives up

    monkeypatch.setattr(Handler, "do_GET", hang_once)
    with pytest.warns(UserWarning, match="Timeout"):
        assert dataset[7] == 7


def test_gcs_metadata_is_no_change_and_gzip_encoding_is_named(gcs):
    gcs.put("d/a.parquet", parquet(0))
    gcs.put("d/README.md", b"x")
    gcs.server.metadata["d/README.md"] = {"contentEncoding": "gzip"}
    dataset = gcs.open("d")
    gcs.server.metadata["d/a.parquet"] = {"etag": "b", "updated": "2026-01-01T00:00:00.000Z"}
    gcs.server.log.clear()
    assert numbers([whole(dataset)]) == list(range(400))
    assert len(gcs.open("d")) == 400
    gcs.put("e.jsonl", b"1\n")
    gcs.server.metadata["e.jsonl"] = {"contentEncoding": "gzip"}
    with pytest.raises(ValueError, match="e.jsonl.*Content-Encoding: gzip"):
        gcs.open("e.jsonl", on_error="skip")


def test_gcs_lists_only_what_was_asked_for(gcs):
    gcs.put("d/a.parquet", parquet(0))
    for i in range(30):
        gcs.put(f"d/photos/{i}/0.png", b"x")
    assert len(gcs.open("d/*.parquet")) == 400
    listings = [request for request in gcs.server.log if "prefix=" in request]
    assert all("delimiter=/" in request for request in listings)
    gcs.server.log.clear()
    assert len(gcs.open("d/photos", jdl.vision.ImageFolder).classes) == 30
    assert gcs.server.count("prefix=") <= 4


def test_an_index_that_cant_be_written_is_a_warning(gcs, monkeypatch):
    async def at_once(_):
        pass

    monkeypatch.setattr("gcsfs.retry.asyncio.sleep", at_once)  # its own backoff takes 30 s
    gcs.put("d/a.parquet", parquet(0))
    gcs.server.faults = [("^POST", 429)]
    with pytest.warns(UserWarning, match="index can't be written"):
        assert len(gcs.open("d", index="gs://b/index.json")) == 400


@pytest.mark.filterwarnings("ignore:A request")
@pytest.mark.parametrize(
    ("store", "status"), [("web", 403), ("web", 503), ("gcs", 403), ("hub", 403)]
)
def test_a_failure_at_opening_has_its_status(store, status, request):
    remote = request.getfixturevalue(store)
    remote.put("d/a.parquet", parquet(0))
    remote.server.faults = [("", status)]
    remote.server.forbidden = status == 403
    remote.server.busy_until = time.monotonic() + 99
    for path, kind in [
        ("d", jdl.FileDataset),
        ("d/*.parquet", jdl.FileDataset),
        ("d", jdl.vision.ImageFolder),
        ("d", lambda *a, **k: jdl.TFDSDataset(*a, "train", **k)),
    ]:
        with pytest.raises(OSError, match=f"Cannot read.*{status}"):
            remote.open(path, kind, retry_for=0.1)


class TwoSpellings(MemoryFileSystem):
    """A listing gives a bare tag and a time; `info` gives the tag in quotes."""

    protocol = "spellings"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("spellings://"))

    def ls(self, path, detail=True, **options):
        return [{**each, "etag": "0x8D", "mtime": 5} for each in super().ls(path, True)]

    def info(self, path, **options):
        return {**super().info(path), "etag": '"0x8D"', "created": None}


def test_a_version_that_is_spelt_in_two_ways(tmp_path):
    fsspec.register_implementation("spellings", TwoSpellings, clobber=True)
    TwoSpellings().pipe(f"/{tmp_path.name}/a.parquet", parquet(0))
    assert numbers([whole(jdl.FileDataset(f"spellings://{tmp_path.name}"))]) == list(range(400))


def test_a_list_of_urls_opens_with_one_head_each(web, monkeypatch):
    urls = []
    for i in range(5):
        web.put(f"{i}.parquet", parquet(0))
        urls.append(f"{web.url}/{i}.parquet")
    jdl.FileDataset(urls)
    asked, answer = [], Handler.do_GET
    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(Handler, method, lambda h: asked.append(h.command) or answer(h))
    assert len(jdl.FileDataset(urls)) == 2000 and asked == ["HEAD"] * 5


@pytest.mark.filterwarnings("ignore:A request")
@pytest.mark.parametrize("done_anyway", [False, True])
def test_a_saves_marker_outlasts_an_outage(tmp_path, monkeypatch, done_anyway):
    def failing_once(name):
        method, failed = getattr(MemoryFileSystem, name), []

        def call(fs, path, *arguments, **options):
            if failed or not path.endswith(".save"):
                return method(fs, path, *arguments, **options)
            failed.append(method(fs, path, *arguments, **options) if done_anyway else None)
            raise ConnectionError

        monkeypatch.setattr(MemoryFileSystem, name, call)
        return failed

    failures = [failing_once("pipe_file"), failing_once("rm_file")]
    url = f"memory://{tmp_path.name}/save"
    jdl.as_dataset(np.arange(9)).save(url)
    assert all(failures) and whole(jdl.FileDataset(url)).tolist() == list(range(9))


def test_array_record_through_a_cache_smaller_than_the_shards_in_flight(web, tmp_path):
    import psutil
    from array_record.python.array_record_module import ArrayRecordWriter

    for i in range(16):
        writer = ArrayRecordWriter(str(tmp_path / "one"), "group_size:1,uncompressed")
        for j in range(20):
            writer.write(b"%4d" % (20 * i + j) + os.urandom(4000))
        writer.close()
        web.put(f"{i:02}.array_record", (tmp_path / "one").read_bytes())
    limit = 3 * (tmp_path / "one").stat().st_size
    dataset = web.open("", cache=tmp_path / "cache", cache_bytes=limit)
    batches = jdl.DataLoader(dataset, batch_size=80, shuffle=True)
    assert sorted(int(row[:4]) for batch in batches for row in batch) == list(range(320))
    held = [f"/proc/self/fd/{fd}" for fd in range(psutil.Process().num_fds() + 200)]
    copies = {os.readlink(fd) for fd in held if os.path.islink(fd) and ".whole" in os.readlink(fd)}
    assert len(copies) <= 3


@pytest.mark.filterwarnings("ignore:The remote files")
def test_a_small_cache_adds_no_traffic_to_shuffled_tokens(web, tmp_path):
    web.put("t.bin", np.random.default_rng(0).integers(9999, size=15_000_000, dtype="u2").tobytes())

    def traffic(**options):
        tokens = web.open(
            "t.bin", lambda *a, **k: jdl.TokenDataset(*a, 1024, dtype="u2", **k), **options
        )
        web.server.sent = 0
        first(jdl.DataLoader(tokens, batch_size=8, shuffle=True), 4)
        return web.server.sent

    assert traffic(cache=tmp_path / "cache", cache_bytes=1_500_000) <= traffic()


def test_local_files_take_the_arguments_of_remote_ones(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy(0))
    options = {"cache": tmp_path / "cache", "cache_bytes": 10**6, "retry_for": 5}
    assert len(jdl.FileDataset(tmp_path / "a.npy", **options)) == 400
    assert not (tmp_path / "cache").exists()
