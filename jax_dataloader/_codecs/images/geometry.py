"""Which part of an image goes where in the output. The rules are torchvision's."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jax_dataloader._base.checks import Array


class Box(NamedTuple):
    "A rectangle, whose edges may lie inside pixels."

    top: float
    left: float
    bottom: float
    right: float

    def moved(self, down: float, across: float, scale: float = 1) -> Box:
        "Scaled, and then shifted."
        top, left, bottom, right = self
        return Box(
            top * scale + down, left * scale + across, bottom * scale + down, right * scale + across
        )

    def pixels(self, height: int, width: int) -> tuple[int, int, int, int]:
        "The edges of the whole pixels that it touches, in an image of this size."
        top, left, bottom, right = self
        return int(top), int(left), min(math.ceil(bottom), height), min(math.ceil(right), width)


class Crop(NamedTuple):
    "A box of the upright image, resized into an output."

    box: Box
    shape: tuple[int, int]  # of the output
    place: tuple[slice, slice] | None = None  # where the box goes, if zeros surround it
    flip: bool = False

    def moved_boxes(self, corners: Array) -> Array:
        "Boxes of the image, each as left, top, right, bottom, where they lie in the output, clipped."
        rows, columns = self.place or (slice(0, self.shape[0]), slice(0, self.shape[1]))
        start = np.array([columns.start or 0, rows.start or 0] * 2)
        stop = np.array([columns.stop, rows.stop] * 2)
        top, left, bottom, right = self.box
        scale = (stop - start) / ([right - left, bottom - top] * 2)
        moved: Array = ((corners - [left, top] * 2) * scale + start).clip(start, stop)
        if self.flip:
            moved[:, [0, 2]] = self.shape[1] - moved[:, [2, 0]]
        return moved


def whole_image(height: int, width: int, shape: tuple[int, int]) -> Crop:
    return Crop(Box(0, 0, height, width), shape)


def resized(height: int, width: int, size: int | tuple[int, int] | None) -> tuple[int, int]:
    "The shape after resizing. An int is the shorter side."
    if not isinstance(size, int):
        return size or (height, width)
    longer = int(size * max(height, width) / min(height, width))
    return (longer, size) if width <= height else (size, longer)


def fitted(height: int, width: int, shape: tuple[int, int], factor: float = 1) -> tuple[int, int]:
    "The largest shape of these proportions that fits in `shape`, times `factor`."
    scale = min(shape[0] / height, shape[1] / width) * factor
    return max(round(height * scale), 1), max(round(width * scale), 1)


def window(
    image: tuple[int, int],
    scaled: tuple[int, int],  # The shape that the image is taken to be resized to
    top: int,  # In that, where the window starts. It may reach outside
    left: int,
    shape: tuple[int, int],
) -> Crop:
    y0 = max(top, 0)
    y1 = min(top + shape[0], scaled[0])
    x0 = max(left, 0)
    x1 = min(left + shape[1], scaled[1])
    if y0 >= y1 or x0 >= x1:  # all padding
        return Crop(Box(0, 0, 1, 1), shape, (slice(0), slice(0)))
    height, width = image
    rows, columns = scaled
    box = Box(y0 * height / rows, x0 * width / columns, y1 * height / rows, x1 * width / columns)
    if (y1 - y0, x1 - x0) == shape:
        return Crop(box, shape)
    return Crop(box, shape, (slice(y0 - top, y1 - top), slice(x0 - left, x1 - left)))


def _start(length: int, size: int, at: float) -> int:
    return round((length - size) * at) if length >= size else -int((size - length) * at)


def corner(image: tuple[int, int], shape: tuple[int, int], at: float = 0.5) -> tuple[int, int]:
    "The top and left of a window that lies `at` a share of the longer side, and mid the shorter."
    height, width = image
    down, across = (at, 0.5) if height > width else (0.5, at)
    return _start(height, shape[0], down), _start(width, shape[1], across)


def random_box(
    height: int,
    width: int,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    draws: list[float],  # Two for the corner, and then two for each try at a size
) -> Box:
    "A box with a random share of the area and a random aspect ratio; or if none fits, a central one."
    for i in range(2, len(draws) - 1, 2):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[i])
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[i + 1]
        rows = round(math.sqrt(area / aspect))
        columns = round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top = int(draws[0] * (height - rows + 1))
            left = int(draws[1] * (width - columns + 1))
            return Box(top, left, top + rows, left + columns)
    rows = max(1, min(height, round(width / ratio[0])))
    columns = max(1, min(width, round(height * ratio[1])))
    top = (height - rows) // 2
    left = (width - columns) // 2
    return Box(top, left, top + rows, left + columns)
