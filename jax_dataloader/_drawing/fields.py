"""Tell from a batch's shapes and names what each of its fields is."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.tree import dotted, is_array, is_list, leaves, to_numpy
from jax_dataloader.batch import Batch
from jax_dataloader.padding import Padded


@dataclass
class Fields:
    "By dotted path. Each has an entry for each row."

    images: dict[str, Any] = dataclasses.field(default_factory=dict)
    masks: dict[str, Any] = dataclasses.field(default_factory=dict)
    boxes: dict[str, Any] = dataclasses.field(default_factory=dict)
    clips: dict[str, Any] = dataclasses.field(default_factory=dict)
    sounds: dict[str, Any] = dataclasses.field(default_factory=dict)
    tokens: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    others: dict[str, Any] = dataclasses.field(default_factory=dict)
    real: Array | None = None  # for each row, whether it is no filler


def _is_integers(value: Any, rank: int) -> bool:
    first = value[0] if len(np.shape(value) if is_array(value) else value) and len(value) else None
    return isinstance(first, np.ndarray) and first.ndim == rank and first.dtype.kind in "iub"


def _flattened(batch: Any) -> tuple[dict[str, Any], Array | None]:
    real = None
    if isinstance(batch, Batch):
        real = None if batch.mask is None else to_numpy(batch.mask)
        batch = batch.data if batch.label is None else (batch.data, batch.label)
    if isinstance(batch, Padded):
        batch = batch.batch
    found = {}
    for leaf, path in leaves(batch, is_leaf=is_list):
        value = leaf if is_list(leaf) else to_numpy(leaf)
        if real is not None and real.ndim > 1:  # microbatches
            value = sum(value, []) if is_list(value) else value.reshape(-1, *value.shape[2:])
        found[dotted(path) or "data"] = value
    return found, None if real is None else real.ravel()


def _take_tokens(found: dict[str, Any], has_tokenizer: bool) -> dict[str, dict[str, Any]]:
    tokens = {}
    for name in list(found):
        parent, dot, key = name.rpartition(".")
        if name not in found or not _is_integers(found[name], 1):
            continue
        targets = parent + dot + {"inputs": "targets", "0": "1"}.get(key, "")
        if targets in found and np.shape(found[targets]) == np.shape(found[name]):
            segments = found.pop(f"{parent}{dot}segment_ids", None)
            tokens[name] = {
                "inputs": found.pop(name),
                "targets": found.pop(targets),
                "segments": segments,
            }
        elif key == "input_ids" or (has_tokenizer and key in ("data", "tokens", "prompt")):
            tokens[name] = {"inputs": found.pop(name), "targets": None, "segments": None}
    return tokens


def sort_fields(batch: Any, has_tokenizer: bool) -> Fields:
    found, real = _flattened(batch)
    fields = Fields(real=real, tokens=_take_tokens(found, has_tokenizer))
    for name, value in sorted(found.items(), key=lambda item: "mask" in item[0]):
        first = value[0] if is_list(value) and value or np.ndim(value) and len(value) else None
        shape: tuple[int, ...] = first.shape if isinstance(first, np.ndarray) else ()
        image_sizes = [image[0].shape[:2] for image in fields.images.values()]
        named_mask = "mask" in name and len(shape) == 3 and shape[1:] in image_sizes
        if "box" in name and len(shape) == 2 and shape[1] == 4:
            fields.boxes[name] = value
        elif named_mask or (shape in image_sizes and _is_integers(value, 2)):
            fields.masks[name] = value
        elif len(shape) == 4 and shape[3] in (1, 3):
            fields.clips[name] = value
        elif (
            min(shape[:2], default=0) >= 8
            and shape[2:] in ((), (1,), (3,), (4,))
            and len(shape) > 1
        ):
            fields.images[name] = value
        elif (
            shape and shape[0] >= 1000 and len(shape) <= 2 and cast(Array, first).dtype.kind == "f"
        ):
            fields.sounds[name] = value
        else:
            fields.others[name] = value
    return fields
