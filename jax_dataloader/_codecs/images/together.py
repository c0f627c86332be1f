"""Move a row's masks and boxes as its image was moved."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Misuse
from jax_dataloader._codecs.images.decode import open_picture
from jax_dataloader._codecs.images.transform import Placed, is_clip
from jax_dataloader._columns.columns import Column, focus, split, unstack
from jax_dataloader._columns.tree import is_array, is_list, is_numbers

BOX_FORMATS = ("xyxy", "xywh", "tfds")


def check_same_size(name: str, shape: tuple[int, int], placed: Placed) -> None:
    if shape == placed.shape:
        return
    fix = "Give them one size."
    if placed.turned and shape == placed.shape[::-1]:
        fix = "The image's EXIF turns it; if it was labelled as it is stored, pass the crop exif=False."
    raise ValueError(
        f"{name!r} is {shape[0]} x {shape[1]}, but its image is {placed.shape[0]} x "
        f"{placed.shape[1]}. {fix}"
    )


def _are_several(masks: Any, placed: Placed) -> bool:
    if is_clip(masks):
        return True
    return (is_list(masks) or is_array(masks)) and np.shape(masks)[1:] == placed.shape


def moved_mask(name: str, mask: object, placed: Placed, exif: bool, fill: float) -> Array:
    try:
        picture = open_picture(mask, None, exif)
        check_same_size(name, picture.shape, placed)
    except ValueError:
        if not _are_several(mask, placed):
            raise
        raise ValueError(
            f"{name!r} holds several masks. If there is one for each box, or for each frame of a clip "
            "without boxes, name it in per_box= too. Otherwise stack them along the last axis."
        ) from None
    if np.array(fill).astype(picture.dtype) != fill and fill == fill:
        raise Misuse(f"{name!r} is {picture.dtype}, which can't hold mask_fill={fill}.")
    out = np.empty((*placed.crop.shape, picture.channels), picture.dtype)
    picture.draw(placed.crop, out, "nearest", fill)
    return out[..., 0] if picture.flat else out


def moved_stack(name: str, masks: Any, placed: Placed, exif: bool, fill: float) -> Array:
    "A mask for each box."
    if not len(masks):
        return np.empty((0, *placed.crop.shape), getattr(masks, "dtype", np.uint8))
    return np.stack([moved_mask(name, mask, placed, exif, fill) for mask in masks])


def _check_units(name: str, boxes: Array, box_format: str) -> None:
    "All boxes may lie in the first pixel after a crop, but then they touch its edge."
    largest = np.abs(boxes).max(initial=0)
    if box_format == "tfds":
        if largest > 2:
            raise Misuse(f"{name!r} seems to be in pixels, but box_format='tfds' is from 0 to 1.")
    elif largest <= 1 and ((boxes[:, :2] > 0) & (boxes[:, :2] < 1)).all(axis=1).any():
        raise Misuse(
            f"{name!r} seems to be from 0 to 1, but box_format={box_format!r} is in pixels. Multiply "
            "by the image's width and height in a map, or pass 'tfds' if they are y, x, y, x."
        )


def moved_boxes(name: str, given: object, placed: Placed, box_format: str) -> tuple[Array, Array]:
    "The boxes that have an area left, in their format; and for each given box, whether it has."
    boxes = np.array(given, np.float64)
    boxes = boxes.reshape(0, 4) if not boxes.size else boxes
    if boxes.ndim != 2 or boxes.shape[1] != 4 or not np.isfinite(boxes).all():
        raise ValueError(f"{name!r} must have four numbers for each box, but has {given!r:.80}.")
    _check_units(name, boxes, box_format)
    if box_format == "tfds":
        boxes = (boxes * (placed.shape * 2))[:, [1, 0, 3, 2]]
    elif box_format == "xywh":
        boxes[:, 2:] += boxes[:, :2]
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError(
            f"{name!r} has a box that ends before it starts, read as box_format={box_format!r}. For "
            "COCO's boxes, pass 'xywh'."
        )
    boxes = placed.crop.moved_boxes(boxes)
    kept = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    boxes = boxes[kept]
    if box_format == "tfds":
        boxes = boxes[:, [1, 0, 3, 2]] / (placed.crop.shape * 2)
    elif box_format == "xywh":
        boxes[:, 2:] -= boxes[:, :2]
    return boxes.astype(np.float32), kept


def _has_entries(value: object) -> bool:
    return is_list(value) or bool(getattr(value, "ndim", 0))


def of_kept_boxes(name: str, entries: Any, kept: Array) -> Any:
    if entries is None:
        return None
    if not _has_entries(entries):
        raise ValueError(f"{name!r} must have an entry for each box, but is {entries!r:.60}.")
    if len(entries) != len(kept):
        message = f"{name!r} has {len(entries)} entries, but there are {len(kept)} boxes."
        if "." in name:
            message += (
                " A list beside the boxes follows them. If this one isn't about the boxes, move it "
                "to another dict first, with map."
            )
        raise ValueError(message)
    if not is_list(entries):
        return np.asarray(entries)[kept]
    if entries and is_numbers(entries):
        with suppress(ValueError):  # polygons have unequal lengths
            return np.asarray(entries)[kept]
    return list(itertools.compress(entries, kept))


def _lists_under(node: Any, name: str) -> list[str]:
    "The paths of the fields that hold a list or an array, at any depth of a dict's columns."
    rows = node.values if isinstance(node, Column) else [node]
    if all(isinstance(row, Mapping) for row in rows):
        fields = split(node)[1] or {}
        return [path for key in fields for path in _lists_under(fields[key], f"{name}.{key}")]
    return [name] if any(map(_has_entries, unstack(node))) else []


def lists_beside(columns: Any, boxes: str, named: Collection[str]) -> list[str]:
    "The lists in the nested dict that holds the field `boxes`, except for the fields `named`."
    parent = boxes.rpartition(".")[0]
    if not parent or boxes in (split(columns)[1] or ()):  # the dot may be part of a name
        return []
    try:
        node, _ = focus(columns, parent)
    except ValueError:
        return []
    names = _lists_under(node, parent)
    return [
        name
        for name in names
        if name != parent and not any(f"{name}.".startswith(f"{each}.") for each in named)
    ]


def with_records_as_fields(columns: Any, names: Sequence[str]) -> Any:
    """Where a named field lies in a list of records, as in COCO's annotations, that list becomes a
    dict with a list for each field that is named."""
    keys: dict[str, list[str]] = {}
    for parent, _, key in (name.rpartition(".") for name in names):
        keys.setdefault(parent, []).append(key)
    for parent in filter(None, keys):
        with suppress(ValueError):  # the dot may be part of a name
            records, put = focus(columns, parent)
            if isinstance(records, Column) and all(map(is_list, records.values)):
                columns = put({key: _of_records(records, key) for key in keys[parent]})
    return columns


def _of_records(records: Column, key: str) -> Column:
    return Column([[record[key] for record in row] for row in records.values], lists="values")
