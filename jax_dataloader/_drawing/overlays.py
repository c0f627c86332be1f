"""Masks and boxes over a batch's images, with their legend."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.patches import Patch, Rectangle

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.tree import is_list
from jax_dataloader._drawing.fields import Fields
from jax_dataloader._drawing.text import PLAIN, class_name

_LABELS = re.compile(r"(labels?|class(es)?|category|categories|category_id|names?)$")
_PAIRS = matplotlib.colormaps["tab20"](np.arange(20))[:, :3]  # a strong and a pale one of each hue
_COLOURS = [*_PAIRS[::2], *_PAIRS[1::2], *matplotlib.colormaps["tab20b"](np.arange(20))[:, :3]]
_IN_LEGEND = 24
_LETTER, _TAG = 0.075, 0.16  # inches: the width of a tag's letter, and the height of a tag


class Shape(NamedTuple):
    "A box that is drawn, in pixels."

    left: float
    top: float
    right: float
    bottom: float
    label: str | None


def _corners(boxes: Any, box_format: str, size: tuple[int, int]) -> Array:
    "Left, top, right and bottom, in an image of this height and width."
    corners: Array = np.array(boxes, float)
    if box_format == "tfds":
        corners = (corners * (size * 2))[:, [1, 0, 3, 2]]
    elif box_format == "xywh":
        corners[:, 2:] += corners[:, :2]
    return corners


def _is_real(boxes: Array) -> Array:
    "Padding has one number four times, which is not above zero."
    real: Array = (boxes != boxes[:, :1]).any(1) | (boxes[:, 0] > 0)
    return real


def _fits(boxes: Array, box_format: str, size: tuple[int, int]) -> bool:
    corners = _corners(boxes, box_format, size)
    inside = corners[:, 2:] <= np.add(size[::-1], 1)
    return bool((inside & (corners[:, 2:] >= corners[:, :2])).all())


def _certain_format(boxes: Any, images: Any) -> str | None:
    "The only one that keeps all boxes within their images. Several formats run from 0 to 1."
    real = [each[_is_real(each)] for each in boxes]
    if all(each.max(initial=0) <= 2 for each in real):
        return None
    fitting = [
        box_format
        for box_format in ("xyxy", "xywh")
        if all(_fits(each, box_format, image.shape[:2]) for each, image in zip(real, images))
    ]
    return fitting[0] if len(fitting) == 1 else None


def _naturally(name: str) -> str:
    "A key that sorts 2 before 10."
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _overlaps(one: Sequence[float], other: Sequence[float]) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]


class Overlays:
    "Those of one field of images. What has one name in the legend has one colour in all rows."

    def __init__(
        self, fields: Fields, images: Any, classes: Sequence[str] | None, box_format: str | None
    ) -> None:
        self.fields = fields
        self.images = images
        self.classes = classes
        self.formats = {
            name: box_format or _certain_format(boxes, images)
            for name, boxes in fields.boxes.items()
        }
        self.colours: dict[str, Array] = {}

    def notes(self) -> list[str]:
        "How each field of boxes was read."
        notes = []
        for name, box_format in self.formats.items():
            if box_format:
                notes.append(f"{name} as {box_format}")
            elif any(_is_real(each).any() for each in self.fields.boxes[name]):
                notes.append(f"to draw {name}, pass box_format='xyxy', 'xywh' or 'tfds'")
        return notes

    def _colour(self, name: str) -> Array:
        return self.colours.setdefault(name, _COLOURS[len(self.colours) % len(_COLOURS)])

    def _labels(self, beside: str, row: int, count: int) -> list[str] | None:
        "From the field with a label for each of `count` objects, in the same dict as `beside`."
        for name, values in self.fields.others.items():
            if name.rpartition(".")[0] != beside.rpartition(".")[0] or not _LABELS.search(name):
                continue
            own: Any = values[row] if is_list(values) or np.ndim(values) else None
            if (is_list(own) or np.ndim(own) == 1) and np.shape(own) == (count,):
                return [class_name(label, self.classes) for label in np.asarray(own).tolist()]
        return None

    def _regions(self, name: str, row: int) -> list[tuple[str, Array]]:
        "Each part of a row's mask, with its name in the legend."
        mask = self.fields.masks[name][row]
        if mask.ndim == 3 and (len(mask) != 1 or mask.max() <= 1):  # one for each object
            labels = self._labels(name, row, len(mask)) or [
                f"{name} {number}" for number in range(len(mask))
            ]
            return [(label, each > 0) for label, each in zip(labels, mask) if (each > 0).any()]
        ids = mask.reshape(mask.shape[-2:]).astype(np.int64)
        found = np.unique(ids[ids != 0]).tolist()
        if len(found) > 256:  # depths, which are no ids
            return [(f"{name} is not 0", ids != 0)]
        return [(self._mask_name(name, number), ids == number) for number in found]

    def _mask_name(self, name: str, number: int) -> str:
        "`classes` names a mask's ids only where it names no other labels."
        has_labels = any(map(_LABELS.search, self.fields.others))
        if self.classes is None or has_labels or not 0 <= number < len(self.classes):
            return f"{name} {number}"
        return f"{name} {number}: {self.classes[number]}"

    def _shapes(self, row: int) -> list[Shape]:
        shapes = []
        for name, box_format in self.formats.items():
            if box_format is None:
                continue
            boxes = self.fields.boxes[name][row]
            corners = _corners(boxes, box_format, self.images[row].shape[:2])
            labels = self._labels(name, row, len(boxes))
            for i in np.flatnonzero(_is_real(boxes)):
                left, top, right, bottom = corners[i]
                shapes.append(Shape(left, top, right, bottom, labels[i] if labels else None))
        return shapes

    def _tag(self, axes: Any, shapes: list[Shape], size: tuple[int, int], inches: float) -> None:
        "Each label takes a free corner of its box. With none free, the legend still has its colour."
        per_inch = max(size) / inches
        tall = _TAG * per_inch
        taken: list[tuple[float, float, float, float]] = []
        for shape in shapes:
            if shape.label is None:
                continue
            wide = (len(shape.label) + 0.6) * _LETTER * per_inch
            x = max(min(shape.left, size[1] - wide), 0)
            tops = shape.top - tall, shape.top, shape.bottom - tall, shape.bottom
            places = [(x, y, x + wide, y + tall) for y in tops if 0 <= y <= size[0] - tall]
            free = [at for at in places if not any(_overlaps(at, other) for other in taken)]
            if free:
                taken.append(free[0])
                _write_tag(axes, shape.label, x, free[0][1] + tall / 2, self._colour(shape.label))

    def draw(self, axes: Any, row: int, inches: float) -> None:
        "Over a row's image, whose longer side is drawn about so long."
        size = self.images[row].shape[:2]
        for name, masks in self.fields.masks.items():
            if masks[row].shape[-2:] == size:
                pixels = np.zeros((*size, 4))
                for title, region in self._regions(name, row):
                    pixels[region] = *self._colour(title), 0.55
                axes.imshow(pixels, interpolation="nearest")
        shapes = self._shapes(row)
        for left, top, right, bottom, label in shapes:
            colour = "yellow" if label is None else self._colour(label)
            corner = left - 0.5, top - 0.5
            axes.add_artist(
                Rectangle(corner, right - left, bottom - top, fill=False, color=colour, lw=1.5)
            )
        self._tag(axes, shapes, size, inches)

    def add_legend(self, panel: Any, inches: float) -> None:
        "Under a panel that is so wide."
        names = sorted(self.colours, key=_naturally)[:_IN_LEGEND]
        if not names:
            return
        patches = [Patch(color=self.colours[name]) for name in names]
        if more := len(self.colours) - len(names):
            names.append(f"and {more} more")
            patches.append(Patch(color="none"))
        columns = max(int(inches / (0.4 + _LETTER * max(map(len, names)))), 1)
        options = {"frameon": False, "handlelength": 1, "columnspacing": 1.2, "fontsize": 9}
        legend = panel.legend(patches, names, loc="outside lower left", ncols=columns, **options)
        for text in legend.get_texts():
            text.set(**PLAIN)


def _write_tag(axes: Any, label: str, x: float, y: float, colour: Array) -> None:
    is_pale = np.dot(colour, [0.3, 0.59, 0.11]) > 0.55
    axes.text(
        x - 0.5,
        y - 0.5,
        f" {label}",
        va="center",
        color="black" if is_pale else "white",
        bbox={"facecolor": colour, "linewidth": 0, "pad": 1},
        in_layout=False,
        **{**PLAIN, "size": 8},
    )
