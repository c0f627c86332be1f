"""Transforms that change an image's pixels and keep its size. The ranges are torchvision's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Misuse
from jax_dataloader._codecs.images import operations
from jax_dataloader._codecs.images.transform import WholeFrame

MOST_MAGNITUDE = 30


def _pixels(level: float, length: int) -> int:
    return int(level * 150 / 331 * length)


# Each takes an image and a level from -1 to 1. A seed's choice depends on their order.
RAND_AUGMENT: tuple[Callable[[Array, float], Array], ...] = (
    lambda image, level: image,
    lambda image, level: operations.shear_x(image, 0.3 * level),
    lambda image, level: operations.shear_y(image, 0.3 * level),
    lambda image, level: operations.translate(image, 0, _pixels(level, image.shape[1])),
    lambda image, level: operations.translate(image, _pixels(level, image.shape[0]), 0),
    lambda image, level: operations.rotate(image, 30 * level),
    lambda image, level: operations.brightness(image, 1 + 0.9 * level),
    lambda image, level: operations.saturation(image, 1 + 0.9 * level),
    lambda image, level: operations.contrast(image, 1 + 0.9 * level),
    lambda image, level: operations.sharpness(image, 1 + 0.9 * level),
    lambda image, level: operations.posterize(image, 8 - round(4 * abs(level))),
    lambda image, level: operations.solarize(image, round(255 - 255 * abs(level), 6)),
    lambda image, level: operations.autocontrast(image),
    lambda image, level: operations.equalize(image),
)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def check_jitter(name: str, given: Any) -> tuple[float, float] | None:
    "The range that `ColorJitter` draws from, or `None` if that would change nothing."
    neutral, least, most = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
    bounds = given
    if _is_number(given):
        bounds = max(neutral - given, least), neutral + given
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2 and all(map(_is_number, bounds))
    if not (is_pair and least <= bounds[0] <= bounds[1] <= most and math.isfinite(bounds[1])):
        allowed = "from 0 to 0.5" if name == "hue" else "of 0 or more"
        raise ValueError(
            f"{name} must be a number {allowed}, or a pair (low, high) between {least} and {most}, "
            f"but got {given!r}."
        )
    return None if bounds[0] == bounds[1] == neutral else (float(bounds[0]), float(bounds[1]))


class Augmentation(WholeFrame):
    "A subclass says what becomes of one image's pixels."

    def __init__(self) -> None:
        super().__init__("RGB", True)

    def changed(self, image: Array, draws: list[float]) -> Array:
        "It takes and gives pixels as the functions of `operations` do."
        raise NotImplementedError

    def _check(self, dtype: np.dtype[Any], channels: int) -> None:
        if dtype != np.uint8 or channels not in (1, 3):
            raise Misuse(
                f"{self!r} takes uint8 images with 1 or 3 channels, but got {dtype} with {channels}. "
                "Apply it before normalising, to a crop in the mode 'RGB' or 'L'."
            )

    def _change_into(self, out: Array, image: Array, draws: list[float]) -> None:
        if image.shape[2] == 1:
            out[..., 0] = self.changed(image[..., 0], draws)
        else:
            out[...] = self.changed(image, draws)

    def batch(self, images: Array, draws: Array) -> Array:
        self._check(images.dtype, images.shape[3])
        result: Array = np.empty(images.shape, np.uint8)
        for out, image, numbers in zip(result, images, draws.tolist()):
            self._change_into(out, image, numbers)
        return result

    def retouch(self, image: Array, draws: list[float]) -> None:
        self._check(image.dtype, image.shape[2])
        self._change_into(image, image, draws)
