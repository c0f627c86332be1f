"""Every dataset of files, through the real gcsfs against an emulator of GCS."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.files.written import numbers, write
from tests.media.pictures import write_folder
from tests.support import assert_same_tree, eventually, free_address, whole

os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    host, port = free_address().split(":")
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", host, "--port", port]
    command += ["--in-memory", "--default-bucket", "b", "-q"]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("gcs")) as server:
        try:
            eventually(listening, 60)
            yield {"token": "anon", "project": "p", "endpoint_url": f"http://{host}:{port}"}
        finally:
            server.kill()


@pytest.fixture
def upload(options, tmp_path):
    import gcsfs

    def upload(folder):
        fs = gcsfs.GCSFileSystem(**options)
        for path in filter(os.path.isfile, folder.rglob("*")):
            fs.pipe_file(f"b/{tmp_path.name}/{path.relative_to(folder)}", path.read_bytes())
        return f"gs://b/{tmp_path.name}"

    return upload


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl.zst", "tar"])
def test_folders_globs_the_cache_and_the_index(options, upload, suffix, tmp_path):
    local = write(tmp_path / "data", suffix, [300, 77], 100)
    url = upload(local)
    expected = list(jdl.DataLoader(jdl.FileDataset(local), batch_size=64, shuffle=True))
    for path, more in [
        (url, {}),
        (f"{url}/*.{suffix}", {"cache": tmp_path / "cache"}),
        (url, {"index": f"{url}-index.json"}),
        (url, {"index": f"{url}-index.json", "cache": tmp_path / "cache"}),
    ]:
        dataset = jdl.FileDataset(path, storage_options=options, **more)
        assert_same_tree(list(jdl.DataLoader(dataset, batch_size=64, shuffle=True)), expected)


@pytest.mark.filterwarnings("ignore:The remote files")
def test_a_save_that_is_resumed_and_its_tokens(options, backend):
    url, failing = f"gs://b/save-{backend}", [True]

    def row(i):
        if i == 250 and failing:
            raise OSError("made up")
        return {"n": i, "input_ids": np.uint16([i, i])}

    dataset = jdl.as_dataset(np.arange(300)).map(row)
    with pytest.raises(OSError, match="made up"):
        dataset.save(url, rows_per_file=100, storage_options=options)
    with pytest.raises(ValueError, match="unfinished"):
        jdl.FileDataset(url, storage_options=options)
    failing.clear()
    dataset.save(url, rows_per_file=100, resume=True, storage_options=options)
    assert numbers([whole(jdl.FileDataset(url, storage_options=options), backend)]) == list(
        range(300)
    )
    tokens = jdl.TokenDataset(url, 4, storage_options=options)
    assert whole(tokens, backend)["inputs"][1].tolist() == [2, 2, 3, 3]


def test_an_image_folder(options, upload, tmp_path):
    local = write_folder(tmp_path / "photos")
    remote = jdl.vision.ImageFolder(upload(local), storage_options=options)
    assert_same_tree(whole(remote), whole(jdl.vision.ImageFolder(local)))
