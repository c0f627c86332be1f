"""One thing that is done to every batch.

A loader lists its stages once. Those up to filling run in the backend or on the workers, and the
rest in the loader's own process. The first makes a `Work` from a task, and each later one changes
it.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

from jax_dataloader._base.checks import Array
from jax_dataloader._base.naming import Where
from jax_dataloader._base.tasks import Shared, Task
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.held import whole
from jax_dataloader._sources.skipping import read_skipping

NONE_SKIPPED: Mapping[int, str] = {}


class Work:
    "A batch on its way through the stages."

    __slots__ = ("task", "data", "count", "size", "kept", "skipped", "log")

    def __init__(self, task: Task, data: Any, count: int) -> None:
        self.task = task
        self.data = data
        self.count = self.size = count  # real rows, and rows with filler
        self.kept: Array | None = None  # the places of the rows that could be read, if not all
        self.skipped: Mapping[int, str] = NONE_SKIPPED  # the error at each other place
        self.log: Any = None  # what `diagnose` has measured

    def __getstate__(self) -> object:
        sent = self.__slots__[1:]  # the loader has the task
        return None, {name: getattr(self, name) for name in sent}


class Stage(Shared):
    name: str  # under which `diagnose` counts its time

    def __call__(self, work: Any) -> Work:
        raise NotImplementedError


class Read(Stage):
    "Reads a task's rows in the form that the next stage takes."

    name = "read"

    def __init__(
        self,
        source: Source | None,  # `None` if each task brings its rows
        want: Want,
        skip: bool = False,  # Leave out the rows that can't be read
        refill: bool = False,  # Put copies of other rows in their place
        where: Where | None = None,
    ) -> None:
        self.source = source
        self.want = want
        self.skip = skip
        self.refill = refill
        self.where = where
        self.pure = source is not None and source.traits.pure

    @cached_property
    def reader(self) -> Reader:
        return cast(Source, self.source).reader(self.want)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "reader"}

    def __call__(self, task: Task) -> Work:
        rows: Any = task.rows  # numbers if there is a source, and else a `Block`
        if not rows.size:
            return Work(task, None, 0)
        if self.pure:
            return Work(task, self.reader(rows, None), len(rows))
        if self.skip:
            source, rows = (self.source, rows) if self.source else whole(rows)
            visit = task.visit(self.where)
            data, kept, skipped = read_skipping(source, self.want, rows, visit, self.refill)
            work = Work(task, data, len(kept))
            work.kept = kept
            work.skipped = skipped
            work.size = len(rows) if self.refill and len(kept) else len(kept)
            return work
        if self.source:
            return Work(task, self.reader(rows, task.visit(self.where)), len(rows))
        data = rows.read(self.want, None if rows.pure else task.visit(self.where))
        return Work(task, data, rows.size)
