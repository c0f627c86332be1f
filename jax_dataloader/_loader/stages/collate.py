"""Apply the `collate_fn`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jax_dataloader._base.batch_facts import BatchFacts, batch_facts
from jax_dataloader._base.draws import Draws
from jax_dataloader._base.failures import annotate
from jax_dataloader._base.naming import Where, name_rows
from jax_dataloader._columns.shapes import DoesNotFit
from jax_dataloader._columns.tree import is_array, leaves, snapshot
from jax_dataloader._loader.stages.base import Stage, Work
from jax_dataloader.collate import Collate, Wrapped


def _took_fields_for_rows(batch: tuple[Any, ...], result: object, count: int) -> bool:
    sizes = {leaf.shape[0] for leaf, _ in leaves(result) if is_array(leaf) and leaf.ndim}
    return len(batch) in sizes and count not in sizes


class Collating(Stage):
    name = "collate"

    def __init__(
        self,
        collate: Collate,
        plain: bool,  # It is a plain function, given the backend's native input
        facts: BatchFacts,  # Those that hold for every batch
        where: Where | None = None,
    ) -> None:
        self.collate = collate
        self.plain = plain
        self.facts = facts
        self.has_facts = facts != BatchFacts()
        self.where = where
        self.input_checked = not plain

    def _note(self, work: Work) -> str:
        visit = work.task.visit(self.where)
        rows = visit.rows if work.kept is None else visit.select(work.kept).rows
        named = name_rows(rows, work.data, f"batch {work.task.step} of the stream")
        note = f"Raised by collate_fn on {named}."
        if self.plain and self.collate.form == "batch":
            return f"{note} It got the stacked batch; for the list of samples, pass jdl.on_samples(fn)."
        if self.plain:
            return (
                f"{note} It got the list of samples; for the stacked batch, pass jdl.on_batch(fn)."
            )
        return note

    def _name_row(self, work: Work, place: int) -> str:
        kept = np.arange(work.task.rows.size) if work.kept is None else work.kept
        visit = work.task.visit(self.where).select(kept[place : place + 1])
        return name_rows(visit.rows, None, f"row {place} of batch {work.task.step}")

    def _apply(self, work: Work) -> Any:
        if self.collate.builtin and not self.where:
            return self.collate.apply(work.data)
        task = work.task
        with Draws((task.seed, task.epoch, "collate", task.step, task.shard)):
            try:
                result = self.collate.apply(work.data)
            except Exception as error:
                raise annotate(error, self._note(work))  # noqa: B904
        if not self.input_checked:
            self._check_input(work, result)
        return result

    def _check_input(self, work: Work, result: object) -> None:
        "A function written for torch takes the `x` and `y` of a stacked batch for two samples."
        if isinstance(work.data, tuple):
            if len(work.data) == work.size:  # only a batch of another size can tell
                return
            if _took_fields_for_rows(work.data, result, work.size):
                raise TypeError(
                    "collate_fn got a stacked tuple and returned one row for each field, not for "
                    "each sample. If it is written for a list of samples, pass jdl.on_samples(fn); "
                    "if this is meant, jdl.on_batch(fn)."
                )
        self.input_checked = True

    @contextmanager
    def telling(self, work: Work) -> Iterator[None]:
        "Within this, built-in collates know the batch's facts."
        bucket = work.task.extent.bucket_key if self.facts.boundaries else None
        filler = range(work.count, work.size)
        token = batch_facts.set(self.facts._replace(bucket=bucket, filler=filler))
        try:
            yield
        finally:
            batch_facts.reset(token)

    def __call__(self, work: Work) -> Work:
        if not work.size:
            return work
        try:
            if self.has_facts or work.size > work.count:
                with self.telling(work):
                    work.data = self._apply(work)
            else:
                work.data = self._apply(work)
        except DoesNotFit as error:
            raise ValueError(error.naming(self._name_row(work, error.place))) from None
        return work


class Unbatched(Collate):
    "For `batch_size=None`: the one sample is a batch already, and goes to the collate as it is."

    form = "samples"
    builtin = False

    def __init__(self, collate: Collate | None) -> None:
        self.collate = collate

    def apply(self, data: Any) -> Any:
        if self.collate is None:
            return snapshot(data[0], convert=True)
        if isinstance(self.collate, Wrapped):
            return self.collate.apply(data[0])
        return self.collate(snapshot(data[0], convert=True))
