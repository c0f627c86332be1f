"""Compressed files and tar files are read to their very end."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib

import numpy as np
import pytest

import jax_dataloader as jdl
from jax_dataloader._storage import compression
from tests.files.written import add

PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zz": zlib.compress}


def tar_of(keys):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for key in keys:
            add(archive, f"{key}.x", bytes(9000) + b"%d" % key)
    return file.getvalue()


@pytest.mark.parametrize("suffix", PACKERS)
def test_several_streams_in_one_file(suffix, tmp_path):
    data = tar_of(range(20))
    a, b, c = (PACKERS[suffix](part) for part in (data[:70_000], b"", data[70_000:]))
    path = tmp_path / f"a.tar.{suffix}"
    path.write_bytes(a + bytes(4) + b + c + bytes(8))
    assert [int(row["x"][9000:]) for row in jdl.FileDataset(path)] == list(range(20))
    lines = PACKERS[suffix](b"1\n2\n")
    path = tmp_path / f"a.jsonl.{suffix}"
    for damaged in (
        lines + b"?" + lines[1:] + lines,
        lines + bytes(8) + lines[8:],
        lines + lines[:-1],
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=path.name):
            jdl.FileDataset(path)


@pytest.mark.parametrize("name, suffix", [("zlib", "zz"), ("bz2", "bz2"), ("xz", "xz")])
@pytest.mark.parametrize("piece", [1, 7, 1 << 16])
def test_streams_end_anywhere_in_a_read(name, suffix, piece, monkeypatch):
    monkeypatch.setattr(compression, "_AT_A_TIME", piece)
    parts = [np.random.default_rng(0).bytes(300), b"a" * 8192, b"b" * 30_000]
    packed = b"".join(map(PACKERS[suffix], parts))
    stream = compression.decompressed(io.BytesIO(packed), name)
    assert stream.read() == b"".join(parts)
    assert stream.seek(290) == 290 and stream.read(12) == parts[0][290:] + b"aa"


def test_a_count_that_missed_a_stream_is_dropped(tmp_path, monkeypatch):
    path = tmp_path / "a.jsonl.xz"
    path.write_bytes(lzma.compress(b"1\n") + bytes(4) + lzma.compress(b"2\n"))
    with monkeypatch.context() as patch:  # lzma's own reader, which 0.4.0 counted with
        patch.delitem(compression._DECOMPRESSORS, "xz")
        assert len(jdl.FileDataset(path)) == 1
    with pytest.raises(Exception, match="more rows than when they were counted"):
        list(jdl.FileDataset(path))
    assert list(jdl.FileDataset(path)) == [1, 2]


@pytest.mark.parametrize("count", [True, False])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_members_after_the_end_of_an_archive(name, count, tmp_path):
    joined = tar_of([0, 1]) + tar_of([2])
    (tmp_path / name).write_bytes(gzip.compress(joined) if "gz" in name else joined)
    with pytest.raises(ValueError, match="a.tar.*goes on after the zeros"):
        list(jdl.DataLoader(jdl.FileDataset(tmp_path, count=count)))


def test_a_compressed_archive_under_a_plain_name(tmp_path):
    (tmp_path / "a.tar").write_bytes(gzip.compress(tar_of([0])))
    with pytest.raises(ValueError, match=r"Add \.gz to its name"):
        jdl.FileDataset(tmp_path)
    assert len(jdl.FileDataset((tmp_path / "a.tar").rename(tmp_path / "a.tar.gz"))) == 1


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_the_times_of_an_incremental_archive_are_no_folders(name, tmp_path):
    data = b""
    for member, accessed in (("s/0.a", 10**9), ("s/0.b", 11**8)):
        header = bytearray(tarfile.TarInfo(member).tobuf(tarfile.GNU_FORMAT))
        header[345:356] = b"%011o" % accessed
        header[148:156] = b"%06o\0 " % tarfile.calc_chksums(header)[0]
        data += header
    data += bytes(1024)
    (tmp_path / name).write_bytes(gzip.compress(data) if "gz" in name else data)
    assert list(jdl.FileDataset(tmp_path)) == [{"__key__": "s/0", "a": b"", "b": b""}]
