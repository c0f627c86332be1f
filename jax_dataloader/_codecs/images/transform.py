"""What all image transforms share: from a column of images to a batch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array, check_choice, check_flag, check_int
from jax_dataloader._codecs.images.decode import check_layout, open_picture
from jax_dataloader._codecs.images.geometry import Crop, whole_image
from jax_dataloader._codecs.images.picture import Picture, check_pixels
from jax_dataloader._codecs.images.resample import opencv
from jax_dataloader._codecs.media import MediaTransform, naming_path
from jax_dataloader._columns.columns import Column, unstack
from jax_dataloader._columns.tree import is_list, is_numbers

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


def check_share(name: str, value: Any) -> float:
    "A probability, or a part of a length."
    if isinstance(value, bool) or not isinstance(value, int | float | np.number):
        raise TypeError(f"{name} must be a number from 0 to 1, but got {value!r}.")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, but got {value!r}.")
    return float(value)


class Placed(NamedTuple):
    "What was done to one image."

    shape: tuple[int, int]  # when upright
    crop: Crop
    turned: bool = False  # by its EXIF


def is_clip(value: Any) -> bool:
    "A list of images, or an array of frames."
    if is_list(value):
        return not value or not is_numbers(value) or np.ndim(value) == 4
    return getattr(value, "ndim", 0) == 4


class ImageTransform(MediaTransform):
    "A subclass says which crop to take."

    size: Size | None = None

    def __init__(self, mode: str | None, exif: bool, interpolation: str = "bilinear") -> None:
        if mode not in ("RGB", "L", None):
            raise ValueError(f"mode must be one of ('RGB', 'L', None), but got {mode!r}.")
        self.mode = mode
        self.exif = check_flag("exif", exif)
        self.interpolation = check_choice(
            "interpolation", interpolation, ("bilinear", "bicubic", "nearest")
        )
        opencv()  # a missing extra shows now

    def crop(self, height: int, width: int, draws: list[float]) -> Crop:
        raise NotImplementedError

    def batch(self, images: Array, draws: Array) -> Array | None:
        "The result for stacked images with a channel axis, if one call can give it."
        return None

    def retouch(self, image: Array, draws: list[float]) -> None:
        "Change the pixels of a finished crop, which has a channel axis, in place."

    def of_frames(
        self, frames: Iterable[Any], draws: Array, placed: list[Placed] | None = None
    ) -> Array:
        "One draw serves all frames, which may be `Picture`s already."
        frames = list(frames)
        if not frames:
            raise ValueError("the clip has no frames.")
        each: list[Placed] = []
        clip = self.column(Column(frames), np.tile(draws, (len(frames), 1)), each)
        if len(shapes := {one.shape for one in each}) > 1:
            raise ValueError(f"the frames of a clip must have one size, but have {sorted(shapes)}.")
        if placed is not None:
            placed.append(each[0])
        return np.stack(clip.values) if isinstance(clip, Column) else clip

    def column(
        self, values: Any, draws: Array, placed: list[Placed] | None = None
    ) -> Array | Column:
        "What is done to each image is added to `placed`."
        if isinstance(values, np.ndarray) and len(values) and values.ndim < 5 and placed is None:
            check_layout(values.shape[1:], values.dtype)
            flat = values.ndim == 3
            if (done := self.batch(values[..., None] if flat else values, draws)) is not None:
                return done[..., 0] if flat else done
        batch = _Batch(len(draws), fixed=isinstance(self.size, tuple))
        for image, numbers in zip(unstack(values), draws):
            try:
                if is_clip(image):
                    batch.add(self.of_frames(image, numbers, placed))
                else:
                    self._add(image, numbers.tolist(), batch, placed)
            except ValueError as error:
                raise naming_path(error, image)  # noqa: B904
        return batch.result()

    def _add(
        self, image: object, draws: list[float], batch: _Batch, placed: list[Placed] | None
    ) -> None:
        picture = image if isinstance(image, Picture) else open_picture(image, self.mode, self.exif)
        crop = self.crop(*picture.shape, draws)
        if placed is not None:
            placed.append(Placed(picture.shape, crop, picture.orientation != 1))
        if picture.fresh and self.size is None:  # the whole image is wanted
            self.retouch(picture.array, draws)
            batch.add(picture.array[..., 0] if picture.flat else picture.array)
            return
        shape: tuple[int, ...] = check_pixels(*crop.shape)
        out = batch.room(shape if picture.flat else (*shape, picture.channels), picture.dtype)
        pixels = out[..., None] if picture.flat else out
        picture.draw(crop, pixels, self.interpolation)
        self.retouch(pixels, draws)


class _Batch:
    "Images of a `fixed` size are drawn straight into one array, as long as they are alike."

    def __init__(self, count: int, fixed: bool) -> None:
        self.count = count
        self.fixed = fixed
        self.array = np.empty(0)
        self.in_array = 0
        self.images: list[Array] = []

    def add(self, image: Array) -> None:
        self.images.append(image)

    def room(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        "For the next image."
        if self.fixed and not self.images:
            self.array = np.empty((self.count, *shape), dtype)
        if self.array.shape[1:] == shape and self.array.dtype == dtype:
            self.in_array += 1
            self.add(self.array[len(self.images)])
        else:
            self.add(np.empty(shape, dtype))
        return self.images[-1]

    def result(self) -> Array | Column:
        return self.array if self.in_array == self.count else Column(self.images)


class WholeFrame(ImageTransform):
    "For frames that get no crop."

    def crop(self, height: int, width: int, draws: list[float]) -> Crop:
        return whole_image(height, width, (height, width))


def check_crop(crop: object) -> ImageTransform:
    "The transform for a video's frames, which are always decoded to RGB and turned upright."
    if crop is None:
        return WholeFrame("RGB", True)
    if not isinstance(crop, ImageTransform) or (crop.mode, crop.exif) != ("RGB", True):
        raise TypeError(
            f"crop must be a transform of jdl.vision, without mode or exif, but got {crop!r:.60}."
        )
    return crop
