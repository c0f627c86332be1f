"""Tell from a batch's shapes and names what each of its fields is."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.tree import dotted, is_array, is_list, leaves, to_numpy
from jax_dataloader.batch import Batch
from jax_dataloader.padding import Padded

_MASK = re.compile("mask|segm|label")  # in a field's name
_CHANNELS = (1, 3, 4)
_FEW_IDS = 32  # a grey image has more values


@dataclass
class Fields:
    "By dotted path. Each has an entry for each row."

    images: dict[str, Any] = dataclasses.field(default_factory=dict)  # with their channels last
    masks: dict[str, Any] = dataclasses.field(default_factory=dict)  # one or a stack; no channels
    boxes: dict[str, Any] = dataclasses.field(default_factory=dict)
    clips: dict[str, Any] = dataclasses.field(default_factory=dict)
    sounds: dict[str, Any] = dataclasses.field(default_factory=dict)
    tokens: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    others: dict[str, Any] = dataclasses.field(default_factory=dict)
    real: Array | None = None  # for each row, whether it is no filler

    def is_filler(self, row: int) -> bool:
        return self.real is not None and not self.real[row]


def _is_integers(value: Any, rank: int) -> bool:
    first = _first_row(value)
    return first is not None and first.ndim == rank and first.dtype.kind in "iub"


def _first_row(value: Any) -> Array | None:
    "`None` unless the rows are arrays of real numbers, all of one rank."
    rows = value[:1] if is_array(value) and value.ndim else value
    if not (is_list(rows) or np.ndim(rows)) or not len(rows):
        return None
    if not all(isinstance(row, np.ndarray) and row.ndim == rows[0].ndim for row in rows):
        return None
    return None if rows[0].dtype.kind in "OSUTcmM" else np.asarray(rows[0])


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


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    "Of three axes that may be an image's."
    if len(shape) == 3 and shape[2] in _CHANNELS and min(shape[:2]) >= 8:
        return -1
    if len(shape) == 3 and shape[0] in _CHANNELS and min(shape[1:]) >= 8:
        return -3
    return None


def _as_images(value: Any, first: Array) -> Any:
    if first.ndim == 2 and min(first.shape) >= 8:
        return value
    axis = _channel_axis(first.shape)
    return axis and [np.moveaxis(row, axis, -1) for row in value]


def _as_clips(value: Any, first: Array) -> Any:
    if first.ndim != 4 or not first.size:
        return None
    axis = -1 if first.shape[3] in (1, 3) else _channel_axis(first.shape[1:])
    return axis and [np.moveaxis(row, axis, -1) for row in value]


def _may_be_ids(first: Array, named: bool) -> bool:
    "Floats are ids only in a field that is named like a mask."
    return first.dtype.kind in "iub" or (named and bool((first == first.round()).all()))


def _as_masks(name: str, value: Any, first: Array, sizes: list[tuple[int, ...]]) -> Any:
    "`sizes` are those of the images that were found so far."
    named = bool(_MASK.search(name))
    if not _may_be_ids(first, named):
        return None
    if first.shape in sizes:
        return value
    if first.ndim != 3:
        return None
    is_ids = named or len(np.unique(first)) <= _FEW_IDS
    if first.shape[2] == 1 and first.shape[:2] in sizes and is_ids:
        return [row[..., 0] for row in value]
    if first.shape[1:] in sizes and (named or (len(first) == 1 and is_ids)):
        return value
    return None


def _is_sound(name: str, value: Any, first: Array) -> bool:
    "A waveform is silent or swings below zero, which a one-hot label never does."
    if first.dtype.kind != "f" or first.ndim not in (1, 2) or len(first) < 1000:
        return False
    if "label" in name:
        return False
    return any((row < 0).any() for row in value) or not any(row.any() for row in value)


def _sort(fields: Fields, name: str, value: Any, first: Array) -> None:
    sizes = [images[0].shape[:2] for images in fields.images.values()]
    if "box" in name and first.shape[1:] == (4,):
        (fields.boxes if sizes else fields.others)[name] = value
    elif (masks := _as_masks(name, value, first, sizes)) is not None:
        fields.masks[name] = masks
    elif (clips := _as_clips(value, first)) is not None:
        fields.clips[name] = clips
    elif (images := _as_images(value, first)) is not None:
        fields.images[name] = images
    elif _is_sound(name, value, first):
        fields.sounds[name] = value
    else:
        fields.others[name] = value


def sort_fields(batch: Any, has_tokenizer: bool) -> Fields:
    found, real = _flattened(batch)
    fields = Fields(real=real, tokens=_take_tokens(found, has_tokenizer))
    # What lies over an image is known by that image's size, so it comes last.
    for name in sorted(found, key=lambda name: "box" in name or bool(_MASK.search(name))):
        first = _first_row(found[name])
        if first is None:
            fields.others[name] = found[name]
        else:
            _sort(fields, name, found[name], first)
    return fields
