"""The last stage: from host arrays to `jax.Array`.

One `jax.device_put` costs more than a small training step. So small batches of a shape that keeps
coming are sent many at a time, as one block, and parted in one jitted call. Where the dataset is on
the device already, the batches that arrive here hold row numbers, and that call gathers the rows.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import islice
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, is_a
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Failure, attempt, unwrap
from jax_dataloader._columns.dtypes import in_jax_dtype
from jax_dataloader._columns.tree import Path, field_name, to_numpy, tree_map
from jax_dataloader._loader.stages.base import Stage, Work
from jax_dataloader._loader.stages.flatten import Build, flatten
from jax_dataloader._loader.stages.sharding import Target, devices_in_order, for_rank
from jax_dataloader._runners.torch import pinned
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.traits import PURE
from jax_dataloader._sources.views import Selected

SMALL = 256 << 10  # bytes in a batch up to which blocks pay
_WINDOW, _WINDOW_BYTES = 32, 4 << 20  # the most that is read ahead for one block
_GATHERED_BYTES = 16 << 20  # the most that one block gathers from data on the device
_OFTEN = 32  # batches of one shape, after which compiling for it pays
_MOST_SHAPES = 8


@contextmanager
def _as_a_transfer() -> Iterator[None]:
    "The jitted call stands in for `jax.device_put`, so settings that are meant for the user's code are off."
    jax = sys.modules["jax"]
    with (
        jax.core.eval_context(),  # under the user's trace, batches that wait would be tracers
        jax.transfer_guard_host_to_device("allow"),
        jax.transfer_guard_device_to_device("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.set_mesh(None) if hasattr(jax, "set_mesh") else ExitStack(),
    ):
        yield


@cache
def _parting(shardings: tuple[object, ...], count: int) -> Any:
    "From blocks of `count` batches to each batch's arrays, which get these `shardings`."
    import jax
    import jax.numpy as jnp

    def part(blocks: list[Any], tables: list[Any]) -> list[Any]:
        for i, table in enumerate(tables):  # row 0 stands for a row of zeros
            rows = jnp.where(blocks[i] == 0, len(table), blocks[i] - 1)
            gathered = table.at[rows].get(mode="fill", fill_value=0)
            blocks[i] = jax.lax.optimization_barrier(gathered)  # or it is gathered batch by batch
        return [list(arrays) for arrays in zip(*map(jnp.unstack, blocks))]

    return jax.jit(part, out_shardings=[list(shardings)] * count)


class RowNumbers(Source):
    "Stands in for arrays on the device: each leaf of a batch is the rows' numbers, plus one."

    traits = PURE
    row_bytes = 4

    def __init__(self, source: Source) -> None:
        self.size = source.size
        self.lookups = []
        while isinstance(source, Selected):
            self.lookups.append(source.select)
            source = source.inner
        self.shape = tree_map(lambda *_: None, cast(ArraySource, source).given)

    def reader(self, want: Want) -> Reader:
        def read(rows: Array, visit: Visit | None) -> Any:
            for select in self.lookups:
                rows = select(rows)
            numbers = (rows + 1).astype(np.int32)
            return tree_map(lambda *_: numbers, self.shape)

        return read


def resident_arrays(source: Source | None, target: Target) -> list[Any]:
    "The source's columns, if they all lie on the target's devices."
    while isinstance(source, Selected):
        source = source.inner
    if not isinstance(source, ArraySource) or target.is_global or not 0 < source.size < 2**31 - 1:
        return []
    devices = devices_in_order(target.sharding)
    there = all(
        is_a(x, "jax", "Array")
        and devices_in_order(x.sharding) == devices
        and _in_device_memory(x.sharding)
        for x in source.leaves
    )
    if not there or any(map(_is_explicit, [target.sharding, *(x.sharding for x in source.leaves)])):
        return []
    found: list[tuple[Any, Path]] = []
    flatten(source.given, (), found)  # in the order in which a batch's arrays are found
    return [leaf for leaf, _ in found]


def _in_device_memory(sharding: Any) -> bool:
    "JAX can't gather from other kinds, such as `pinned_host`."
    device = next(iter(sharding.addressable_devices))
    return sharding.memory_kind in (None, device.default_memory().kind)


def _is_explicit(sharding: object) -> bool:
    "On the axes that `jax.make_mesh` makes, JAX refuses to gather rows without being told how."
    return bool(getattr(getattr(sharding, "mesh", None), "explicit_axes", ()))


class Place(Stage):
    name = "place"

    def __init__(
        self,
        target: Target,
        row_axis: int,
        copy: bool,  # The user's code may write to the arrays again, and a CPU device would see it
        tables: list[Any],  # The dataset's columns, if they are on the device
        described: bool = False,  # The data lies in a `Batch`
    ) -> None:
        self.described = described
        self.target = target
        self.row_axis = row_axis
        self.copy = copy
        self.tables = tables
        self.gathered_row_bytes = sum(t.size // len(t) * t.dtype.itemsize for t in tables)
        self.seen: Counter[Any] = Counter()
        self.compiled: set[Any] = set()

    def _check(self, array: Any, path: Path) -> None:
        if array.ndim > self.row_axis:
            self.target.check_rows(array.shape[self.row_axis], field_name(path))
        elif self.target.is_global and self.target.shard.total > 1:
            raise ValueError(
                f"With a device= that spans processes, {field_name(path)} would have to be equal "
                "on every host, but each host computes it from its own rows. Return one value for "
                "each row from collate_fn, and reduce them in the training step."
            )

    def _shardings(self, found: list[tuple[Any, Path]]) -> list[Any]:
        return self.target.shardings([path for _, path in found], self.described)

    def _put(self, leaf: Any, path: Path, sharding: object) -> Any:
        import jax

        sharding = for_rank(sharding, leaf.ndim, self.row_axis)
        if isinstance(leaf, jax.Array) and not self.target.is_global:
            return jax.device_put(leaf, sharding)
        given = to_numpy(leaf)
        array = in_jax_dtype(given, path)
        self._check(array, path)
        if self.copy and array is given:
            array = array.copy()
        if not self.target.is_global:
            return jax.device_put(array, sharding)
        shape = [
            n * self.target.shard.total if i == self.row_axis else n
            for i, n in enumerate(array.shape)
        ]
        return jax.make_array_from_process_local_data(sharding, array, tuple(shape))

    def _part(self, blocks: list[tuple[Array, Path]]) -> list[list[Any]]:
        "Each batch's arrays on the device, from arrays whose first axis is the batches."
        ranks = [block.ndim - 1 for block, _ in blocks]
        for i, table in enumerate(self.tables):
            ranks[i] += table.ndim - 1
        for block, path in blocks:
            self._check(block[0, ...], path)
        shardings = map(partial(for_rank, row_axis=self.row_axis), self._shardings(blocks), ranks)
        part = _parting(tuple(shardings), len(blocks[0][0]))
        with _as_a_transfer():
            return cast(
                "list[list[Any]]", part([in_jax_dtype(*each) for each in blocks], self.tables)
            )

    def _send(self, batches: list[list[tuple[Any, Path]]], count: int) -> list[list[Any]]:
        "Up to `count` batches of one shape, as one block."
        batches = batches + batches[:1] * (count - len(batches))
        paths = [path for _, path in batches[0]]
        return self._part(
            [(np.array([found[i][0] for found in batches]), path) for i, path in enumerate(paths)]
        )

    def _pays(self, shapes: Any, found: list[tuple[Any, Path]], count: int) -> bool:
        if shapes in self.compiled or self.tables:
            return True
        if len(self.compiled) >= _MOST_SHAPES or self.target.is_global or not found:
            return False
        if len(self.seen) > 1024:
            self.seen.clear()
        self.seen[shapes] += count
        small = (
            all(type(a) is np.ndarray for a, _ in found)
            and sum(a.nbytes for a, _ in found) <= SMALL
        )
        if small and self.seen[shapes] >= _OFTEN:
            self.compiled.add(shapes)
        return shapes in self.compiled

    def _one(self, found: list[tuple[Any, Path]], build: Build, jitted: bool) -> Any:
        if jitted:
            return build(iter(self._send([found], 1)[0]))
        pairs = zip(found, self._shardings(found))
        with sys.modules["jax"].core.eval_context():  # as in `_as_a_transfer`
            placed = [self._put(leaf, path, sharding) for (leaf, path), sharding in pairs]
        return build(iter(placed))

    def _in_block(self, size: int, rows: int) -> int:
        "How many batches go in a block, if each sends `size` bytes and gathers so many rows."
        gathered = rows * self.gathered_row_bytes
        return min(_window(size, _WINDOW_BYTES), _window(gathered, _GATHERED_BYTES))

    def _in_block_like(self, found: list[tuple[Any, Path]]) -> int:
        size = sum(array.nbytes for array, _ in found)
        return self._in_block(size, found[0][0].size if self.tables else 0)

    def __call__(self, work: Work) -> Work:
        found: list[tuple[Any, Path]] = []
        build = flatten(work.data, (), found)
        work.data = self._one(found, build, self._pays(_shapes(found), found, 1))
        return work

    def _as_block(self, batches: list[tuple[int, Any, Build]], count: int) -> list[Any] | None:
        "Each batch's leaves on the device, or `None` if they can't be sent together."
        block = attempt(partial(self._send, count=count), [found for _, found, _ in batches])
        if type(block) is Failure and not isinstance(block.error, Exception):
            block.throw()
        return block if type(block) is list else None

    def many(self, batches: list[Any]) -> list[Any]:
        "Each batch placed, or its `Failure`."
        groups: dict[Any, list[tuple[int, Any, Build]]] = {}
        for i, batch in enumerate(batches):
            if type(batch) is not Failure:
                found: list[tuple[Any, Path]] = []
                build = flatten(batch, (), found)
                groups.setdefault(_shapes(found), []).append((i, found, build))
        placed = list(batches)
        for shapes, group in groups.items():
            jitted = self._pays(shapes, group[0][1], len(group))
            most = self._in_block_like(group[0][1])
            while group:
                count = most if len(group) > most // 4 else min(8, most)
                some = group[:count]
                group = group[count:]
                block = self._as_block(some, count) if jitted and len(some) > 1 else None
                for n, (i, found, build) in enumerate(some):
                    if block is not None:
                        placed[i] = build(iter(block[n]))
                    else:  # one by one, so that an error is raised at the batch that has it
                        placed[i] = attempt(partial(self._one, found, build), jitted)
        return placed

    def _read_block(self, read: Reader, window: list[Array]) -> Iterator[Any]:
        found: list[tuple[Any, Path]] = []
        build = flatten(read(np.concatenate(window), None), (), found)
        blocks = [(array.reshape(len(window), -1, *array.shape[1:]), path) for array, path in found]
        return map(build, map(iter, self._part(blocks)))

    def read_blocks(self, read: Reader, rows: Iterator[Array], size: int) -> Iterator[Any]:
        "Placed batches of arrays alone. The last block, and one with an error, is read batch by batch."
        count = self._in_block(size, size // RowNumbers.row_bytes)
        while window := list(islice(rows, count)):
            whole = len(window) == count and len(window[-1]) == len(window[0])
            placed = attempt(partial(self._read_block, read), window) if whole else None
            if type(placed) is Failure and not isinstance(placed.error, Exception):
                placed.throw()
            if type(placed) is map:
                yield from placed
            else:
                yield from self.many([read(each, None) for each in window])

    def _next_block(self, results: Iterator[tuple[object, ...]], size: int) -> Iterator[Any]:
        "Its first batch is measured, as a batch sampler may not state a size."
        for first in islice(results, 1):
            yield first
            found: list[tuple[Any, Path]] = []
            if type(first[2]) is not Failure:
                flatten(first[2], (), found)
            count = min(self._in_block(size, 0), self._in_block_like(found)) if found else 1
            yield from islice(results, count - 1)

    def in_blocks(
        self, results: Iterator[tuple[object, ...]], size: int
    ) -> Generator[Any, None, None]:
        "Place the batch that ends each result. `size` is about the bytes in one, or 0."
        while True:
            window: list[Any] = []
            failure = attempt(window.extend, self._next_block(results, size))
            for result, batch in zip(window, self.many([result[2] for result in window])):
                yield result[0], result[1], batch
            if unwrap(failure) is None and not window:
                return


class Pin(Stage):
    "Puts the torch tensors of a batch in page-locked memory."

    name = "place"

    def __call__(self, work: Work) -> Work:
        work.data = pinned(work.data)
        return work


def _shapes(found: list[tuple[Any, Path]]) -> Any:
    return tuple([(array.shape, array.dtype) for array, _ in found])


def _window(size: int, most: int) -> int:
    "How many batches of `size` bytes go in a block of `most`: a power of two."
    return min(_WINDOW, 1 << (max(1, most // max(size, 1)).bit_length() - 1))
