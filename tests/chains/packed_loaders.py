"""Loaders that pack repeated data. tests/fixtures has the released code's states and rows of them."""

import numpy as np

import jax_dataloader as jdl
from tests.support import Items


def document(number):
    """Its tokens are its number plus 1, so a row shows which documents it has."""
    return np.full(3 + number * 7919 % 11, number + 1)


def documents(count, first=0):
    return jdl.as_dataset([document(number) for number in range(first, first + count)])


def numbers(row):
    """The documents of a packed row, as their tokens."""
    return row["inputs"][(row["positions"] == 0) & (row["segment_ids"] > 0)].tolist()


def rows_of(batches):
    return [numbers(dict(zip(batch, row))) for batch in batches for row in zip(*batch.values())]


def loader(dataset, **options):
    return jdl.DataLoader(dataset, batch_size=4, shuffle=True, generator=5, **options)


def mixture():
    return jdl.MixedDataset({"a": documents(40), "b": documents(900, 100)}, {"a": 1, "b": 3})


LOADERS = {
    "repeat": lambda: loader(documents(100).repeat().pack(32, 0)),
    "split": lambda: loader(documents(100).repeat().pack(32, 0, split=True)),
    "lanes": lambda: loader(documents(100).repeat().pack(32, 0), num_lanes=2),
    "mixture": lambda: loader(mixture().pack(32, 0)),
    "stream": lambda: loader(jdl.as_dataset(Items(100, document)).repeat().pack(32, 0)),
    "within a pass": lambda: loader(documents(3000).repeat().pack(32, 0)),
}
