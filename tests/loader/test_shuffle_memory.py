"""A shuffle's memory is measured as its buffer fills."""

import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader._streams import memory

PEAK = """
import re, sys
import pyarrow.parquet
import jax_dataloader as jdl

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

dataset = jdl.FileDataset(sys.argv[1])
dataset[0]
before = kilobytes("VmRSS")
try:
    print(sum(int(batch["x"].sum()) for batch in jdl.DataLoader(dataset, "jax", 8192, True)))
except ValueError as error:
    print(error)
print((kilobytes("VmHWM") - before) // 1000)
"""


def shuffle_apart(path):
    """What an epoch gives, and the megabytes that it takes."""
    done = subprocess.run([sys.executable, "-c", PEAK, path], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    result, peak = done.stdout.splitlines()
    return result, int(peak)


def write_growing(path, rows, length, **options):
    """A small file whose first rows are short, and whose others are long."""
    codes = (np.arange(rows) >= 100).astype(np.int8)
    texts = pa.DictionaryArray.from_arrays(codes, ["a", "a" * length])
    pq.write_table(pa.table({"x": texts}), path, store_schema=False, **options)
    return path


@pytest.mark.slow
def test_small_rows_are_shuffled_whole_in_little_memory(tmp_path):
    numbers = np.arange(5_000_000, dtype=np.int32)
    pq.write_table(pa.table({"x": numbers}), tmp_path / "a.parquet")
    total, peak = shuffle_apart(tmp_path)
    assert int(total) == numbers.sum() and peak < 200


@pytest.mark.slow
def test_a_small_file_that_decodes_to_gigabytes_is_refused_within_the_limit(tmp_path):
    path = write_growing(tmp_path / "a.parquet", 30_000, 100_000)
    message, peak = shuffle_apart(path)
    assert re.search("too large to be shuffled whole.*save.*shuffle_buffer=10_000", message)
    assert peak < 1500


def advised_buffer(dataset, backend):
    with pytest.raises(ValueError, match="buffer of 10,000 of these rows takes over") as error:
        next(jdl.DataLoader(dataset, backend, shuffle=True))
    return int(re.search(r"shuffle_buffer=([\d_]+)", str(error.value))[1])


def test_a_default_buffer_of_files_has_a_limit(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("jax_dataloader._streams.memory.BufferMeter.limit", 10**7)
    dataset = jdl.FileDataset(
        write_growing(tmp_path / "a.parquet", 20_000, 2000, row_group_size=500)
    )
    buffer = advised_buffer(dataset, backend)
    assert (
        len(next(jdl.DataLoader(dataset, backend, shuffle=True, shuffle_buffer=buffer))["x"]) == 1
    )


def test_a_default_buffer_of_a_stream_has_a_limit(backend, monkeypatch):
    """The limit and the rows have a hundredth of their size: 4 GB and 1 MB."""
    monkeypatch.setattr(memory, "MOST_IN_BUFFER", memory.MOST_IN_BUFFER // 100)
    monkeypatch.setattr(memory.BufferMeter, "limit", memory.BufferMeter.limit // 100)

    class Episodes:
        def __iter__(self):
            return (np.broadcast_to(np.uint8(i % 256), 10**4) for i in range(20_000))

    assert advised_buffer(Episodes(), backend) == 1000
