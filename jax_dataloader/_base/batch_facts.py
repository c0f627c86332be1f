"""What the loader tells a built-in collate about a batch, however deep in the user's code it runs."""

from contextvars import ContextVar
from typing import NamedTuple


class BatchFacts(NamedTuple):
    boundaries: tuple[float, ...] = ()  # of the buckets, if all shards must pad to the same width
    bucket: float | None = None  # this batch's boundary among those
    sharded: bool = False  # other shards pad their parts of this batch
    filler: range = range(0)  # the rows that are copies
    # With global arrays: the size that each axis has had that no rule fixes, by field and axis.
    sizes_so_far: dict[object, int] | None = None

    @property
    def all_filler(self) -> bool:
        return bool(self.filler) and self.filler.start == 0


_NO_FACTS = BatchFacts()
batch_facts = ContextVar("jax_dataloader_batch", default=_NO_FACTS)
