"""The base classes of datasets that open themselves: indexed views, and chains that are read as
streams.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from jax_dataloader._base.dataset import Indexable, OwnDataset
from jax_dataloader._base.tasks import Task
from jax_dataloader._loader.opener import Opener
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._streams.base import Context, Run, Stream
from jax_dataloader._streams.cursor import Cursor
from jax_dataloader.random import fresh_seed


class Chain(OwnDataset):
    "A dataset of this package's that is read as a stream."

    _is_stream = True

    def _open(self, opener: Opener) -> Stream:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        "The samples, unshuffled."
        seed = fresh_seed()
        run = Run(Context.without_workers(seed, 0), seed, 0)
        try:
            cursor = Cursor(self._open(Opener()), run, 1)
            while (block := cursor.take(1)).size:
                yield block.read(Want("samples"), Task(seed, 0, 0, 0, block).visit())[0]
        finally:
            run.context.resources.release()


class _Opened:
    "A view's own source, for `len` and indexing outside a loader."

    def __init__(self) -> None:
        self.opener: Opener | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _Opened, ()

    def of(self, view: View, check: bool) -> _Opened:
        if self.opener is None or (check and self.opener.registry.resized()):
            opener = Opener()
            self.source = view._open(opener)
            self.opener = opener
            self.read = None
        return self


def _row_number(index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        advice = "For several rows, pass their numbers to jdl.Subset(dataset, numbers)."
        if isinstance(index, str):
            advice = (
                f"For a whole column, write next(jdl.DataLoader(dataset.select_columns({index!r}), "
                f"batch_size=len(dataset)))[{index!r}]."
            )
        raise TypeError(
            f"A dataset takes a row number or a slice, but got {index!r:.60}. {advice}"
        ) from None


class View(Indexable, OwnDataset):
    "An indexed dataset of this package's, which reads through the datasets inside it."

    def _open(self, opener: Opener) -> Source:
        raise NotImplementedError

    def _opens_itself(self) -> bool:
        return self._inherits(View, "__getitem__", "__getitems__", "__len__")

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        vars(self)["_opened"] = _Opened()

    def __len__(self) -> int:
        return cast(_Opened, vars(self)["_opened"]).of(self, True).source.size

    def _slice(self, rows: slice) -> object:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._slice(index)
        opened = vars(self)["_opened"]
        index = _row_number(index)
        source = opened.of(self, not 0 <= index < opened.of(self, False).source.size).source
        if not -source.size <= index < source.size:
            raise IndexError(
                f"There is no row {index}, as the dataset has {source.size:,} rows. The last is "
                f"dataset[{source.size - 1}]."
            )
        opened.read = opened.read or source.reader(Want("samples"))
        return opened.read(np.array([range(source.size)[index]]), None)[0]
