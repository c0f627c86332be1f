"""Small files of each format, for the tests of files and stores."""

import io
import json
import tarfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jax_dataloader as jdl

FORMATS = [
    "parquet",
    "arrow",
    "stream.arrow",
    "jsonl",
    "jsonl.gz",
    "jsonl.zst",
    "jsonl.bz2",
    "json.xz",
    "json",
    "tar",
    "tar.gz",
]


SAMPLES = jdl.on_samples(list)


def add(archive, name, data=b"", kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = len(data), kind
    archive.addfile(member, io.BytesIO(data))


def write(folder, suffix, sizes, chunk):
    """Files whose rows count up from 0, as the field `n`."""
    for i, (size, start) in enumerate(zip(sizes, np.cumsum([0, *sizes]).tolist())):
        rows, table = range(start, start + size), pa.table({"n": np.arange(start, start + size)})
        with fsspec.open(f"{folder}/{i:05}.{suffix}", "wb", compression="infer") as file:
            if suffix == "parquet":
                pq.write_table(table, file, chunk, write_page_checksum=True)
            elif "arrow" in suffix:
                with (pa.ipc.new_stream if "stream" in suffix else pa.ipc.new_file)(
                    file, table.schema
                ) as writer:
                    writer.write_table(table, chunk)
            elif "tar" in suffix:
                with tarfile.open(fileobj=file, mode="w|") as archive:
                    for n in rows:
                        add(archive, f"{n}.n", b"%d" % n)
            elif suffix == "json":
                file.write(json.dumps([{"n": n} for n in rows], indent=1).encode())
            else:
                file.write(b"".join(b'{"n": %d}\n' % n for n in rows))
    return folder


def numbers(batches):
    return [int(n) for batch in batches for n in batch["n"]]


def write_table(table, path, chunk=None):
    if path.suffix == ".parquet":
        return pq.write_table(table, path, chunk)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, chunk)


def in_memory(folder):
    fsspec.filesystem("memory").put(str(folder), f"/{folder.name}", recursive=True)
    return f"memory://{folder.name}"


def parquet(start, rows=400):
    file = io.BytesIO()
    table = pa.table({"n": np.arange(start, start + rows)})
    pq.write_table(table, file, 20, compression=None, write_statistics=False)
    return file.getvalue()
