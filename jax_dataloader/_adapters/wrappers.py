"""Look into the wrappers of torch and WebDataset for a stream that would differ between shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax_dataloader._adapters.base import Adapter, check_sampler, shards_would_differ
from jax_dataloader._adapters.webdataset import check_node_split, check_stages
from jax_dataloader._base.checks import is_a

_LISTING = (
    ("torch.utils.data", "ChainDataset"),
    ("webdataset", "RoundRobin"),
    ("webdataset", "RandomMix"),
)


def _wrapped(dataset: Any) -> list[Any] | None:
    "What `dataset` reads from, if it is a wrapper that we know."
    if is_a(dataset, "torch.utils.data", "DataLoader"):
        return [dataset.dataset]
    if is_a(dataset, "webdataset", "DataPipeline"):
        return list(dataset.pipeline)
    if any(is_a(dataset, *kind) for kind in _LISTING):
        inner = dataset.datasets
        return list(inner) if isinstance(inner, list | tuple) else []  # a generator has one pass
    return None


class Wrapping(Adapter):
    def __init__(self, iterable: Any, open_inner: Callable[[Any], Adapter | None]) -> None:
        self.iterable = iterable
        self.open_inner = open_inner

    def check_split(self, hosts: int) -> None:
        if is_a(self.iterable, "webdataset", "DataPipeline"):
            check_node_split(self.iterable, hosts)
        for inner in _wrapped(self.iterable) or ():
            if (adapter := self.open_inner(inner)) is not None:
                adapter.check_split(hosts)

    def check_shards(self) -> None:
        dataset = self.iterable
        if is_a(dataset, "webdataset", "DataPipeline"):
            check_stages(dataset)
        if is_a(dataset, "webdataset", "RandomMix"):
            raise shards_would_differ(
                "a RandomMix takes no seed", "Use RoundRobin, or let the loader mix the streams."
            )
        if is_a(dataset, "torch.utils.data", "DataLoader"):
            for sampler in dataset.sampler, dataset.batch_sampler:
                check_sampler(sampler, if_split="Pass presplit='hosts'.")
        for inner in _wrapped(dataset) or ():
            if (adapter := self.open_inner(inner)) is not None:
                adapter.check_shards()


def open_wrapper(dataset: object, open_inner: Callable[[Any], Adapter | None]) -> Adapter | None:
    return None if _wrapped(dataset) is None else Wrapping(dataset, open_inner)
