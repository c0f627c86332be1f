"""Sorted data, and the loaders over it whose states lie in tests/fixtures/first_shuffles.json."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jax_dataloader as jdl


def write_sorted(folder, rows=200_000, tiny_files=0):
    numbers = np.arange(rows)
    pq.write_table(pa.table({"i": numbers, "label": numbers * 10 // rows}), folder / "all.parquet")
    for i in range(tiny_files):
        pq.write_table(pa.table({"i": [rows + i], "label": [0]}), folder / f"tiny-{i}.parquet")
    return jdl.FileDataset(folder)


def sorted_stream(rows=200_000, files=100):
    numbers = np.arange(rows)
    table = datasets.Dataset.from_dict({"i": numbers, "label": numbers * 10 // rows})
    return table.to_iterable_dataset(files)


DATASETS = {
    "one row group": lambda folder: write_sorted(folder, 30_000),
    "stream": lambda _: sorted_stream(30_000, 10),
    "mixture": lambda folder: jdl.MixedDataset(
        {"file": write_sorted(folder, 30_000), "stream": sorted_stream(30_000, 10)},
        {"file": 1, "stream": 1},
    ),
}


def make(dataset, backend="jax"):
    return jdl.DataLoader(dataset, backend, 8, shuffle=True, generator=3)
