"""MurmurHash3 (x86, 32 bits, seed 0) of many short byte strings at once.

Each step mixes the next four bytes into the hash of every string that has them:

    b"abcdefghij"   abcd  efgh  ij
    b"abcde"        abcd        e

Users' embedding tables are laid out by these hashes, so they must never change.
"""

from __future__ import annotations

import numpy as np

from jax_dataloader._base.checks import Array

_LOW_BYTES = np.array([0, 0xFF, 0xFFFF, 0xFFFFFF], np.uint32)


def _rotated(words: Array, bits: int) -> Array:
    rotated: Array = words << np.uint32(bits)
    rotated |= words >> np.uint32(32 - bits)
    return rotated


def _scrambled(words: Array) -> Array:
    scrambled: Array = _rotated(words * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    return scrambled


def _mixed(hashes: Array, words: Array) -> Array:
    mixed: Array = _rotated(hashes ^ _scrambled(words), 13) * np.uint32(5) + np.uint32(0xE6546B64)
    return mixed


def murmur3(data: bytes, starts: Array, lengths: Array) -> Array:
    "The uint32 hash of each of these runs of `data`."
    # The four bytes from each offset. Gathers from this aligned copy are five times as quick.
    word_at = np.ndarray(len(data) + 1, "<u4", data + bytes(4), strides=(1,)).copy()
    hashes = np.zeros(len(starts), np.uint32)
    words = lengths >> 2
    done = 0  # words of each row that has so many
    rows = np.flatnonzero(words > done)
    while len(rows):
        counts = words.take(rows)
        shortest = int(counts.min())
        running = hashes.take(rows)
        firsts = starts.take(rows)
        for step in range(done, shortest):
            running = _mixed(running, word_at[4 * step :].take(firsts))
        hashes[rows] = running
        done = shortest
        rows = rows[counts > done]
    if (spare := lengths & 3).any():
        hashes ^= _scrambled(word_at.take(starts + 4 * words) & _LOW_BYTES.take(spare))

    hashes ^= lengths.astype(np.uint32)
    hashes ^= hashes >> np.uint32(16)
    hashes *= np.uint32(0x85EBCA6B)
    hashes ^= hashes >> np.uint32(13)
    hashes *= np.uint32(0xC2B2AE35)
    hashes ^= hashes >> np.uint32(16)
    return hashes
