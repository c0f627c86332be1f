"""What `get_rng()` depends on, wherever the user's code runs.

A read is told where in training it takes place by a `Visit`. Views hand it on with the rows, so a
sample's draws depend on its position, and not on how the rows were grouped on the way.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import annotate
from jax_dataloader._base.naming import Rows, name_rows
from jax_dataloader._base.permute import hash_key
from jax_dataloader._base.runs import ranges


class Draws:
    "While entered, the key behind `get_rng()`. With `None` that function raises."

    __slots__ = ("key", "rng", "token", "batch_drew")

    def __init__(self, key: tuple[int | str, ...] | None) -> None:
        self.key, self.batch_drew = key, False  # the latter: a call for many rows, made within
        self.rng: np.random.Generator | None = None

    def __enter__(self) -> Draws:
        self.token = current_draws.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        current_draws.reset(self.token)

    def generator(self) -> np.random.Generator | None:
        if self.rng is None and self.key is not None:
            self.rng = np.random.default_rng(hash_key(*self.key))
        return self.rng


current_draws: ContextVar[Draws | None] = ContextVar("jax_dataloader_draws", default=None)


class Visit(NamedTuple):
    "Where in training some rows are read."

    seed: int
    epoch: int
    positions: Any  # of the rows in the global plan: a range or an array
    rows: Rows | None  # for errors
    key: tuple[int | str, ...] | None = None  # for a whole batch; by default its first position

    def select(self, picks: Array | slice) -> Visit:
        "The visit of some of the rows."
        at = self.positions
        at = np.arange(at.start, at.stop) if isinstance(at, range) else at
        rows = None if self.rows is None else self.rows[picks]
        return Visit(self.seed, self.epoch, at[picks], rows)

    def spread(self, counts: Array, room: int) -> Visit:
        "The visit of the rows that these are made of: `counts` for each, and at most `room`."
        starts = self.select(slice(None)).positions % (2**62 // room) * room
        rows = None if self.rows is None else self.rows.repeat(counts)
        return self._replace(positions=ranges(starts, counts), rows=rows)

    def call(self, fn: Callable[[Any], Any], value: Any, *purpose: int | str) -> Any:
        "`fn(value)` for the rows together. `purpose` tells a step of a chain from a read."
        if purpose or not self.key:
            key = (self.seed, self.epoch, *(purpose or ("sample",)), self.positions[0])
        else:
            key = (self.seed, self.epoch, *self.key)
        draws = Draws(key)
        token = current_draws.set(draws)
        try:
            return fn(value)
        except Exception as error:
            raise annotate(error, _note(purpose, self.rows, value))  # noqa: B904
        finally:
            current_draws.reset(token)
            if draws.rng is not None and (outer := current_draws.get()):
                outer.batch_drew = True

    def call_each(self, fn: Callable[[Any], object], values: list[Any], *purpose: int | str) -> Any:
        "`fn` of each row's value, with that row's own draws."
        results: list[Any] = []
        key = (self.seed, self.epoch, *(purpose or ("sample",)))
        with Draws(None) as draws:
            try:
                for value, position in zip(values, self.positions):
                    draws.key = (*key, position)
                    draws.rng = None
                    results.append(fn(value))
            except Exception as error:
                failed = self.select(slice(len(results), len(results) + 1))
                raise annotate(error, _note(purpose, failed.rows, value))  # noqa: B904
        return results


def _note(purpose: tuple[int | str, ...], rows: Rows | None, data: object) -> str:
    doing = f"by {purpose[0]}'s function on" if purpose else "while reading"
    return f"Raised {doing} {name_rows(rows, data)}."
