"""From a dataset to the source or stream that reads it.

This package's own datasets open themselves: each asks the opener for the datasets inside it, and
wraps what it gets. Any other dataset is recognised by its type.
"""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

from jax_dataloader._adapters.base import Adapter, Indices
from jax_dataloader._adapters.detect import open_adapter
from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.presplit import WorkerSplit
from jax_dataloader._adapters.replay import Replayed
from jax_dataloader._base.checks import is_a, reads_like
from jax_dataloader._base.describing import describe_data
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.tasks import Shared
from jax_dataloader._plans.migrations import ALL_DATA
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.detect import open_source, parts_of
from jax_dataloader._sources.foreign import ForeignColumn
from jax_dataloader._sources.samples import OwnMethods, indexes_plainly
from jax_dataloader._steps.filter import BlockWork, Processed
from jax_dataloader._steps.map import Step
from jax_dataloader._steps.mix.recipe import Recipes
from jax_dataloader._streams.ahead import ReadAhead
from jax_dataloader._streams.base import Stream
from jax_dataloader._streams.block import Addresses
from jax_dataloader._streams.chunked import Chunked
from jax_dataloader._streams.ordered import EachOnce, Ordered
from jax_dataloader._streams.whole import ShuffledWhole, too_few_chunks

BUFFER = 10_000  # the default of shuffle_buffer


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


class Opener:
    "Opens one loader's datasets, and keeps track of all that it has opened."

    def __init__(
        self,
        shuffle: bool = False,
        buffer: int | None = None,
        skip: bool = False,  # Rows that can't be read are left out
        split_hosts: bool = False,  # Streams give each host other rows
        split_workers: int = 0,  # Streams give each of this many workers other rows
        known: list[Passes] | None = None,  # The loader's passes so far, if there is a loader
    ) -> None:
        self.shuffle = shuffle
        self.buffer = buffer
        self.skip = skip
        self.split_hosts = split_hosts
        self.split_workers = split_workers
        self.known = known
        self.sources: list[tuple[Any, Source]] = []  # each with its dataset
        self.parts: list[list[object]] = []  # what each of those was made from
        self.streams: list[Replayed] = []  # of the user's iterables
        self.steps: list[Step] = []
        self.shared: list[Shared] = []  # what else worker processes should get only once
        self.passes: list[Passes] = []
        self.buffer_used = False
        self.addresses = Addresses()
        self.next_place = 0  # of a step
        self.block_rows: int | None = None  # that a filter takes at a time, if not the usual
        self.inputs: list[Source] = []  # that were put in order
        self.ignore_index: int | None = None  # if the rows have `targets`
        self.first_shuffles: frozenset[str] = frozenset()  # see `migrations.first_shuffles`
        self.mixture_path: tuple[str, ...] = ()  # the names of the sources that are being opened
        self.recipes: Recipes = {}
        self.mended_shuffle = False  # some data is shuffled in another way than it first was
        self.changed: Recipes = {}  # of the mixtures that a restore has changed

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
        datasets = "jax_dataloader._loader.datasets"  # which imports this module
        if reads_like(dataset, datasets, "View") or is_a(dataset, datasets, "Chain"):
            found = dataset._open(self)
        elif (adapter := open_adapter(dataset)) is not None:
            return self.replayed(adapter)
        elif (found := open_source(dataset, self)) is None:
            raise TypeError(
                "dataset must be an array, an iterable, or an object with __len__ and __getitem__, "
                f"but got a {type(dataset).__name__}."
            )
        if isinstance(found, Source):
            self.sources.append((dataset, found))
            self.parts.append(parts_of(dataset, found))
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

    def unshuffled(self, dataset: Any) -> Stream:
        "As `stream`, in the stored order. No mixture in it can change at a restore."
        before = self.shuffle, self.buffer, self.recipes, self.changed
        self.shuffle, self.buffer, self.recipes, self.changed = False, None, {}, {}
        try:
            return self.stream(dataset)
        finally:
            self.shuffle, self.buffer, self.recipes, self.changed = before

    def take_buffer(self) -> int | None:
        "The rows that a stream mixes at a time, or `None` without shuffling."
        self.buffer_used = True
        return (self.buffer or BUFFER) if self.shuffle else None

    def in_order(self, source: Source) -> Stream:
        chunks = source.chunks() if source.traits.files.sequential or self.buffer else None
        address = self.addresses.add(source)
        self.inputs.append(source)
        if chunks and (self.shuffle or chunks.rows is None):
            self.buffer_used = True
            if not self.buffer and too_few_chunks(chunks, BUFFER) and self._may_mend_shuffle():
                return ShuffledWhole(source, chunks, address)
            return Chunked(
                source, chunks, (self.buffer or BUFFER) if self.shuffle else None, address
            )
        if chunks:
            source = ReadAhead(source, BUFFER)
        elif self.shuffle or source.traits.files.sequential:
            self.warn_of_random_reads(source)
        return Ordered(source, EachOnce(source.size, self.shuffle, source.traits.files), address)

    def _may_mend_shuffle(self) -> bool:
        "Whether to shuffle better than a state of an earlier release says, and note it if so."
        if not self.shuffle or self.first_shuffles & {ALL_DATA, *self.mixture_path[:1]}:
            return False
        self.mended_shuffle = True
        return True

    @property
    def reads_own_class(self) -> bool:
        "Whether reading calls the `__getitem__` of a class that we don't know."
        return any(_of_own_class(source) for _, source in self.sources)

    def warn_of_random_reads(self, source: Source) -> None:
        if source.traits.files.distant and self.known is not None:
            warnings.warn(
                "The remote files will be read at random, which costs a request for each row. Pass "
                "cache= to the dataset, or shuffle=True and shuffle_buffer=10_000 to the loader.",
                stacklevel=2,
            )
        if source.traits.files.sequential and self.known is not None:
            warnings.warn(
                "The files will be read at random, which decodes much of a chunk for each row. "
                "Use shuffle=True in place of a sampler, and pack in place of PackedDataset.",
                stacklevel=2,
            )

    def passes_over(self, adapter: Adapter, shared: object = None) -> Passes:
        "An iterable's passes go on where an earlier opening for the same loader left them."
        unused = (each for each in self.known or () if each not in self.passes)
        passes = next((each for each in unused if each.iterable is adapter.iterable), None)
        if passes is None:
            passes = Passes(adapter, shared, steers=self.known is not None)
        elif isinstance(adapter, Indices):  # the dataset may have grown
            passes.adapter = adapter
        self.passes.append(passes)
        return passes

    def replayed(self, adapter: Adapter) -> Replayed:
        if self.split_workers:
            adapter = WorkerSplit(adapter, self.split_workers)
        stream = Replayed(self.passes_over(adapter), self.take_buffer(), self.split_hosts)
        reordering = stream.adapter.with_files_shuffled()
        if reordering is not None and self._may_mend_shuffle():
            stream.adapter = reordering
        self.streams.append(stream)
        return stream

    def step(
        self, fn: Callable[[Any], Any], batched: bool, name: str, field: str | None = None
    ) -> Step:
        "Steps are numbered from the bottom of the chain, so that each has draws of its own."
        self.steps.append(Step(fn, batched, name, self.next_place, field))
        self.next_place += 1
        return self.steps[-1]

    def processed(self, stream: Stream, work: BlockWork, name: str, per_sample: bool) -> Processed:
        "Small blocks spread slow samples over the workers, and large ones suit batched functions."
        self.shared.append(work)
        work.skip = self.skip
        work.where = self.addresses
        slow = per_sample or stream.traits.runs_code
        rows = 64 if slow and not any(step.batched for step in self.steps) else 512
        return Processed(stream, work, name, work.block_rows or self.block_rows or rows)

    def resized(self) -> bool:
        return any(source.resized() for _, source in self.sources)

    def replaced(self) -> bool:
        "Whether a dataset now holds other objects than its source was made from."
        now = (parts_of(dataset, source) for dataset, source in self.sources)
        return not all(
            len(old) == len(new) and all(map(operator.is_, old, new))
            for old, new in zip(self.parts, now)
        )
