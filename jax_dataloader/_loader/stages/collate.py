"""Apply the `collate_fn`."""

from __future__ import annotations

from typing import Any

from jax_dataloader._base.batch_facts import BatchFacts, batch_facts
from jax_dataloader._base.draws import Draws
from jax_dataloader._base.failures import annotate
from jax_dataloader._base.naming import Where, name_rows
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
        sharded: bool,
        where: Where | None = None,
    ) -> None:
        self.collate = collate
        self.plain = plain
        self.sharded = sharded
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

    def __call__(self, work: Work) -> Work:
        if not work.size:
            return work
        if not self.sharded and work.size == work.count:
            work.data = self._apply(work)
            return work
        bucket = work.task.extent.bucket_key if self.sharded else None
        token = batch_facts.set(BatchFacts(bucket, filler=range(work.count, work.size)))
        try:
            work.data = self._apply(work)
        finally:
            batch_facts.reset(token)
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
