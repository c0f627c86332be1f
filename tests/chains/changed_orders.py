"""Loaders whose order changed with format 5 of states.

`fixtures/chain_states_4.json` has, for each, the state that the release of format 4 saved after
`STOP` batches, and the batches that it gave next. `fixtures/chain_orders_5.json` has their first
batches since.
"""

import numpy as np

import jax_dataloader as jdl
from tests.support import Items

STOP = 3
SHUFFLED = {"batch_size": 4, "shuffle": True, "generator": 1}
SECOND_OF_TWO = {"num_shards": 2, "shard_index": 1}


def numbers():
    return jdl.as_dataset(np.arange(40))


def stream():
    return jdl.as_dataset(Items(200))


def three(number):
    return [3 * number, 3 * number + 1, 3 * number + 2]


def groups(dataset):
    return dataset.flat_map(three, together=True)


def buckets(**options):
    return jdl.BucketBatchSampler(lambda row: row % 5, 4, boundaries=[2, 4], **options)


CHANGED = {
    "take of endless": lambda: jdl.DataLoader(numbers().repeat().take(30), **SHUFFLED),
    "take of presplit": lambda: jdl.DataLoader(
        stream().take(100), batch_size=4, presplit="hosts", **SECOND_OF_TWO
    ),
    "flat_map of a stream": lambda: jdl.DataLoader(
        stream().flat_map(three), shuffle_buffer=50, **SHUFFLED
    ),
    "groups of a stream": lambda: jdl.DataLoader(groups(stream()), shuffle_buffer=50, **SHUFFLED),
    "take of groups": lambda: jdl.DataLoader(groups(numbers()).take(60), **SHUFFLED),
    "groups on shards": lambda: jdl.DataLoader(
        groups(numbers()).repeat(), **SHUFFLED, **SECOND_OF_TWO
    ),
}
# These are refused now, unless they go on from such a state.
REFUSED = {
    "groups on lanes": lambda: jdl.DataLoader(groups(numbers()).repeat(), num_lanes=2, **SHUFFLED),
    "groups in a mixture": lambda: jdl.DataLoader(
        jdl.MixedDataset({"a": groups(numbers()), "b": numbers()}, {"a": 1, "b": 1}), **SHUFFLED
    ),
    "groups in buckets": lambda: jdl.DataLoader(
        groups(numbers()), batch_sampler=buckets(), generator=1
    ),
}
NEW = {
    "skip": lambda: jdl.DataLoader(stream().skip(170), **SHUFFLED),
    "skip of endless": lambda: jdl.DataLoader(
        numbers().repeat().skip(5), **SHUFFLED, **SECOND_OF_TWO
    ),
}


def batches(loader, count=STOP):
    return [next(loader).tolist() for _ in range(count)]
