"""An epoch whose streams are open, and which waits for an iterator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

from jax_dataloader._base.tasks import Task
from jax_dataloader._streams.base import Context


class OpenEpoch:
    """An epoch's tasks, which can be started again until a second batch is handed over.

    A generator, or a sampler that draws on, can't give its first rows twice. So after a look the
    loader keeps this object, and the next iterator gets the same tasks. A restore leaves one too.
    """

    def __init__(self, tasks: Iterator[Task], context: Context) -> None:
        self.rest = tasks
        self.context = context
        self.seen: list[Task] | None = []  # `None` once it can't be started again

    def tasks(self, handed_over: Callable[[], int]) -> Iterator[Task]:
        "From the first task on, for an iterator that has `handed_over` so many batches."
        yield from list(self.seen or ())
        while True:
            seen, self.seen = self.seen, None  # a stream that raises can't go on
            task = next(self.rest, None)
            if seen is not None and handed_over() < 2:
                self.seen = seen if task is None else [*seen, task]
            del seen
            if task is None:
                return
            yield task

    def is_empty(self) -> bool:
        "Reads the first task, which shows whether a restored position can be reached."
        self.seen = list(islice(self.rest, 1))
        return not self.seen
