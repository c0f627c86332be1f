"""Permutations and uniform draws that stay the same in every release.

Only frozen algorithms are used here: BLAKE2, `RandomState.permutation` and integer arithmetic.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array

Lookup: TypeAlias = Callable[[Array], Array]  # positions in an epoch -> rows
TABLE_LIMIT = 2**20  # larger permutations are computed piecemeal
_per_thread = threading.local()


def hash_key(*parts: int | str) -> Array:
    """Eight 32-bit words from a seed, an epoch and a purpose. Adding them would let seeds share
    orders."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=32).digest()
    return np.frombuffer(digest, "<u4")


def hash_seed(*parts: int | str) -> int:
    "As `hash_key`, for one seed of 64 bits."
    return int(hash_key(*parts).view("<u8")[0])


def _scramble(x: Array) -> Array:
    "SplitMix64's finaliser, in place."
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def unit_interval(bits: Array) -> Array:
    "Random 64-bit words as floats strictly between 0 and 1."
    floats: Array = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    return floats


def uniform(key: Array, positions: Array) -> Array:
    "One uniform draw for each position, whichever other positions are asked for."
    first, second = key.view("<u8")[:2]
    counter = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + first
    return unit_interval(_scramble(_scramble(counter) ^ second))


def _feistel(size: int, key: Array, positions: Array) -> Array:
    "A keyed bijection of the next power of two, applied again to whatever lands beyond `size`."
    bits = (size - 1).bit_length()
    low_bits = bits // 2
    high_bits = bits - bits // 2
    round_keys = _scramble(key.astype(np.uint64)[:6] + key.view("<u8")[3]).reshape(3, 2)

    def encrypt(x: Array) -> Array:
        high = x >> np.uint64(low_bits)
        low = x & np.uint64((1 << low_bits) - 1)
        for first, second in round_keys:
            high ^= _scramble(low + first) >> np.uint64(64 - high_bits)
            low ^= _scramble(high + second) >> np.uint64(64 - low_bits)
        joined: Array = high << np.uint64(low_bits) | low
        return joined

    rows = encrypt(positions.astype(np.uint64))
    outside = np.flatnonzero(rows >= size)
    while outside.size:
        rows[outside] = again = encrypt(rows[outside])
        outside = outside[again >= size]
    return rows.view(np.int64)


class Listed:
    "A lookup in a list of all the rows, from which a run of positions needs no copy."

    def __init__(self, rows: Array) -> None:
        self.rows = rows

    def __call__(self, positions: Array) -> Array:
        return self.rows.take(positions)


def _seeded(key: Array) -> np.random.RandomState:
    "As `RandomState(key)`, which takes ten times as long. A small dataset needs one for each pass."
    if not hasattr(_per_thread, "generator"):
        _per_thread.generator = np.random.RandomState()
    generator: np.random.RandomState = _per_thread.generator
    generator.seed(key)
    return generator


def permutation(size: int, key: Array) -> Lookup:
    "A shuffled order of `range(size)`, in bounded memory at any size."
    if size <= TABLE_LIMIT:
        return Listed(_seeded(key).permutation(size))
    return lambda positions: _feistel(size, key, positions)


def permute_each(places: Array, sizes: Array, key: Array, *names: Array) -> Array:
    """For each place, its row in a shuffled order of `range(size)`. Places with equal `names` and
    sizes share an order, so one call serves any number of sources and passes."""
    keys = np.full(len(places), key.view("<u8")[0])
    for name in names:
        keys = _scramble(keys + name.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    one = np.uint64(1)
    bits = np.maximum(np.frexp(sizes - 1)[1], 5).astype(np.uint64)
    rows = np.empty(len(places), np.int64)
    todo = np.arange(len(places))
    # A Feistel network on a few bits misses some orders, and a keyed rotation adds those.
    x = (places.astype(np.uint64) + keys % sizes.astype(np.uint64)) % sizes.astype(np.uint64)
    while len(todo):
        low_bits = bits >> one
        high = x >> low_bits
        low = x & ((one << low_bits) - one)
        high_shift = np.uint64(64) - bits + low_bits
        low_shift = np.uint64(64) - low_bits
        for turn in range(0, 6, 2):
            high ^= _scramble((low ^ keys) + np.uint64(turn + 1 << 56)) >> high_shift
            low ^= _scramble((high ^ keys) + np.uint64(turn + 2 << 56)) >> low_shift
        rows[todo] = x = high << low_bits | low
        outside = np.flatnonzero(x.view(np.int64) >= sizes)
        todo, x, keys, bits, sizes = (each.take(outside) for each in (todo, x, keys, bits, sizes))
    return rows
