"""The options that decide which rows are read, and the plan that they ask for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from jax_dataloader._adapters.base import Adapter, Indices
from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.replay import Replayed
from jax_dataloader._base.checks import (
    check_choice,
    check_flag,
    check_int,
    check_optional_int,
    check_rows,
    is_a,
    option,
    reads_like,
)
from jax_dataloader._base.permute import Lookup
from jax_dataloader._base.tasks import Lane, Shard
from jax_dataloader._loader.datasets import View
from jax_dataloader._loader.opener import Opener
from jax_dataloader._loader.scope import Restored, Scope
from jax_dataloader._plans.base import GroupPlan, Plan, SlicePlan
from jax_dataloader._plans.buckets import BucketPlan
from jax_dataloader._plans.streamed import SamplerPlan, StreamPlan
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.foreign import frame_columns, is_sparse
from jax_dataloader._steps.buckets.measure import Measure
from jax_dataloader._steps.mix.opening import as_order
from jax_dataloader._streams.base import Stream
from jax_dataloader._streams.ordered import Order, Ordered
from jax_dataloader.samplers import BatchSampler, BucketBatchSampler, Sampler, WeightedSampler

Batches = TypeVar("Batches", bound=BatchSampler)


def _iterable(name: str, value: object) -> Any:
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be an iterable, but got {value!r}.")
    if isinstance(value, Sampler):
        owner = next(cls for cls in type(value).__mro__ if "__iter__" in vars(cls))
        if owner.__module__ != Sampler.__module__:
            raise TypeError(
                f"{owner.__name__} overrides __iter__, but the loader computes a built-in sampler's "
                "order without calling that. Write a class that holds the sampler and iterates it, "
                "in place of a subclass."
            )
    return value


class _Sampled(Order):
    "The order of a built-in sampler of single rows."

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.length = len(sampler)

    def rows(self, seed: int, epoch: int, lane: Lane) -> Lookup:
        return cast(Lookup, self.sampler.order(seed, epoch))

    def describe(self) -> str:
        return cast(str, self.sampler.describe())


def _lists_rows(item: Any) -> bool:
    if not isinstance(item, list | np.ndarray):
        return False
    rows = np.asarray(item)
    return rows.ndim == 1 and rows.dtype.kind in "iu"


class _Indexing:
    "`dataset[item]` for any item that a sampler gives."

    def __init__(self, dataset: Any, source: Source) -> None:
        by_rows = isinstance(dataset, tuple | Mapping | View) or frame_columns(dataset) is not None
        # A Series' own indexing goes by label, and a sparse matrix's gives no array.
        self.by_rows = by_rows or is_a(dataset, "pandas", "Series") or is_sparse(dataset)
        self.needs_sorted_rows = reads_like(dataset, "h5py", "Dataset")
        self.dataset = dataset
        self.source = source if self.by_rows or self.needs_sorted_rows else None

    def __call__(self, item: Any) -> Any:
        if self.source is None or not (self.by_rows or _lists_rows(item)):
            return self.dataset[item]
        single = np.ndim(item) == 0 and not isinstance(item, slice)
        numbers = range(self.source.size)[item] if isinstance(item, slice) else np.ravel(item)
        rows = check_rows("sampler", numbers, self.source.size)
        data = self.source.reader(Want("samples" if single else "batch"))(rows, None)
        return data[0] if single else data


@dataclass(eq=False)
class Sampling:
    "`DataLoader` documents these."

    batch_size: int | None = option(1, check_optional_int)
    shuffle: bool = option(False, check_flag, none_is_default=True)
    drop_last: bool = option(False, check_flag)
    sampler: Any = option(None, _iterable, replaces=("shuffle",))
    batch_sampler: Any = option(
        None, _iterable, replaces=("batch_size", "shuffle", "sampler", "drop_last")
    )
    shuffle_buffer: int | None = option(None, check_int)
    on_error: str = option("raise", partial(check_choice, choices=("raise", "skip")))
    num_lanes: int | None = option(None, check_int)
    presplit: str | None = option(None, partial(check_choice, choices=("hosts", "workers", "both")))

    def scope(self, num_workers: int, passes: Sequence[Passes], restored: Restored) -> Scope:
        return Scope(
            shuffle=self.shuffle if self._buckets is None else self._buckets.shuffle,
            buffer=self.shuffle_buffer,
            skip=self.on_error == "skip",
            split_hosts=self.presplit in ("hosts", "both"),
            split_workers=num_workers if self.presplit in ("workers", "both") else 0,
            restored=restored,
            passes=tuple(passes),
        )

    @property
    def _buckets(self) -> BucketBatchSampler | None:
        "The batch sampler, if it measures the rows as they come."
        sampler = self.batch_sampler
        if isinstance(sampler, BucketBatchSampler) and sampler.by is not None:
            return sampler
        return None

    def plan(self, dataset: Any, opener: Opener, shard: Shard) -> Plan:
        if self._buckets is not None:
            plan = self._bucketed(dataset, self._as_restored(self._buckets, opener), opener, shard)
        else:
            plan = self._in_turn(dataset, opener, shard)
        plan.recipes = opener.registry.recipes
        plan.orders = opener.scope.restored.orders.format
        self._check_all_used(plan, opener)
        return plan

    def batch_sizes_to_keep(self, saved: Mapping[str, Any], shards: int) -> tuple[int, ...] | None:
        """The buckets' global batch sizes in a `saved` plan, if they differ from these only because
        another number of shards has rounded the same total of tokens."""
        sampler = self.batch_sampler
        if not isinstance(sampler, BucketBatchSampler) or "num_lanes" in saved:
            return None
        sizes = saved["global batch size"]
        sizes = sizes if isinstance(sizes, list) else [sizes] * len(sampler.boundaries)
        if sizes == sampler.global_limits(shards) or not sampler.may_have_had(sizes, shards):
            return None
        is_padded = getattr(self, "pad_batches", False)
        if sampler.drop_last and not is_padded and any(size % shards for size in sizes):
            raise ValueError(
                f"The state's buckets have global batches of {sizes} rows, which {shards} shards "
                "can't share equally. Pass pad_batches=True."
            )
        return tuple(sizes)

    def _as_restored(self, sampler: Batches, opener: Opener) -> Batches:
        sizes = opener.scope.restored.batch_sizes
        if sizes and isinstance(sampler, BucketBatchSampler):
            return sampler.with_global_limits(list(sizes))
        return sampler

    def _bucketed(
        self,
        dataset: Any,
        sampler: BucketBatchSampler,
        opener: Opener,
        shard: Shard,
    ) -> Plan:
        if opener.scope.split_hosts and shard.total > 1:
            raise ValueError(
                "With presplit, each host has other rows, so they can't agree on a bucket. Give all "
                "hosts the whole stream."
            )
        stream = opener.stream(dataset)
        by = (
            sampler.by if isinstance(sampler.by, str) else opener.step(sampler.by, False, "lengths")
        )
        measured = opener.processed(stream, Measure(by, sampler.boundaries), "buckets", False)
        lanes = self._lanes(stream, opener.scope, shard, None) if stream.traits.endless else None
        plan = BucketPlan(measured, sampler, shard, lanes)
        plan.replayed = None if stream.traits.endless else next(iter(opener.registry.streams), None)
        return plan

    def _in_turn(self, dataset: Any, opener: Opener, shard: Shard) -> Plan:
        found = opener.open(dataset)
        size = self.batch_size or 1
        sampled = self.sampler is not None or self.batch_sampler is not None
        if sampled and isinstance(found, Stream):
            name = "batch_sampler" if self.sampler is None else "sampler"
            raise ValueError(
                f"{name} needs a dataset with indices, but this one is a stream. Use it on indexed "
                "data with no filter, flat_map, pack or repeat, or pass shuffle=True instead. For "
                "buckets, give BucketBatchSampler a field's name in place of the lengths."
            )
        if isinstance(found, Source) and sampled:
            return self._sampled(dataset, found, opener, shard)
        stream = opener.in_order(found) if isinstance(found, Source) else found
        lanes = self._lanes(stream, opener.scope, shard, size * shard.total)
        if isinstance(ordered := as_order(stream), Ordered):
            sliced = SlicePlan(ordered, size, self.drop_last, shard, lanes)
            sliced.mixture_stream = stream
            return sliced
        plan = StreamPlan(stream, size, self.drop_last, shard, lanes)
        plan.replayed = None if stream.traits.endless else next(iter(opener.registry.streams), None)
        return plan

    def _sampled(self, dataset: object, source: Source, opener: Opener, shard: Shard) -> Plan:
        batches = self.sampler is None
        size = self.batch_size or 1
        sampler = self.batch_sampler if batches else self.sampler
        opener.warn_of_random_reads(source)
        if isinstance(sampler, Sampler) and sampler.size != source.size:
            raise ValueError(
                f"The {type(sampler).__name__} is for {sampler.size} rows, but the dataset has "
                f"{source.size}."
            )
        if self.batch_size is None and not batches and not isinstance(sampler, WeightedSampler):
            adapter = Adapter(sampler)
            adapter.name = "sampler"
            if shard.total > 1:
                Indices(sampler, source.size, whole_batches=False).check_shards()
            items = Replayed(opener.passes_over(adapter, dataset))
            step = opener.step(_Indexing(dataset, source), False, "indexing")
            plan = StreamPlan(items.apply(step), 1, self.drop_last, shard, None)
            plan.replayed = items
            return plan
        if not isinstance(sampler, Sampler):
            passes = opener.passes_over(Indices(sampler, source.size, batches), dataset)
            return SamplerPlan(source, passes, size, self.drop_last, shard)
        if isinstance(sampler, BatchSampler) != batches:
            advice = "gives whole batches. Pass it as batch_sampler=, not sampler=."
            if batches:
                advice = "gives single rows. Pass it as sampler=, not batch_sampler=."
            raise TypeError(f"A {type(sampler).__name__} {advice}")
        if isinstance(sampler, BatchSampler):
            return GroupPlan(source, self._as_restored(sampler, opener), shard)
        return SlicePlan(Ordered(source, _Sampled(sampler)), size, self.drop_last, shard, None)

    def _lanes(self, stream: Stream, scope: Scope, shard: Shard, batch: int | None) -> int | None:
        if scope.split_hosts:
            if self.num_lanes:
                raise ValueError(
                    "With presplit, the stream decides what each host reads. Omit num_lanes."
                )
            return shard.total
        if not (stream.traits.endless or stream.traits.has_lanes):
            return None
        saved = scope.restored.lanes
        undivided = stream.traits.together or stream.traits.one_lane
        if undivided and (self.num_lanes or saved or 1) == 1:
            return 1  # all shards read it, so a group may lie across their slices
        return self._dividing_lanes(saved, shard, batch)

    def _dividing_lanes(self, saved: int | None, shard: Shard, batch: int | None) -> int:
        "As many as were asked for or saved, or else one for each shard."
        lanes = self.num_lanes or saved or shard.total
        if lanes % shard.total or (batch and batch % lanes):
            where = " in the state" if lanes == saved else ""
            raise ValueError(
                f"num_lanes is {lanes}{where}. It must be a multiple "
                f"of the {shard.total} shards, and divide the global batch"
                + (f" of {batch} rows." if batch else ".")
            )
        return lanes

    def _check_all_used(self, plan: Plan, opener: Opener) -> None:
        if self.shuffle_buffer and not opener.scope.shuffle:
            raise ValueError(
                "shuffle_buffer has no effect without shuffle. Pass that too, or omit shuffle_buffer."
            )
        if self.shuffle_buffer and not plan.traits.uses_buffer:
            raise ValueError(
                "shuffle_buffer is for streams, and for data that is stored in chunks. This "
                "dataset is shuffled whole. Omit it."
            )
        if self.num_lanes and not plan.lanes:
            raise ValueError(
                "num_lanes has no effect here, as this loader resumes on any number of shards. Omit "
                "it. Lanes are for endless data, and for counted files or chunks that are read "
                "without a sampler, filter, flat_map or pack."
            )
        if self.presplit and not opener.registry.streams:
            raise ValueError(
                "presplit is for an iterable that divides its own rows among hosts or workers. This "
                "dataset reads no iterable, and the loader divides it. Omit presplit."
            )
        if opener.scope.skip and not plan.traits.can_skip:
            raise ValueError(
                "on_error can't skip what a stream itself raises, and this one has no map. Move the "
                "work that may fail into jdl.as_dataset(stream).map(fn), or omit on_error."
            )
        for passes in opener.registry.passes:
            if opener.scope.split_hosts:
                passes.adapter.check_split(plan.shard.total)
            elif plan.shard.total > 1:
                passes.adapter.check_shards()
