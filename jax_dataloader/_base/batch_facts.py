"""What the loader tells a built-in collate about a batch, however deep in the user's code it runs."""

from contextvars import ContextVar
from typing import NamedTuple


class BatchFacts(NamedTuple):
    bucket: int | None = None  # shards that share a bucket's batch all pad at least to this width
    filler: range = range(0)  # the rows that are copies


_NO_FACTS = BatchFacts()
batch_facts = ContextVar("jax_dataloader_batch", default=_NO_FACTS)
