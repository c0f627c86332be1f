"""Inputs, targets, segments and positions, from tokens that already end their documents."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jax_dataloader._base.checks import Array


@dataclass(frozen=True)
class Cut:
    length: int
    eos_token_id: int | None
    ignore_index: int

    def __call__(self, windows: Array) -> dict[str, Array]:
        "The fields of rows, from `length + 1` tokens for each."
        count = len(windows)
        length = self.length
        if not np.can_cast(windows.dtype, np.int32):
            for token in windows.min(initial=0), windows.max(initial=0):
                if not -(2**31) <= token < 2**31:
                    raise ValueError(
                        f"it has the token {token}, which is past int32. Is dtype right?"
                    )
        inputs = windows[:, :-1].astype(np.int32)
        targets = windows[:, 1:].astype(np.int32)
        starts = np.zeros(count * length + 1, bool)  # of segments
        if self.eos_token_id is not None:
            np.equal(inputs.ravel(), self.eos_token_id, out=starts[1:])
            targets.ravel()[np.flatnonzero(starts[1:])] = self.ignore_index
        starts[::length] = True
        bounds = np.flatnonzero(starts)
        firsts = bounds[:-1]
        lengths = bounds[1:] - bounds[:-1]
        numbers = np.arange(1, len(bounds)) - bounds.searchsorted(firsts - firsts % length)
        positions = (firsts % length).astype(np.int32).repeat(lengths).reshape(count, length)
        np.subtract(np.arange(length, dtype=np.int32), positions, out=positions)
        segments = numbers.astype(np.int32).repeat(lengths).reshape(count, length)
        return {
            "inputs": inputs,
            "targets": targets,
            "segment_ids": segments,
            "positions": positions,
        }
