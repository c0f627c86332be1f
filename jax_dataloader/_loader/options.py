"""Check a loader's arguments once.

Each option is declared in one line, with its default, its check, and the options that it conflicts
with or needs. Those that decide which rows are read are in `Sampling`.
"""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jax_dataloader._base.checks import (
    check_callable,
    check_choice,
    check_flag,
    check_int,
    check_seconds,
    option,
    require,
)
from jax_dataloader._base.tasks import Shard
from jax_dataloader._base.threads import count_cores
from jax_dataloader._loader.sampling import Sampling
from jax_dataloader._loader.stages.sharding import Target
from jax_dataloader._loader.workload import Workload
from jax_dataloader._plans.base import Plan
from jax_dataloader._plans.buckets import BucketPlan
from jax_dataloader._runners.auto import MOST_THREADS
from jax_dataloader._runners.base import WorkerOptions
from jax_dataloader._runners.cores import usable_cores
from jax_dataloader.collate import Collate
from jax_dataloader.random import to_seed
from jax_dataloader.samplers import Sampler

_MOST_WORKERS = 1024
# What other libraries call our arguments.
_OTHER_NAMES = {
    **dict.fromkeys(("seed", "key", "rng", "rngs", "random_state"), "generator"),
    **dict.fromkeys(("sharding", "mesh", "devices"), "device"),
    "drop_remainder": "drop_last",
    "worker_count": "num_workers",
    "buffer_size": "shuffle_buffer",
    "rank": "shard_index",
    "world_size": "num_shards",
}


def _collate_fn(name: str, value: object) -> Any:
    if isinstance(value, type) and issubclass(value, Collate):
        raise TypeError(f"collate_fn is a class. Pass an instance: {value.__name__}().")
    return check_callable(name, value)


def _pad_batches(name: str, value: object) -> bool | int:
    return bool(value) if isinstance(value, bool | np.bool_) else check_int(name, value)


def _num_workers(name: str, value: Any) -> int | str:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"num_workers must be a number or 'auto', but got {value!r}.")
        return value
    if check_int(name, value, 0) > _MOST_WORKERS:
        raise ValueError(
            f"num_workers must be at most {_MOST_WORKERS}, but got {value}. "
            f"This machine has {count_cores()} cores."
        )
    return int(value)


@dataclass(eq=False)
class Options(Sampling):
    "The arguments that all backends share; `DataLoader` documents them."

    generator: Any = option(None)
    collate_fn: Any = option(None, _collate_fn)
    pad_batches: bool | int = option(False, _pad_batches)
    with_info: bool = option(False, check_flag)
    microbatches: int | None = option(None, check_int)
    device: Any = option(None)
    num_workers: int | str | None = option(None, _num_workers)
    worker_type: str | None = option(
        None, partial(check_choice, choices=("thread", "process")), needs=("num_workers",)
    )
    prefetch_factor: int = option(2, check_int, none_is_default=True)
    worker_init_fn: Any = option(None, check_callable, helps=("num_workers",))
    timeout: float = option(0, check_seconds, needs=("num_workers",))
    persistent_workers: bool | None = option(None, check_flag, helps=("num_workers",))
    in_order: bool = option(True, check_flag)
    pin_memory: bool = option(False, check_flag)
    num_shards: int | None = option(None, check_int)
    shard_index: int | None = option(None, partial(check_int, minimum=0))

    @classmethod
    def parse(
        cls, arguments: dict[str, Any], native: tuple[str, ...]
    ) -> tuple[Options, dict[str, Any]]:
        "The shared options, and the `native` ones of the backend."
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := arguments.keys() - {*known, *native}:
            name = min(unknown)
            from difflib import get_close_matches

            hint = f"Did you mean {get_close_matches(name, [*known, *native], 1, 0)[0]!r}?"
            if name in _OTHER_NAMES:
                hint = f"Pass it as {_OTHER_NAMES[name]}=."
            if name == "multiprocessing_context":
                hint = "It is for backend='pytorch' only."
            raise TypeError(f"DataLoader has no argument {name!r}. {hint}")
        shared = {name: value for name, value in arguments.items() if name in known}
        return cls(**shared), {name: value for name, value in arguments.items() if name in native}

    def __post_init__(self) -> None:
        if self.batch_size is None and self.batch_sampler is not None:
            self.batch_size = 1
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            rules = field.metadata
            if value is None and rules.get("none_is_default"):
                value = field.default
            if rules["check"] and value is not field.default:
                value = rules["check"](field.name, value)
            setattr(self, field.name, value)
        for field in dataclasses.fields(self):
            if self.given(field.name):
                self._check_with_others(field.name, field.metadata)
        if not self.in_order:
            _no_effect("in_order=False", "batches always come in order")

    def given(self, name: str) -> bool:
        value = getattr(self, name)
        default = getattr(Options, name)
        return value is not None if default is None else bool(value != default)

    def _first_given(self, names: Iterable[str]) -> str | None:
        "`num_workers=0` is no default, but it gives other options nothing to work with."
        given = (name for name in names if self.given(name))
        return next((name for name in given if name != "num_workers" or self.num_workers), None)

    def _check_with_others(self, name: str, rules: Mapping[str, Any]) -> None:
        if other := self._first_given(rules.get("replaces", ())):
            raise ValueError(
                f"{name} can't be combined with {other}, as it decides that itself. Omit one."
            )
        if (needs := rules.get("needs")) and not self._first_given(needs):
            raise ValueError(
                f"{name} has no effect without {' or '.join(needs)}. Pass that too, or omit {name}."
            )
        # torch lets these pass, so scripts written for it must not be refused.
        helps = rules.get("helps")
        if helps and getattr(self, name) and not self._first_given(helps):
            _no_effect(name, f"it needs {helps[0]}")

    @property
    def fixed_workers(self) -> int:
        "Their number, if one was given."
        return self.num_workers if isinstance(self.num_workers, int) else 0

    def _check_split(self) -> None:
        if self.worker_type == "thread":
            raise ValueError(
                f"presplit={self.presplit!r} needs worker processes, since threads would share one "
                "copy of the stream. Omit worker_type."
            )
        if self.num_workers == "auto":
            raise ValueError(
                f"With presplit={self.presplit!r} the order depends on the number of workers, so "
                "it can't be left to the machine. Pass a number as num_workers."
            )
        if self.num_workers:
            require("torch", "torch")

    def _count_workers(self, work: Workload) -> int:
        "The most that there may be."
        if self.num_workers is None:
            cores = usable_cores() if work.media and not work.user_code else 0
            return 0 if cores == 1 or self.worker_init_fn else cores
        if self.num_workers != "auto":
            return self.fixed_workers
        has_work = work.user_code or work.transforms or work.fetches
        asked_for = self._first_given(("worker_type", "worker_init_fn", "timeout"))
        return min(usable_cores(), _MOST_WORKERS) if has_work or asked_for else 0

    def _kind_of_workers(self, default: str, work: Workload) -> str:
        if self.worker_type:
            return self.worker_type
        # A class that we don't know may keep a position in a file, which threads would share.
        if work.own_class or self.presplit in ("workers", "both"):
            return "process"
        own_code = not (work.user_code or self.worker_init_fn)
        if not self.fixed_workers:
            return "either" if own_code else "process"
        many = self.fixed_workers > MOST_THREADS and work.transforms
        return "either" if many and own_code and default == "thread" else default

    def workers(self, default_kind: str, work: Workload) -> WorkerOptions | None:
        split = self.presplit in ("workers", "both")
        if split:
            self._check_split()
        if not (count := self._count_workers(work)):
            return None
        kind = self._kind_of_workers(default_kind, work)
        if kind == "process" and sys.platform == "win32":
            raise ValueError(
                "Worker processes don't run on Windows. If the dataset is safe to read from "
                "several threads at once, pass worker_type='thread'; if not, omit num_workers."
            )
        return WorkerOptions(
            count,
            kind,
            self.prefetch_factor,
            self.timeout,
            persistent=self.persistent_workers is not False,
            auto=not self.fixed_workers,
            in_turn=kind == "process" and bool(split or self.worker_init_fn),
        )

    def pins(self) -> bool:
        "Whether `pin_memory` can have an effect. Warns if it can't."
        if not self.pin_memory:
            return False
        own_code = self.collate_fn is not None and not getattr(self.collate_fn, "builtin", False)
        torch = sys.modules.get("torch")
        if not (works := bool(own_code and torch and torch.cuda.is_available())):
            _no_effect("pin_memory", "it needs a GPU, and a collate_fn that returns torch tensors")
        return works

    def shard(self, target: Target | None) -> Shard:
        number = self.shard_index
        total = self.num_shards
        if target and target.is_global:
            if number not in (None, target.shard.number) or total not in (None, target.shard.total):
                raise ValueError(
                    f"device= makes this process shard {target.shard.number} of "
                    f"{target.shard.total}. Omit num_shards and shard_index."
                )
            return target.shard
        if number is None and total in (None, 1):
            return Shard()
        if number is None or total is None or number >= total:
            raise ValueError(
                f"Pass both num_shards and a shard_index below it, but got {total} and {number}."
            )
        return Shard(number, total)

    def seed(self, many: bool) -> int:
        "The seed. `many` says that other processes must arrive at the same one."
        sampler = self.batch_sampler
        if self.generator is not None or not isinstance(sampler, Sampler):
            return to_seed(self.generator)
        if sampler.private and many:
            raise ValueError(
                "All shards must draw the same Poisson batches. Pass each the same secret as "
                "generator=, such as one secrets.randbits(128)."
            )
        return sampler.default_seed()

    def check_shapes(self, plan: Plan, target: Target | None) -> None:
        "Refuse now what would fail at the last batch, or hang other hosts."
        if self.batch_size is None:
            self._check_unbatched(plan)
            return
        self._check_padding(plan)
        full = bool(self.pad_batches) or plan.drop_last or plan.traits.endless
        if self.microbatches and not full:
            raise ValueError("microbatches needs full batches. Pass pad_batches or drop_last=True.")
        self._check_full_batches(plan, target)
        if target and target.is_global:
            self._check_hosts_agree(full)
        if target and not full:
            for count in plan.row_counts() or ():
                target.check_rows(count, "the last batch")

    def _check_padding(self, plan: Plan) -> None:
        if self.pad_batches is True and not plan.limits:
            raise ValueError(
                "pad_batches=True needs a batch size, and this batch_sampler has none. "
                "Pass an int, such as pad_batches=64, to fill each batch to a multiple of it."
            )
        if isinstance(plan, BucketPlan) and plan.has_slots and self.pad_batches is not True:
            raise ValueError(
                "Buckets on several lanes leave some slots empty, so that all hosts have one shape. "
                "Pass pad_batches=True."
            )

    def _check_full_batches(self, plan: Plan, target: Target | None) -> None:
        counts = {f"a full batch of {limit}": limit for limit in plan.limits}
        if type(self.pad_batches) is int:
            counts = {f"a batch of pad_batches={self.pad_batches}": self.pad_batches}
        parts = self.microbatches or 1
        for what, count in counts.items():
            if count % parts:
                raise ValueError(f"microbatches={parts} must divide the rows of {what}.")
            if target:
                target.check_rows(
                    count // parts, f"each microbatch of {what}" if self.microbatches else what
                )

    def _check_unbatched(self, plan: Plan) -> None:
        if name := self._first_given(("pad_batches", "with_info", "microbatches")):
            raise ValueError(
                f"With batch_size=None the loader doesn't know a batch's rows. Omit {name}."
            )
        sliced = (
            plan.shard.total > 1
            and not plan.traits.endless
            and self.presplit not in ("hosts", "both")
        )
        if sliced and not self.drop_last:
            raise ValueError(
                "With batch_size=None, each shard takes every num_shards-th item. Pass "
                "drop_last=True, so that the shards take the same number of steps."
            )

    def _check_hosts_agree(self, full: bool) -> None:
        if not full:
            raise ValueError(
                "With a device= that spans processes, every host must make batches of the same "
                "shape. Pass pad_batches or drop_last=True."
            )
        boundaries = tuple(getattr(self.batch_sampler, "boundaries", ()))
        widths = self.collate_fn.widths() if isinstance(self.collate_fn, Collate) else []
        for buckets in widths:
            # Boundaries that a field gives may be in another unit, such as seconds.
            by_rank = getattr(self.batch_sampler, "by", None) and len(buckets or ()) == len(
                boundaries
            )
            if buckets is None or (len(buckets) > 1 and buckets != boundaries and not by_rank):
                raise ValueError(
                    "With a device= that spans processes, every host must pad to the same width. "
                    "Give the collate shapes= or buckets=[width], or buckets=sampler.boundaries with a "
                    "BucketBatchSampler."
                )


def _no_effect(what: str, why: str) -> None:
    warnings.warn(f"{what} has no effect: {why}.", stacklevel=2)
