"""A loader as a `PyDataset`, for Keras 3's `fit`, `evaluate` and `predict`.

Keras asks for batches by number, in an order of its own. It gets the loader's next batch whatever
the number, so the order stays the loader's. A *pass* is one iterator over the loader. Keras asks
for `num_batches` whenever it starts over, and that tells a new pass from one that goes on:

    fit(steps_per_epoch=2), over four batches
    on_epoch_begin  num_batches  [2] [0]  on_epoch_end      a new pass
    on_epoch_begin               [3] [1]  on_epoch_end      the same pass
    on_epoch_begin  num_batches  [1] [2]  on_epoch_end      a new pass
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import keras

from jax_dataloader._columns.columns import focus
from jax_dataloader._columns.dtypes import in_jax_dtype
from jax_dataloader._columns.tree import is_array, leaves, to_numpy
from jax_dataloader._loader.base import BaseDataLoader
from jax_dataloader._loader.epoch import EndlessIterator, EpochIterator
from jax_dataloader._plans.position import Position
from jax_dataloader.batch import Batch

LOWEST = (3, 10)  # older ones call a function that JAX has removed
_MOST_IN_LOOK = 2  # batches that Keras reads to build a model


def _check_keras() -> None:
    if tuple(map(int, keras.__version__.split(".")[:2])) < LOWEST:
        raise RuntimeError(
            f"as_keras needs Keras {LOWEST[0]}.{LOWEST[1]} or newer, but this is "
            f"{keras.__version__}. Run pip install -U keras."
        )
    if (backend := keras.config.backend()) != "jax":
        raise RuntimeError(
            f"as_keras needs Keras on JAX, but it runs on {backend}. Set KERAS_BACKEND=jax "
            "before you import it."
        )


def _check_loader(loader: BaseDataLoader) -> None:
    options = loader._parts.options
    if options.pad_batches:
        raise ValueError(
            "Keras would count the filler rows of pad_batches in its loss and metrics. Omit "
            "pad_batches, as Keras takes a short last batch; or pass drop_last=True instead."
        )
    if options.microbatches:
        raise ValueError(
            "Keras would take the microbatches for rows. Omit microbatches, and give the optimizer "
            "gradient_accumulation_steps."
        )
    plan = loader._current().plan
    if plan.steps is None and not plan.traits.endless:
        raise ValueError(
            "Keras must know an epoch's length, but this loader has no len(). Read "
            "jdl.as_dataset(data).repeat(), and give fit steps_per_epoch. For a single pass, as in "
            "evaluate or over an iterator, give Keras a generator: ((x, y) for x, y in loader)."
        )


def _picked(batch: Any, names: Any) -> Any:
    "The fields, nested as their names are."
    return jax.tree.map(lambda name: focus(batch, name)[0], names)


def _check_values(arguments: tuple[Any, ...]) -> None:
    "Keras hands them to JAX, which would wrap a large integer."
    for leaf, path in leaves(dict(zip(("x", "y", "sample_weight"), arguments))):
        if not is_array(leaf) or isinstance(leaf, jax.Array):
            continue
        if (array := to_numpy(leaf)).dtype.kind in "iu":
            in_jax_dtype(array, path)


@dataclass(frozen=True)
class Fields:
    "Which fields of a batch are Keras's three arguments."

    x: Any
    y: Any
    sample_weight: Any

    def __post_init__(self) -> None:
        for argument, names in vars(self).items():
            found = jax.tree.leaves(names)
            if names is not None and not (found and all(isinstance(n, str) for n in found)):
                raise TypeError(
                    f"{argument} must name a field of the batches, or be a list or dict of such "
                    f"names, but got {names!r:.60}."
                )

    def of(self, batch: Any) -> tuple[Any, ...]:
        arguments = self._arguments(batch)
        _check_values(arguments)
        return arguments

    def _arguments(self, batch: Any) -> tuple[Any, ...]:
        if isinstance(batch, Batch):
            batch = batch.data if batch.label is None else (batch.data, batch.label)
        if self.x is None and self.y is None and self.sample_weight is None:
            return tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        targets = _picked(batch, self.y)
        weights = _picked(batch, self.sample_weight)
        inputs = self._others(batch) if self.x is None else _picked(batch, self.x)
        if weights is not None:
            return inputs, targets, weights
        return (inputs,) if targets is None else (inputs, targets)

    def _others(self, batch: Any) -> dict[str, Any]:
        taken = jax.tree.leaves([self.y, self.sample_weight])
        if not isinstance(batch, Mapping) or not all(name in batch for name in taken):
            raise ValueError(f"Pass x too, as {taken} aren't all keys of a batch that is a dict.")
        return {name: values for name, values in batch.items() if name not in taken}


@dataclass
class Pass:
    batches: Iterator[Any]
    left: int | None  # `None` if they are endless
    start: dict[str, Any]  # the loader's state before the first
    keras_epoch: int  # in which it began
    taken: int = 0
    numbers: set[int] = field(default_factory=set)  # that Keras has asked for, if they are finite


class KerasData(keras.utils.PyDataset):  # type: ignore[misc]
    def __init__(self, loader: BaseDataLoader, fields: Fields) -> None:
        super().__init__()
        self.loader = loader
        self._fields = fields
        self._length = self._steps_from(Position(loader.epoch))
        self._pass: Pass | None = None
        self._epochs_ended = 0
        self._in_epoch = False
        self._at_epoch_start = False  # an epoch has begun, and has had no batch yet
        self._asked_length = False  # since the last batch, or the epoch's start or end

    def _steps_from(self, at: Position) -> int | None:
        "Up to the end of its epoch."
        plan = self.loader._current().plan
        seed = self.loader._seed
        end = plan.end(seed, at) or plan.steps_in(seed, at.epoch)
        return None if end is None else end - at.step

    @property
    def num_batches(self) -> int | None:
        self._asked_length = True
        if self._at_epoch_start:  # after a restore, only the rest of an epoch is to come
            return self._steps_from(self.loader._progress.start)
        return self._length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader is endless, so it has no len().")
        return self._length

    def __bool__(self) -> bool:
        return self._length != 0

    def __iter__(self) -> Iterator[Any]:
        return map(self._fields.of, self.loader)

    def on_epoch_begin(self) -> None:
        if self.workers > 1 or self.use_multiprocessing:
            raise ValueError("Keras's workers would upset the order. Give the loader num_workers.")
        distribution = keras.distribution.distribution()
        if getattr(distribution, "auto_shard_dataset", False) and jax.process_count() > 1:
            raise ValueError(
                "Keras can't share a loader among hosts. Pass auto_shard_dataset=False to its "
                "distribution, and num_shards and shard_index to the loader."
            )
        self._in_epoch = self._at_epoch_start = True
        self._asked_length = False

    def on_epoch_end(self) -> None:
        if self._pass and self._was_look(self._pass):
            start = self._pass.start
            self._pass = None
            self.loader.load_state_dict(start)
        was_empty = self._at_epoch_start and not self._asked_length and self._has_ended_early()
        self._epochs_ended += 1
        self._in_epoch = self._at_epoch_start = self._asked_length = False
        if was_empty:
            raise RuntimeError(
                "With steps_per_epoch, Keras runs an empty epoch where a resumed epoch of the "
                "loader ends. The model and the loader are intact: call fit again, with this epoch "
                "as initial_epoch. To avoid this, read jdl.as_dataset(data).repeat()."
            )

    def _has_ended_early(self) -> bool:
        """Keras starts a new pass after a whole epoch's count of steps, or once it has found no
        batch. It can't be told that the first pass is shorter, nor does it tell `steps_per_epoch`."""
        read = self._pass
        return read is not None and read.left == 0 and read.taken != self._length

    def _was_look(self, read: Pass) -> bool:
        """To build a model, Keras may begin an epoch, read a little, ask for the length and end it.
        It asks there at no other time, except when it has counted off all batches."""
        if not self._asked_length or read.keras_epoch != self._epochs_ended:
            return False
        little = read.taken <= _MOST_IN_LOOK
        unfinished = read.left != 0
        if self._epochs_ended == 0:  # in `fit` and `evaluate`, no true epoch is the first to end
            return little or unfinished
        return little and unfinished

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        starts_over = self._asked_length
        self._asked_length = False
        if starts_over and self._at_epoch_start:
            self._pass = self._begin()
        self._at_epoch_start = False
        current = self._pass if self._in_epoch else None
        if current and current.left != 0 and index not in current.numbers:
            batch = self._next(current, index)
        elif starts_over:  # outside an epoch, so to build a model
            (batch,) = self.loader._preview(Position(self.loader.epoch), "peek", 1)
        elif not self._in_epoch:
            batch = self.loader.batch_at(index, self.loader.epoch)
        else:
            raise RuntimeError(
                "This data is read in two places at once. Call as_keras() anew for each, such as "
                "for training and for validation."
            )
        return self._fields.of(batch)

    def _begin(self) -> Pass:
        start = self.loader._progress.start
        steps = self._steps_from(Position(start.epoch))
        if steps != self._length:
            raise ValueError(
                f"The loader's epoch {start.epoch} has {steps} steps, but Keras needs each to have "
                f"{self._length}, as the first had. Call fit(loader.as_keras()) for one epoch at a "
                "time."
            )
        left = self._steps_from(start)
        batches = iter(self.loader)
        # A pass of one step was trained on, so the loader must not take it back as a look.
        if isinstance(batches, EndlessIterator):
            batches = batches.epoch
        else:
            cast(EpochIterator, batches).look = None
        return Pass(batches, left, self.loader.state_dict(), self._epochs_ended)

    def _next(self, current: Pass, index: int) -> Any:
        try:
            batch = next(current.batches)
        except StopIteration:
            raise RuntimeError(
                f"The loader's epoch ended {current.left} steps before its len(), as when a whole "
                "batch is skipped, and Keras can't end early. Read jdl.as_dataset(data).repeat(), "
                "and give fit steps_per_epoch."
            ) from None
        current.taken += 1
        if current.left is None:
            return batch
        current.left -= 1
        current.numbers.add(index)
        if current.left == 0 and next(current.batches, None) is not None:  # this ends the epoch
            raise RuntimeError(
                "The loader has more batches than its len(), so Keras would lose some. Correct the "
                "length that its data states."
            )
        return batch


def as_keras(loader: BaseDataLoader, x: Any, y: Any, sample_weight: Any) -> KerasData:
    _check_keras()
    _check_loader(loader)
    return KerasData(loader, Fields(x, y, sample_weight))
