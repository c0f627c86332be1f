"""Read a `datasets.Dataset` from its Arrow table.

This adapter uses the library's private `_indices` and `_column_requires_decoding`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array, is_a, reads_like
from jax_dataloader._codecs.media import encoded_bytes
from jax_dataloader._columns.columns import Column, transpose
from jax_dataloader._columns.tree import snapshot
from jax_dataloader._sources.arrow import ArrowSource
from jax_dataloader._sources.base import ColumnSource, Source, Want
from jax_dataloader._sources.traits import Traits


def feature_decoders(features: Any, tokens: object = None) -> dict[str, Any]:
    "For each column of images, audio and the like, the function that decodes a list of them."
    decode = {"token_per_repo_id": tokens} if tokens else {}
    decoders: dict[str, Any] = {
        name: partial(features.decode_column, column_name=name, **decode)
        for name in features or ()
        if features._column_requires_decoding.get(name)
    }
    return decoders | dict.fromkeys(decoders.keys() & recordings(features), _as_bytes)


def recordings(features: Any) -> list[str]:
    "The columns of audio and video. They are read as bytes, as the library would need torch."
    return [name for name in features or () if type(features[name]).__name__ in ("Audio", "Video")]


def _as_bytes(values: list[Any]) -> list[bytes | None]:
    return list(map(encoded_bytes, values))


class HuggingFaceSource(ArrowSource):
    "A dataset's table, through the indices that `select`, `shuffle` and `filter` leave."

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        chosen = set(dataset.format["columns"])
        everything = dataset.format["output_all_columns"]
        names = [name for name in dataset.column_names if everything or name in chosen]
        indices = dataset._indices
        if indices is not None:
            indices = indices.column(0).to_numpy().astype(np.int64, copy=False)
        decoders = {k: v for k, v in feature_decoders(dataset.features).items() if k in names}
        super().__init__(dataset.data.table.select(names), indices, decoders)
        self.has_recordings = bool(decoders.keys() & recordings(dataset.features))
        self.formatted = dataset.format["type"] is not None and not self.has_recordings

    def values(self, rows: Array) -> Callable[[str], list[Any]]:
        if not self.formatted:
            return super().values(rows)
        samples = self.samples(rows, Want())
        return lambda name: [sample[name] for sample in samples]

    def samples(self, rows: Array, want: Want) -> list[Any]:
        if self.has_recordings:
            return super().samples(rows, want)
        if self.formatted:
            return [snapshot(self.dataset[i]) for i in rows.tolist()]
        return list(self.dataset.__getitems__(rows.tolist()))


class TransformSource(ColumnSource):
    """A dataset whose values are not its table's: one with a transform, or with options to its
    format."""

    traits = Traits(code="rows")

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.size = len(dataset)

    def columns(self, rows: Array, want: Want) -> Any:
        if self.dataset.format["type"] != "custom":  # formatters treat a row and a batch apart
            samples = [snapshot(self.dataset[i]) for i in rows.tolist()]
            return transpose(Column(samples, rows, lists="values"))
        batch = self.dataset[rows.tolist()]
        if not isinstance(batch, Mapping):
            raise TypeError(
                "The dataset's transform must return a dict of columns, but gave a "
                f"{type(batch).__name__}."
            )
        for name, values in batch.items():
            if len(values) != len(rows):
                raise ValueError(
                    f"The dataset's transform gave {len(values)} values of {name!r} for "
                    f"{len(rows)} rows."
                )
        return {
            name: Column([snapshot(value) for value in values], rows, lists="values")
            for name, values in batch.items()
        }


def open_hugging_face(dataset: Any, opener: object) -> Source | None:
    if not reads_like(dataset, "datasets.arrow_dataset", "Dataset"):
        return None
    return (TransformSource if dataset.format["format_kwargs"] else HuggingFaceSource)(dataset)


def open_column(value: Any) -> Source | None:
    "The source of `dataset[name]`, as a table of that one column."
    if is_a(value, "datasets.arrow_dataset", "Column"):
        dataset = value.source
        if (
            is_a(dataset, "datasets.arrow_dataset", "Dataset")
            and not dataset.format["format_kwargs"]
        ):
            return open_hugging_face(dataset.select_columns([value.column_name]), None)
    return None
