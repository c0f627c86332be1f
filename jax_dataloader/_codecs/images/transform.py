"""What all image transforms share: from a column of images to a batch."""

from __future__ import annotations

import math
import os
from typing import Any, TypeAlias, cast

import numpy as np

from jax_dataloader._base.checks import Array, check_flag, check_int
from jax_dataloader._base.draws import current_draws
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.transform import Transform
from jax_dataloader._codecs.images.decode import check_layout, open_picture
from jax_dataloader._codecs.images.geometry import Crop
from jax_dataloader._codecs.images.picture import check_pixels
from jax_dataloader._codecs.images.resample import opencv
from jax_dataloader._columns.columns import Column, unstack
from jax_dataloader.random import get_rng

Size: TypeAlias = "int | tuple[int, int]"


def check_size(name: str, size: object) -> Size:
    if isinstance(size, tuple | list):
        if len(size) != 2:
            raise ValueError(f"{name} must be an int or (height, width), but got {size!r}.")
        return check_pixels(check_int(name, size[0]), check_int(name, size[1]))
    return check_int(name, size)


def check_shape(size: object) -> tuple[int, int]:
    "As `check_size`, where an int is a square."
    checked = check_size("size", size)
    return check_pixels(checked, checked) if isinstance(checked, int) else checked


def check_range(name: str, bounds: Any) -> tuple[float, float]:
    if np.shape(bounds) != (2,) or not 0 <= bounds[0] <= bounds[1] < math.inf or not bounds[1]:
        raise ValueError(
            f"{name} must be a pair (low, high) of positive numbers, but got {bounds!r}."
        )
    return float(bounds[0]), float(bounds[1])


class ImageTransform(Transform):
    "A subclass says which crop to take. Its arguments are attributes of the same names."

    size: Size | None = None

    def __init__(self, mode: str | None, exif: bool) -> None:
        if mode not in ("RGB", "L", None):
            raise ValueError(f"mode must be one of ('RGB', 'L', None), but got {mode!r}.")
        self.mode = mode
        self.exif = check_flag("exif", exif)
        opencv()  # a missing extra shows now

    def crop(self, height: int, width: int, draws: list[float]) -> Crop:
        raise NotImplementedError

    def batch(self, images: Array, draws: Array) -> Array | None:
        "The result for stacked images with a channel axis, if one call can give it."
        return None

    def __repr__(self) -> str:
        import inspect

        given = [
            f"{name}={getattr(self, name)!r}"
            for name, parameter in inspect.signature(type(self)).parameters.items()
            if getattr(self, name, parameter.default) != parameter.default
        ]
        return f"{type(self).__name__}({', '.join(given)})"

    def __call__(self, image: Any, rng: np.random.Generator | None = None) -> Array:
        if self.draws and rng is None:
            if current_draws.get() is None:
                raise RuntimeError(
                    f"{self!r} is random, and no loader is running it. Pass rng=np.random.default_rng(seed)."
                )
            rng = get_rng()
        draws = np.empty((1, 0)) if rng is None else rng.random((1, self.draws))
        return cast(Array, unstack(self.column(Column([image]), draws))[0])

    def column(self, values: Any, draws: Array) -> Array | Column:
        if isinstance(values, np.ndarray) and len(values):
            check_layout(values.shape[1:], values.dtype)
            flat = values.ndim == 3
            if (done := self.batch(values[..., None] if flat else values, draws)) is not None:
                return done[..., 0] if flat else done
        images = unstack(values)
        results = list[Array]()
        batch = np.empty(0)
        in_batch = 0
        for i, (image, numbers) in enumerate(zip(images, draws.tolist())):
            try:
                picture = open_picture(image, self.mode, self.exif)
                if picture.fresh and self.size is None:  # the whole image is wanted
                    results.append(picture.array[..., 0] if picture.flat else picture.array)
                    continue
                crop = self.crop(*picture.shape, numbers)
                shape = *check_pixels(*crop.shape), *[picture.channels] * (not picture.flat)
                if not i and isinstance(self.size, tuple):
                    batch = np.empty((len(images), *shape), picture.dtype)
                fits = batch.shape[1:] == shape and batch.dtype == picture.dtype
                results.append(out := batch[i] if fits else np.empty(shape, picture.dtype))
                in_batch += fits
                picture.draw(crop, out[..., None] if picture.flat else out)
            except ValueError as error:
                path = image.get("path") if isinstance(image, dict) else image
                if isinstance(path, str | os.PathLike):
                    raise ValueError(
                        f"{without_secrets(os.fspath(path))}: {error}"
                    ) from error.__cause__
                raise
        return batch if in_batch == len(images) else Column(results)
