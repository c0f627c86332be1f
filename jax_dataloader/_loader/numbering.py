"""How subsets, windows and concatenations number their rows, so that a restore can tell a change.

Only a sample of a long list is looked at, so saving a state costs the same for any number of rows.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._loader.registry import Registry
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.joined import Joined
from jax_dataloader._sources.spans import Episodes
from jax_dataloader._sources.views import Selected, Wrapper
from jax_dataloader._sources.windows import Windows

_SAMPLE = 1024  # stored states depend on it


def _spread(count: int) -> Array:
    "Evenly spaced places in a list of this length."
    return np.arange(0, count, count // (_SAMPLE + 1) + 1, dtype=np.int64)


def _first_file(part: Source) -> str:
    while isinstance(part, Wrapper):
        part = part.inner
    if part.rows_are_listed_files and part.size:
        return str(cast(Array, part.file_names(np.arange(1), False))[0])
    return part.listed[0].key if part.listed else ""


def _order_of_files(parts: Sequence[Source]) -> Array:
    """Parts of one length are told apart by the order of their paths, which a move of them all keeps.
    It is empty if they ascend."""
    numbers = range(len(parts))
    by_size = sorted(numbers, key=lambda i: parts[i].size)
    by_path = sorted(numbers, key=lambda i: (parts[i].size, _first_file(parts[i])))
    return np.array([] if by_path == by_size else by_path, np.int64)


def _numbers(dataset: object, source: Source) -> Array | None:
    "What decides which of the inner rows each row is, if the source numbers them anew."
    if isinstance(source, Selected) and hasattr(dataset, "indices"):
        return source.select(_spread(source.size))
    if isinstance(source, Joined) and hasattr(dataset, "datasets"):
        return np.append(source.starts, _order_of_files(source.parts))
    if isinstance(source, Windows) and isinstance(spans := source.spans, Episodes):
        bounds = spans.bounds[_spread(len(spans.bounds))]
        return np.append(bounds, [spans.length, spans.stride, spans.before])
    return None


def numbering(registry: Registry) -> dict[tuple[str, ...], int]:
    "A checksum for the dataset, or for each source of a mixture, that numbers rows anew."
    found: dict[tuple[str, ...], dict[bytes, None]] = {}  # a step may hand the same source on
    for path, (dataset, source) in zip(registry.paths, registry.sources):
        if (numbers := _numbers(dataset, source)) is not None:
            found.setdefault(path, {})[numbers.astype("<i8").tobytes()] = None
    return {path: zlib.crc32(b"".join(each)) for path, each in found.items()}


def check_numbering(saved: Mapping[str, Any], registry: Registry) -> None:
    """Between epochs the rows may change, as none is passed over then. Data without a checksum may
    be a copy of the same rows, so it is accepted."""
    here = numbering(registry) if saved["step"] else {}
    for path, checksum in saved.get("numbering", ()):
        if here.get(tuple(path), checksum) != checksum:
            name = f"the source {'/'.join(path)!r}" if path else "the dataset"
            raise ValueError(
                f"The state is for another loader: a Subset, split, WindowDataset or ConcatDataset "
                f"gives {name} other rows than it had, so some would come twice and others never. "
                "Build it as it was, with the same seed for random_split. If each host has a subset "
                "of its own, give each its own state. To go on with these rows all the same, call "
                "set_epoch and set_step in place of load_state_dict."
            )
