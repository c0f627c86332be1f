"""An epoch whose streams are open, and which waits for an iterator."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from jax_dataloader._base.tasks import Task
from jax_dataloader._streams.base import Context


class OpenEpoch:
    """An epoch's tasks, of which the latest can be given again.

    A generator, or a sampler that draws on, can't give its rows twice. So after a look the loader
    keeps this object, and the next iterator gets the same tasks. A restore leaves one too.
    """

    def __init__(
        self, tasks: Iterator[Task], context: Context, passes_before: dict[str, Any]
    ) -> None:
        self.rest = tasks
        self.context = context
        self.passes_before = passes_before  # as `Plan.passes` gave them before this epoch
        self.seen: deque[Task] = deque()
        self.can_go_on = True

    def tasks(self, first_needed: Callable[[], int]) -> Iterator[Task]:
        "From the step that is needed first. Tasks are kept until they are no longer needed."
        seen = self.seen
        first = first_needed()
        yield from [task for task in seen if task.step >= first]
        while True:
            first = first_needed()
            while seen and seen[0].step < first:
                seen.popleft()
            self.can_go_on = False  # if the stream raises
            task = next(self.rest, None)
            if task is not None:
                seen.append(task)
            self.can_go_on = True
            if task is None:
                return
            yield task

    def is_empty(self) -> bool:
        "Reads the first task, which shows whether a restored position can be reached."
        self.seen.extend(islice(self.rest, 1))
        return not self.seen
