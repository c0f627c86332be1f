"""Folders whose rows say which file they came from, and the advice in an error."""

import ast
import gzip
import io
import json
import re
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl


def _content(name):
    if name.endswith(".gz"):
        return gzip.compress(_content(name[:-3]))
    buffer = io.BytesIO()
    table = pa.table({"n": [1]})
    if name.endswith(".parquet"):
        pq.write_table(table, buffer)
    elif name.endswith(".arrow"):
        with pa.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table)
    elif name.endswith(".npy"):
        np.save(buffer, np.zeros(3))
    elif name.endswith(".tar"):
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            archive.addfile(tarfile.TarInfo("a.cls"))
    elif name.endswith((".json", ".jsonl")):
        buffer.write(json.dumps({"n": 1}).encode() + b" " * 40 * name.endswith("l"))
    else:
        buffer.write(b"n\n1\n")
    return buffer.getvalue()


def lay_out(folder, names):
    """Write the files that a text names. A name that ends in `+` is a file of 40 kB."""
    for name in names.split():
        path = folder / name.rstrip("+")
        path.parent.mkdir(parents=True, exist_ok=True)
        large = b"[" + b"1," * 20_000 + b"1]" if ".json" in name else b"n\n" + b"1\n" * 20_000
        path.write_bytes(large if name.endswith("+") else _content(name))
    return folder


def chosen(root, pattern="", **options):
    """The files that are read, as a text like that of `lay_out`."""
    files = jdl.FileDataset(f"{root}{pattern}", **options).files
    return " ".join(file.split(f"{str(root).rpartition('/')[2]}/", 1)[1] for file in files)


def offered(build, argument):
    """The values that the error of `build()` offers for an argument."""
    with pytest.raises(ValueError) as caught:
        build()
    pattern = rf"\b{argument}=('[^']*'|\[[^]]*\]|True|False)"
    return [ast.literal_eval(text) for text in re.findall(pattern, str(caught.value))]
