"""The interface to a user's iterable, and its adapters for samples and for indices."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from typing import Any, TypeAlias, cast

import numpy as np

from jax_dataloader._base.checks import Array, check_rows, is_a
from jax_dataloader._columns.columns import Column, Ragged
from jax_dataloader._columns.tree import is_array_like, leaves, snapshot, to_numpy
from jax_dataloader._sources.arrow import ArrowSource, Table
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.foreign import is_sparse, refuse_unknown_frame
from jax_dataloader._sources.held import Columns, Items
from jax_dataloader._streams.base import Run
from jax_dataloader._streams.block import ROW, Block


def _digest(value: object, crc: int, depth: int = 3) -> int:
    "A checksum of content that is the same in every process."
    for leaf, _ in leaves(value, is_leaf=dataclasses.is_dataclass):
        if dataclasses.is_dataclass(leaf):
            crc = _digest(
                tuple(getattr(leaf, f.name) for f in dataclasses.fields(leaf)), crc, depth
            )
        elif isinstance(leaf, Column | Ragged):
            crc = _digest(leaf.values, crc)
        elif isinstance(leaf, str | bytes | int | float | list):
            crc = zlib.crc32(leaf if isinstance(leaf, bytes) else ascii(leaf).encode(), crc)
        elif is_array_like(leaf):
            array = to_numpy(leaf)
            objects = array.dtype.kind in "OT"
            crc = _digest(array.tolist(), crc) if objects else zlib.crc32(array.tobytes(), crc)
        elif hasattr(leaf, "__dict__") and not is_a(leaf, "tensorflow", "data.Dataset"):
            crc = _digest(vars(leaf), crc, depth - 1) if depth else crc
        elif type(leaf).__module__ in ("datetime", "decimal", "pathlib"):
            crc = _digest(str(leaf), crc)
    return crc


Reading: TypeAlias = "tuple[Iterator[Source], Any]"  # with the object whose own state follows them


def _going_on(items: Iterator[Any]) -> Iterator[Any]:
    "A loop or `islice` would call the user's `__iter__` again, which may restart it."
    return map(next, repeat(items))


def chunked(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    "Lists of `size` items, then the rest."
    items = _going_on(items)
    while chunk := list(islice(items, size)):
        yield chunk
        if len(chunk) < size:
            return


def state_methods(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    "The methods that save and load an object's own state, by torch's names or by Grain's."
    for names in (("state_dict", "load_state_dict"), ("get_state", "set_state")):
        if all(hasattr(value, name) for name in names):
            return getattr(value, names[0]), getattr(value, names[1])
    return None


class Adapter:
    "Reads any iterable of samples. Subclasses know one library's streams."

    name = "dataset"
    stacked = False
    whole_batches = False
    workers = 0  # how many worker processes read it, if it isn't read by the loader's own
    counts_passes = False  # a pass may depend on how many were begun before it
    reshuffles = False  # every pass that is begun has a new order, which can't be undone
    splits_reshuffled = False  # and it takes its own host's part of that order
    given_epoch: int | None = None  # what the loader has set for the pass that is being begun
    on_a_copy = False  # reading leaves the iterable as it was, and the adapter sets the epoch

    shuffles_files = False

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable

    def __len__(self) -> int:
        return len(self.iterable)

    def read(self, iterable: Any, run: Run, size: int, state: Any) -> Reading:
        "A pass in sources of `size` rows. `iterable` is the adapter's own, or a copy of it."
        outer = state_methods(iterable)
        if outer and state is not None:
            outer[1](state)
        iterator = iter(iterable)
        if not outer and state is not None:
            cast(Any, state_methods(iterator))[1](state)
        return self.sources(iterator, size), iterable if outer else iterator

    def sources(self, items: Iterator[Any], size: int) -> Iterator[Source]:
        return map(Items, chunked(map(snapshot, _going_on(items)), size))

    def digest(self, block: Block, crc: int) -> int:
        "Add a block's first and last rows to a checksum: enough to tell one order from another."
        source = block.parts[0]
        rows = block.table[:, ROW]
        if len(block.parts) > 1:
            return self.digest(block.take(slice(1)).compact(), crc)
        if isinstance(source, Table):
            table, rows = source.view(rows)
            return _digest(cast(ArrowSource, table).raw(rows[[0, -1]], Want()), crc)
        if isinstance(source, Items):
            return _digest([source.items[i] for i in rows[[0, -1]].tolist()], crc)
        return _digest(source.reader(Want("columns"))(rows[[0, -1]], None), crc)

    def for_format_1(self, epoch: int) -> Adapter:
        "The adapter that reads the rest of an epoch whose state has format 1."
        return self

    def in_earlier_order(self) -> Adapter | None:
        "An adapter that reads as release 0.4.0 did, if that differs, to finish a state's epoch."
        return None

    def with_files_shuffled(self) -> Adapter | None:
        "An adapter that also reorders the stream's files, if that can be done and isn't done yet."
        return None

    def check_shards(self) -> None:
        "Refuse a stream that is known to differ between hosts."

    def check_split(self, hosts: int) -> None:
        "Refuse a stream that splits itself among hosts, if its parts are known to overlap."


def shards_would_differ(cause: str, fix: str) -> ValueError:
    return ValueError(
        f"Each shard keeps its slice of one order, but {cause}, so rows would be lost and "
        f"repeated. {fix}"
    )


def splits_other_orders(cause: str, fix: str) -> ValueError:
    return ValueError(
        f"Each host would take its part of another order, as {cause}, so rows would be lost and "
        f"repeated. {fix}"
    )


_RANDOM_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


def check_sampler(given: Any, if_split: str) -> None:
    "Refuse a torch sampler, or a batch sampler over one, that differs between hosts."
    batched: Any = getattr(given, "sampler", None)
    for sampler in given, batched:
        name = type(sampler).__name__
        if is_a(sampler, "torch.utils.data", "DistributedSampler") and sampler.num_replicas > 1:
            raise shards_would_differ(f"a {name} gives each host other rows", if_split)
        random = any(is_a(sampler, "torch.utils.data", kind) for kind in _RANDOM_SAMPLERS)
        if random and sampler.generator is None:
            raise shards_would_differ(
                f"a {name} with no generator has another order on each host",
                "Give it generator=torch.Generator().manual_seed(0), or use shuffle=True.",
            )


class Indices(Adapter):
    "A sampler or a batch sampler of the user's."

    def __init__(self, sampler: Any, size: int, whole_batches: bool) -> None:
        self.iterable = sampler
        self.size = size
        self.whole_batches = whole_batches
        self.name = "batch_sampler" if whole_batches else "sampler"

    def sources(self, items: Iterator[Any], size: int) -> Iterator[Source]:
        batches = _going_on(items) if self.whole_batches else chunked(items, size)
        for batch in batches:
            if not np.iterable(batch):
                raise TypeError(
                    f"batch_sampler must give lists of indices, but gave {batch!r}. "
                    "Pass it as sampler= instead."
                )
            rows = check_rows(self.name, batch, self.size)
            yield Columns(rows, len(rows))

    def check_shards(self) -> None:
        check_sampler(self.iterable, "Pass shuffle=True in its place; the loader shards by itself.")

    @staticmethod
    def rows(block: Block) -> Array:
        rows: Array = cast(Columns, block.merged().parts[0]).tree[block.merged().table[:, ROW]]
        return rows

    def digest(self, block: Block, crc: int) -> int:
        return zlib.crc32(np.append(self.rows(block), -1).astype("<i8").data, crc)


def open_iterable(dataset: object) -> Adapter | None:
    indexed = hasattr(dataset, "__getitem__") and (
        hasattr(dataset, "__len__") or hasattr(dataset, "shape")
    )
    if is_a(dataset, "torch.utils.data", "IterableDataset") or (
        isinstance(dataset, Iterable) and not indexed and not is_sparse(dataset)
    ):
        refuse_unknown_frame(dataset)
        return Adapter(dataset)
    return None
