"""From a dataset to the source or stream that reads it.

This package's own datasets open themselves: each asks the opener for the datasets inside it, and
wraps what it gets. Any other dataset is recognised by its type.

Requests go down in a frozen `Scope`. Facts about a branch come back up in its traits, and what the
whole loader needs to know is appended to the `Registry`.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

from jax_dataloader._adapters.base import Adapter, Indices
from jax_dataloader._adapters.detect import open_adapter
from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.presplit import WorkerSplit
from jax_dataloader._adapters.replay import Replayed
from jax_dataloader._base.checks import is_a, reads_like
from jax_dataloader._base.dataset import OwnDataset
from jax_dataloader._base.describing import describe_data
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._loader.registry import Registry
from jax_dataloader._loader.scope import BUFFER, Scope
from jax_dataloader._plans.migrations import FIRST_MENDED
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Chunks, Source
from jax_dataloader._sources.detect import open_source
from jax_dataloader._sources.foreign import ForeignColumn
from jax_dataloader._sources.samples import OwnMethods, indexes_plainly
from jax_dataloader._steps.filter import BlockWork, Processed
from jax_dataloader._steps.map import Step
from jax_dataloader._streams.ahead import ReadAhead
from jax_dataloader._streams.base import Stream
from jax_dataloader._streams.chunked import Chunked
from jax_dataloader._streams.ordered import EachOnce, Ordered
from jax_dataloader._streams.whole import ShuffledWhole, too_few_chunks


def _is_split(value: object) -> bool:
    "Whether a value is a whole dataset of Hugging Face's, tf.data's or TFDS's, and so no column."
    kinds = ("datasets", "Dataset"), ("datasets", "IterableDataset"), ("tensorflow", "data.Dataset")
    of_tfds = type(value).__module__.startswith("tensorflow_datasets.")
    return of_tfds or any(is_a(value, *kind) for kind in kinds)


def _of_own_class(source: Source) -> bool:
    if isinstance(source, ArraySource):
        columns = [leaf.values for leaf in source.leaves if type(leaf) is ForeignColumn]
        return not all(map(indexes_plainly, columns))
    if not isinstance(source, OwnMethods) or indexes_plainly(source.dataset):
        return False
    dataset = source.dataset
    if reads_like(dataset, "torch.utils.data", "Subset"):
        parts = [dataset.dataset]
    elif reads_like(dataset, "torch.utils.data", "ConcatDataset"):
        parts = dataset.datasets
    else:
        return True
    opener = Opener()
    for part in parts:
        opener.open(part)
    return opener.reads_own_class


@dataclass
class Places:
    "Numbers a branch's steps from the bottom of the chain, so that each has draws of its own."

    next: int = 0

    def take(self) -> int:
        self.next += 1
        return self.next - 1


@dataclass(frozen=True)
class Opener:
    "Opens one branch of a loader's datasets."

    scope: Scope = Scope()
    registry: Registry = field(default_factory=Registry)
    places: Places = field(default_factory=Places)

    def within(self, **changes: Any) -> Opener:
        "The opener for datasets of which something else is asked."
        return replace(self, scope=replace(self.scope, **changes))

    def open(self, dataset: Any) -> Source | Stream:
        "What reads `dataset`."
        if isinstance(dataset, dict) and len(dataset) and all(map(_is_split, dataset.values())):
            raise TypeError(
                f"The dataset holds the splits {list(dataset)}. "
                f"Pass one, such as dataset[{next(iter(dataset), '')!r}]."
            )
        if isinstance(dataset, str | bytes | os.PathLike):
            raise TypeError(
                f"dataset must hold the data, but got {without_secrets(repr(dataset)):.60}. Load the file first, as "
                "with np.load, or pass jdl.FileDataset(path)."
            )
        found: Source | Stream | None
        if isinstance(dataset, OwnDataset) and dataset._opens_itself():
            found = dataset._open(self)
        elif (adapter := open_adapter(dataset)) is not None:
            return self.replayed(adapter)
        elif (found := open_source(dataset, self)) is None:
            raise TypeError(
                "dataset must be an array, an iterable, or an object with __len__ and __getitem__, "
                f"but got a {type(dataset).__name__}."
            )
        if isinstance(found, Source):
            self.registry.add_source(dataset, found)
            self.registry.paths.append(self.scope.path)
        return cast("Source | Stream", found)

    def source(self, dataset: Any, user: str) -> Source:
        "As `open`, for a `user` that needs indices."
        if not isinstance(found := self.open(dataset), Source):
            raise TypeError(
                f"{user} needs a dataset with indices, but {describe_data(dataset)} is a stream."
            )
        return found

    def stream(self, dataset: Any) -> Stream:
        "As `open`, with an indexed dataset put in the loader's order."
        found = self.open(dataset)
        return self.in_order(found) if isinstance(found, Source) else found

    def with_fixed_mixtures(self) -> Opener:
        "The opener for datasets in which no mixture can change at a restore."
        scope = replace(self.scope, restored=replace(self.scope.restored, changed={}))
        return Opener(scope, replace(self.registry, recipes={}), self.places)

    def unshuffled(self, dataset: Any) -> Stream:
        "As `stream`, in the stored order."
        return self.with_fixed_mixtures().within(shuffle=False, buffer=None).stream(dataset)

    def in_order(self, source: Source) -> Stream:
        scope = self.scope
        chunks = source.chunks() if source.traits.files.sequential or scope.buffer else None
        address = self.registry.add_input(source)
        if chunks and (scope.shuffle or chunks.rows is None):
            if self._shuffles_whole(chunks):
                return ShuffledWhole(source, chunks, address)
            buffer = scope.buffer_for(chunks.row_bytes or 1)
            large_rows = buffer != scope.buffer_rows
            return Chunked(source, chunks, buffer, address, not scope.buffer, large_rows)
        if chunks:
            source = ReadAhead(source, BUFFER)
        elif scope.shuffle or source.traits.files.sequential:
            self.warn_of_random_reads(source)
        return Ordered(source, EachOnce(source.size, scope.shuffle, source.traits.files), address)

    def _shuffles_whole(self, chunks: Chunks) -> bool:
        by_default = self.scope.shuffle and not self.scope.buffer
        return by_default and too_few_chunks(chunks, BUFFER) and self.takes_order_of(FIRST_MENDED)

    def takes_order_of(self, format: int) -> bool:
        """Whether to use an order that came with this format of states. A run that was restored from
        an earlier state keeps the order that it had. Ask only where the two differ."""
        self.registry.new_orders.add(format)
        return self.scope.restored.orders.include(format, self.scope.path)

    @property
    def reads_own_class(self) -> bool:
        "Whether reading calls the `__getitem__` of a class that we don't know."
        return any(_of_own_class(source) for _, source in self.registry.sources)

    def warn_of_random_reads(self, source: Source) -> None:
        if self.scope.passes is None:
            return
        if source.traits.files.distant:
            warnings.warn(
                "The remote files will be read at random, which costs a request for each row. Pass "
                "cache= to the dataset, or shuffle=True and shuffle_buffer=10_000 to the loader.",
                stacklevel=2,
            )
        if source.traits.files.sequential:
            warnings.warn(
                "The files will be read at random, which decodes much of a chunk for each row. "
                "Call dataset.save(folder) once and use FileDataset(folder), which is quick to read "
                "at random. Or use shuffle=True in place of a sampler that only shuffles, and pack "
                "in place of PackedDataset.",
                stacklevel=2,
            )

    def passes_over(self, adapter: Adapter, shared: object = None) -> Passes:
        "An iterable's passes go on where an earlier opening for the same loader left them."
        earlier = self.scope.passes
        unused = (each for each in earlier or () if each not in self.registry.passes)
        passes = next((each for each in unused if each.iterable is adapter.iterable), None)
        if passes is None:
            passes = Passes(adapter, shared, steers=earlier is not None)
        elif isinstance(adapter, Indices):  # the dataset may have grown
            passes.adapter = adapter
        self.registry.passes.append(passes)
        return passes

    def replayed(self, adapter: Adapter) -> Replayed:
        scope = self.scope
        if scope.split_workers:
            adapter = WorkerSplit(adapter, scope.split_workers)
        passes = self.passes_over(adapter)
        stream = Replayed(passes, scope.buffer_for(0), scope.split_hosts, limited=not scope.buffer)
        reordering = stream.adapter.with_files_shuffled()
        if reordering is not None and scope.shuffle and self.takes_order_of(FIRST_MENDED):
            stream.adapter = reordering
        self.registry.streams.append(stream)
        return stream

    def step(
        self, fn: Callable[[Any], Any], batched: bool, name: str, field: str | None = None
    ) -> Step:
        step = Step(fn, batched, name, self.places.take(), field)
        self.registry.steps.append(step)
        return step

    def processed(self, stream: Stream, work: BlockWork, name: str, per_sample: bool) -> Processed:
        "Small blocks spread slow samples over the workers, and large ones suit batched functions."
        self.registry.shared.append(work)
        work.skip = self.scope.skip
        work.where = self.registry.addresses
        slow = per_sample or stream.traits.runs_code
        rows = 64 if slow and not any(step.batched for step in self.registry.steps) else 512
        return Processed(stream, work, name, work.block_rows or self.scope.block_rows or rows)
