"""Loaders over streams whose states, saved by a released version, lie in tests/fixtures."""

import datasets
import numpy as np
import tensorflow as tf
import torch

import jax_dataloader as jdl


class Counting:
    """A stream with an exact state of its own."""

    def __init__(self):
        self.at = self.reads = 0

    def __iter__(self):
        while self.at < 18:
            self.at, self.reads = self.at + 1, self.reads + 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def table():
    columns = {"i": range(24), "w": np.arange(24, dtype=np.float32), "ids": [[1, 2], [3]] * 12}
    return datasets.Dataset.from_dict({**columns, "maybe": [None] + [1] * 23}).to_iterable_dataset(
        3
    )


def tensors():
    return tf.data.Dataset.range(20).map(lambda i: {"i": i, "name": tf.strings.as_string(i)})


def torch_sampler():
    return torch.utils.data.RandomSampler(range(20), generator=torch.Generator().manual_seed(0))


def loader(dataset, **options):
    return jdl.DataLoader(dataset, batch_size=4, **options)


STREAMS = {
    "own state": lambda: loader(Counting()),
    "table": lambda: loader(table()),
    "table, shuffled": lambda: loader(table(), shuffle=True, shuffle_buffer=6),
    "table, its buffer": lambda: loader(table().shuffle(seed=0, buffer_size=5)),
    "table, filtered": lambda: loader(table().filter(lambda row: row["i"] % 5)),
    "table, mapped": lambda: loader(table().map(lambda row: {"j": row["i"] + 1})),
    "table, skipped": lambda: loader(table().shuffle(seed=0, buffer_size=5).skip(4)),
    "tf.data": lambda: loader(tensors().shuffle(9, seed=1), shuffle=True, shuffle_buffer=6),
    "torch sampler": lambda: loader(np.arange(20), sampler=torch_sampler()),
    "lists": lambda: jdl.DataLoader(np.arange(9), batch_sampler=[[0], [], [3, 4], [8, 1], [2]]),
}


def numbers(batches):
    return [(batch["i"] if isinstance(batch, dict) else batch).tolist() for batch in batches]
