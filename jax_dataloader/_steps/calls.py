"""The three ways to call a step's function: on each sample, on the stacked batch, and on columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Failure, add_note, attempt, is_damage
from jax_dataloader._base.naming import FileRows, name_rows
from jax_dataloader._base.permute import hash_key, uniform
from jax_dataloader._base.transform import Transform
from jax_dataloader._columns.columns import (
    PAD_ADVICE,
    Column,
    Ragged,
    convert,
    stack,
    transpose,
    unstack,
)
from jax_dataloader._columns.joining import take_rows
from jax_dataloader._columns.ragged import ragged_again
from jax_dataloader._columns.tree import Path, leaves, snapshot, tree_map
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.samples import BatchReader
from jax_dataloader._sources.skipping import one_by_one
from jax_dataloader.random import get_rng


class Function(Protocol):
    "A step, as far as calling it goes."

    fn: Callable[[Any], Any]
    field: str | None
    batches: BatchReader

    def run(self, fn: Callable[[Any], Any], data: Any, rows: Array, visit: Visit | None) -> Any: ...


def call_on_samples(
    step: Function, values: list[Any], rows: Array, visit: Visit | None, want: Want
) -> list[Any]:
    fn = step.fn
    to_numpy = not want.as_given

    def of_row(sample: Any) -> Any:
        if (result := fn(sample)) is None:
            raise TypeError(
                "map's function returned None. Return the sample; to drop rows, use filter."
            )
        return snapshot(result, to_numpy, want.private)

    def of_field(value: Any) -> Any:
        result = fn(snapshot(value, deep=True))
        if result is None and value is not None:
            raise TypeError("map's function returned None. Return the field's new value.")
        return snapshot(result, to_numpy, want.private)

    return cast(
        "list[Any]", step.run(of_row if step.field is None else of_field, values, rows, visit)
    )


def _flat_values(batch: Any) -> Iterable[Any]:
    if type(batch) is dict:
        return batch.values()
    return batch if type(batch) is tuple else (batch,)


def _own_arrays(batch: Any, given: object, count: int) -> Any:
    """A flat batch of numeric arrays, with a copy of each that the function may keep. `None` for
    any other batch."""
    ours = set(map(id, _flat_values(given)))
    owned = []
    for array in _flat_values(batch):
        if type(array) is not np.ndarray or array.shape[:1] != (count,):
            return None
        if array.dtype.kind in "OSUT":
            return None
        owned.append(array if id(array) in ours else array.copy())
    if type(batch) is dict:
        return dict(zip(batch, owned))
    return tuple(owned) if type(batch) is tuple else owned[0]


def _keep_lists(columns: Any, given: object) -> Any:
    "A field that was a list in every batch before the function stays one after it."
    before = {path: leaf for leaf, path in leaves(given)}

    def keep(leaf: Any, path: Path) -> Any:
        was = before.get(path)
        if isinstance(leaf, Column) and isinstance(was, Ragged):
            return ragged_again(leaf, path) or leaf
        if isinstance(leaf, Column) and isinstance(was, Column):
            same = was.as_list and set(map(type, leaf.values)) == set(map(type, was.values))
            lists = "values" if was.lists in ("structure", "fields", "all fields") else was.lists
            return Column(leaf.values, leaf.rows, same, lists)
        return leaf

    return tree_map(keep, columns)


def before_collating(make_batch: Callable[..., Any], *arguments: object) -> Any:
    "The batch for a batched function, which no `collate_fn` can pad."
    try:
        return make_batch(*arguments)
    except ValueError as error:
        if str(error).endswith(PAD_ADVICE):
            error.args = (
                f"{str(error).removesuffix(PAD_ADVICE)}A batched function gets its rows stacked, "
                "before any collate_fn. Write it for one sample, and omit batched=True.",
            )
        raise


def batch_reader(step: Function, source: Source, want: Want) -> Reader:
    "Reads the result of a batched function of the source's rows."
    read = source.reader(Want("columns", batch_size=want.batch_size, private=True))
    already_stacked = source.arrays is not None

    def with_one_more(rows: Array, visit: Visit | None) -> Any:
        picks = np.append(np.arange(len(rows)), 0)
        visit = visit and visit.select(picks)
        return step.run(step.fn, stack(read(rows[picks], visit)), rows[picks], visit)

    def reader(rows: Array, visit: Visit | None) -> Any:
        columns = read(rows, visit)
        given = columns if already_stacked else before_collating(stack, columns)
        # The function may put other arrays into the dict that it gets.
        batch = step.run(step.fn, given.copy() if type(given) is dict else given, rows, visit)
        if (arrays := _own_arrays(batch, given, len(rows))) is not None:
            return unstack(arrays) if want.form == "samples" else arrays
        batch = snapshot(batch, True, want.private)
        mapped = step.batches.columns(batch, rows, partial(with_one_more, rows, visit))
        if not already_stacked:
            mapped = _keep_lists(mapped, transpose(columns))
        return convert(mapped, want.form)

    return reader


def _draws(count: int, purpose: tuple[str, int], rows: Array, visit: Visit | None) -> Array:
    "`count` uniform numbers for each row, hashed from its position in one call."
    if not count:
        return np.empty((len(rows), 0))
    if visit is None:  # another dataset's __getitem__ is asking
        return get_rng().random((len(rows), count))
    firsts = visit.select(slice(None)).positions.astype(np.uint64) * np.uint64(count)
    key = hash_key(visit.seed, visit.epoch, *purpose)
    return uniform(key, firsts[:, None] + np.arange(count, dtype=np.uint64))


def call_transform(
    transform: Transform, purpose: tuple[str, int], values: object, rows: Array, visit: Visit | None
) -> Any:
    "A built-in transform does all rows in one call. If that fails, the error names the row."
    draws = _draws(transform.draws, purpose, rows, visit)
    outcome = attempt(lambda values: transform.column(values, draws), values)
    if isinstance(outcome, Column):  # so that a failure to stack it names the right rows
        outcome.rows = cast(FileRows, visit.rows).index if visit else rows
    if type(outcome) is not Failure:
        return outcome
    if not (is_damage(outcome.error) or isinstance(outcome.error, OSError)):
        outcome.throw()

    def of_some(places: Array) -> Any:
        return transform.column(take_rows(values, places), draws[places])

    for place, alone in one_by_one(of_some, len(rows)):
        if type(alone) is Failure:
            row = name_rows(visit.select(place).rows if visit else rows[place])
            if type(alone.error) is ValueError:
                message = f"{transform!r} failed on {row}: {alone.error}"
                raise ValueError(message) from alone.error.__cause__
            add_note(alone.error, f"Raised by {transform!r} on {row}.")
            alone.throw()
    outcome.throw()
