"""Give batches their static shape: filler rows, empty batches and microbatches.

These work on what the `collate_fn` returned, which may be anything. Where it isn't clear which of
its axes or lists hold the rows, one row is collated as batches of two and of three, and whatever
grows holds the rows.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Sized
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, is_a
from jax_dataloader._columns.columns import Column, convert
from jax_dataloader._columns.joining import take_rows
from jax_dataloader._columns.tree import (
    Path,
    children,
    field_name,
    is_array,
    is_array_like,
    rebuild,
    tree_map,
)
from jax_dataloader._loader.stages.base import Read, Stage, Work
from jax_dataloader._loader.stages.collate import Collating
from jax_dataloader._sources.base import Source
from jax_dataloader._streams.block import Block

_TRIES = 100  # rows, in search of one that can be read


def _spread(size: int) -> Array:
    return np.linspace(0, size - 1, min(size, _TRIES)).astype(np.int64)[:, None]


def _fields(node: Any) -> Any:
    "As `children`, and also the attributes of a plain object."
    if (fields := children(node)) is not None:
        return fields
    if _has_axes(node) or callable(node) or isinstance(node, os.PathLike):
        return None
    slots = {
        name: getattr(node, name)
        for kind in type(node).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(node, name)
    }
    return {**getattr(node, "__dict__", {}), **slots} or None


def _has_axes(node: Any) -> bool:
    "An array, a sparse matrix or a data frame. Its attributes are its storage, not its rows."
    return hasattr(node, "shape") and (hasattr(node, "dtype") or is_array_like(node))


def _extent(leaf: Any) -> tuple[Any, ...]:
    "The shape or length of a value that can't be filled. It is empty for a single value."
    if isinstance(leaf, str | bytes | list | type):
        return ()
    if _has_axes(leaf):
        return tuple(leaf.shape)
    return (len(leaf),) if isinstance(leaf, Sized) else ()


def _zeros(like: Any, shape: tuple[int, ...]) -> Any:
    if is_a(like, "torch", "Tensor"):
        return like.new_zeros(shape)
    if is_a(like, "tensorflow", "Tensor"):
        return sys.modules["tensorflow"].zeros(shape, like.dtype)
    return (np if isinstance(like, np.ndarray) else like.__array_namespace__()).zeros(
        shape, like.dtype
    )


def _blank_row(leaf: Any, _: Path) -> Any:
    if is_array(leaf):
        return _zeros(leaf, leaf.shape)
    return type(leaf)() if isinstance(leaf, str | bytes | int | float | list) else None


def _grown(two: Any, three: Any, size: int) -> tuple[int, ...] | None:
    "The shape for `size` rows, from those for two and three. `None` if no axis holds the rows."
    axes = [axis for axis, (a, b) in enumerate(zip(two, three)) if a != b]
    if not axes or any(3 * two[axis] != 2 * three[axis] for axis in axes):
        return None
    return tuple(n // 2 * size if axis in axes else n for axis, n in enumerate(two))


def _blank(two: Any, three: Any, size: int, path: Path = ()) -> Any:
    "A batch of `size` rows of zeros, laid out like these batches of two and of three rows."
    if two is None:
        return None
    if is_array(two):
        if shape := _grown(two.shape, three.shape, size):
            return _zeros(two, shape)
    elif type(two) in (list, tuple) and (len(two), len(three)) == (2, 3):
        return type(two)(tree_map(_blank_row, two[0]) for _ in range(size))
    elif (fields := _fields(two)) is not None and set(fields) == set(others := _fields(three)):
        return rebuild(two, {k: _blank(v, others[k], size, (*path, k)) for k, v in fields.items()})
    raise ValueError(
        f"Cannot make an empty batch: {field_name(path)} ({type(two).__name__}) has no axis with "
        "one entry for each row. Return only per-row values from collate_fn, and compute the rest "
        "in the training step."
    )


def _pick(node: Any, rows: Array) -> Any:
    "Rows of an array or a list, laid out as `rows` is."
    if is_a(node, "tensorflow", "Tensor"):
        return sys.modules["tensorflow"].gather(node, rows)
    if is_array(node):
        return node[rows]
    return type(node)(_pick(node, row) if row.ndim else node[row] for row in rows)


class Fill(Stage):
    name = "collate"

    def __init__(
        self,
        read: Read,
        collating: Collating | None,
        pad_batches: bool | int,
        microbatches: int | None,
        keeps_steps: bool = True,  # A batch that has lost all its rows is handed over all the same
        examples: Source | None = None,  # Rows like a stream's own, for such a batch
    ) -> None:
        self.read = read
        self.collating = collating
        self.keeps_steps = keeps_steps
        self.examples = examples
        self.pad_batches = pad_batches
        self.microbatches = microbatches
        # A user's full batches are walked too, so that a misfit shows in the first one.
        self.walks_all = bool(
            microbatches or (pad_batches and collating and not collating.collate.builtin)
        )
        self.probes: dict[float | None, tuple[Any, Any]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "probes": {}}

    def __call__(self, work: Work) -> Work:
        count = work.size
        if not count and work.skipped and not self.keeps_steps:
            return work
        if not count and self.read.refill:
            work.size = count = work.task.rows.size
            work.data = self._copies(self.one_row(work), count)
        work.size = self.full_size(work)
        if not count:
            # From this task's own row: one kept from earlier would depend on the worker.
            one = self.one_row(work)
            work.data = _blank(self._copies(one, 2), self._copies(one, 3), work.size)
            count = work.size
        if count and (work.size > count or self.walks_all):
            work.data = self._arrange(work.data, (), count, work)
        return work

    def full_size(self, work: Work) -> int:
        "The rows of the batch with its filler."
        extent = work.task.extent
        if self.pad_batches is True:
            return extent.limit or work.size
        if self.pad_batches:
            multiples = math.ceil(extent.widest / self.pad_batches)
            return max(multiples, 1) * self.pad_batches
        return int(work.task.rows.size) if self.read.refill else work.size

    def _arrange(self, node: Any, path: Path, count: int, work: Work) -> Any:
        "Repeat the `count` rows up to the batch's size, and part them into microbatches."
        if is_array(node):
            return self._arrange_array(node, path, count, work.size)
        may_be_rows = type(node) in (list, tuple) and len(node) == count
        if may_be_rows and self._holds_rows(node, path, work):
            return self._arrange_rows(node, count, work.size)
        if (fields := _fields(node)) is None:
            self._check_has_no_rows(node, path, work)
            return node
        return rebuild(
            node, {k: self._arrange(v, (*path, k), count, work) for k, v in fields.items()}
        )

    def _arrange_array(self, array: Any, path: Path, count: int, size: int) -> Any:
        parts = self.microbatches
        if not array.ndim:
            return array
        if array.shape[0] != count:
            raise ValueError(
                f"{'microbatches' if parts else 'pad_batches'} can't fill {field_name(path)}: "
                f"its shape is {tuple(array.shape)}, but the batch has {count} rows. Make "
                "collate_fn return arrays with the rows on their first axis."
            )
        if parts and size == count and isinstance(array, np.ndarray):
            return array.reshape(parts, size // parts, *array.shape[1:])
        return self._arrange_rows(array, count, size)

    def _arrange_rows(self, node: Any, count: int, size: int) -> Any:
        parts = self.microbatches
        if size == count and not parts:
            return node
        rows = np.arange(size) % count
        return _pick(node, rows.reshape(parts, -1) if parts else rows)

    def _holds_rows(self, node: Any, path: Path, work: Work) -> bool:
        "`[x, y]` in a batch of two could be fields or rows; only another batch size tells."
        unchanged = work.size == len(node) and not self.microbatches
        if unchanged or all(isinstance(value, str | bytes) for value in node):
            return True
        two, three = self._probe_at(path, work)
        return len(two) != len(three)

    def _check_has_no_rows(self, leaf: Any, path: Path, work: Work) -> None:
        if not _extent(leaf):
            return
        with suppress(KeyError):  # then the very field depends on the rows
            two, three = self._probe_at(path, work)
            if _extent(two) == _extent(three):
                return
        raise ValueError(
            f"{'microbatches' if self.microbatches else 'pad_batches'} can't fill "
            f"{field_name(path)}: it grows with the rows, but a {type(leaf).__name__} is no array "
            "or list. Make collate_fn return dense arrays or lists, and convert them afterwards."
        )

    def _probe_at(self, path: Path, work: Work) -> tuple[Any, Any]:
        two, three = self._probe(work)
        for key in path:
            two = (_fields(two) or {})[key]
            three = (_fields(three) or {})[key]
        return two, three

    def _candidates(self, work: Work) -> Iterator[Any]:
        "Single rows to try: first those near the batch, and then some from all over the data."
        task = work.task
        source = self.read.source
        if source is None:
            block = cast(Block, task.extent.probe)
            yield from (block.take(slice(i, i + 1)) for i in range(min(block.size, _TRIES)))
            if self.examples:
                yield from (Block.of(self.examples, row) for row in _spread(self.examples.size))
            return
        first = cast(int, task.extent.probe)
        if work.count:
            first = cast(Array, task.rows)[0 if work.kept is None else work.kept[0]]
        yield from (np.array([(first + i) % source.size]) for i in range(min(source.size, _TRIES)))
        yield from _spread(source.size)

    def one_row(self, work: Work) -> Work:
        "Some row that can be read, as columns or as a list of one sample."
        task = work.task
        read = Read(self.read.source, self.read.want.unstacked(), self.read.skip)
        errors = None
        for rows in self._candidates(work):
            if (one := read(task._replace(rows=rows, position=-1))).count:
                return one
            errors = one.skipped
        raise RuntimeError(
            "Cannot make an empty batch, as no row could be read to learn its layout: "
            f"{errors or 'the dataset is empty'}."
        )

    def _probe(self, work: Work) -> tuple[Any, Any]:
        "One row collated as batches of two and of three. It is read once, as reading may be random."
        if (key := work.task.extent.bucket_key) not in self.probes:
            one = self.one_row(work)
            self.probes[key] = self._copies(one, 2), self._copies(one, 3)
        return self.probes[key]

    def _copies(self, one: Work, count: int) -> Any:
        "One row, collated as a batch of `count`."
        form = self.read.want.form
        columns = Column(one.data) if form == "samples" else one.data
        data = convert(take_rows(columns, np.zeros(count, np.int64), copy=True), form)
        copies = Work(one.task, data, 0)
        copies.size = count
        return self.collating(copies).data if self.collating else data
