"""Antialiased resizing from OpenCV's vectorised kernels, none of which holds the GIL.

A triangle filter as wide as the shrinking is slow. This is close to it: halve while the image is
twice too large, blur with three taps for what is left, and interpolate linearly.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._codecs.images.geometry import Box

_NATIVE = frozenset(map(np.dtype, ["uint8", "uint16", "int16", "float32", "float64"]))


@cache
def opencv() -> Any:
    return require("cv2", "vision")


def _taps(factor: float, halved: bool) -> Array:
    "A blur that, with the interpolation, spreads a pixel as far as a triangle filter would."
    side = min(0.25, max(0.0, (factor**2 - 1) / 10.5) + 0.03 * halved)
    return np.array([side, 1 - 2 * side, side], np.float32)


def nearest(image: Array, box: Box, out: Array) -> None:
    "As `resample`, giving each pixel of `out` the value of the one under its centre."

    def under_centres(start: float, stop: float, count: int) -> Array:
        return (start + (np.arange(count) + 0.5) * ((stop - start) / count)).astype(np.intp)

    rows = under_centres(box.top, box.bottom, out.shape[0])
    columns = under_centres(box.left, box.right, out.shape[1])
    out[...] = image.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def bicubic(image: Array, box: Box, out: Array) -> None:
    "As `resample`, by Pillow itself, whose filter the checkpoints of CLIP and ViT have seen."
    pillow = require("PIL.Image", "vision")
    top, left, bottom, right = box
    within = left, top, min(right, image.shape[1]), min(bottom, image.shape[0])

    def resized(pixels: Array) -> Array:
        return np.asarray(pillow.fromarray(pixels).resize(out.shape[1::-1], pillow.BICUBIC, within))

    if image.dtype == np.uint8 and image.shape[2] == 3:
        out[...] = resized(image)
        return
    for channel in range(image.shape[2]):
        plane = resized(image[..., channel].astype(np.float32))
        if out.dtype.kind in "iu":
            plane = plane.round().clip(np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
        out[..., channel] = plane > 0.5 if out.dtype == bool else plane


def resample(image: Array, box: Box, out: Array) -> None:
    "Resize a box of `image` into `out`. Both have a channel axis."
    y0, x0, y1, x1 = edges = box.pixels(*image.shape[:2])
    image = image[y0:y1, x0:x1]
    exact = edges == box
    if exact and image.shape == out.shape:
        out[...] = image
        return
    box = box.moved(-y0, -x0)
    if image.shape[2] > 4:  # OpenCV's kernels have limits on the channels
        for first in range(0, image.shape[2], 4):
            some = np.ascontiguousarray(image[..., first : first + 4])
            part = np.empty((*out.shape[:2], some.shape[2]), out.dtype)
            resample(some, box, part)
            out[..., first : first + 4] = part
    elif image.dtype not in _NATIVE:
        wide = np.empty(out.shape)
        resample(image.astype(float), box, wide)
        out[...] = wide.round() if out.dtype.kind in "biu" else wide
    else:
        _with_opencv(image, box, out, exact)


def _with_opencv(image: Array, box: Box, out: Array, exact: bool) -> None:
    "`image` has just the pixels that the box touches. The box is `exact` if it is all of them."
    cv2 = opencv()
    rows, columns = out.shape[:2]
    top = box.top
    left = box.left
    down = (box.bottom - box.top) / rows
    across = (box.right - box.left) / columns
    halved = False
    while down >= 2 or across >= 2:
        fy = 0.5 if down >= 2 else 1
        fx = 0.5 if across >= 2 else 1
        image = cv2.resize(image, None, None, fx, fy, cv2.INTER_AREA)
        top = top * fy
        down = down * fy
        left = left * fx
        across = across * fx
        exact = False
        halved = True
    if min(down, across) > 1.7:  # the taps are about 1, 2, 1, for which there is a quicker kernel
        image = cv2.GaussianBlur(image, (3, 3), 0, borderType=cv2.BORDER_REPLICATE)
    elif halved or max(down, across) > 1.2:  # below that, the interpolation blurs enough
        taps = _taps(across, halved), _taps(down, halved)
        image = cv2.sepFilter2D(image, -1, *taps, borderType=cv2.BORDER_REPLICATE)
    if exact:
        result = cv2.resize(image, (columns, rows), out)
    else:
        matrix = np.array([[across, 0, left + across / 2 - 0.5], [0, down, top + down / 2 - 0.5]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        result = cv2.warpAffine(image, matrix, (columns, rows), out, flags, cv2.BORDER_REPLICATE)
    if result is not out:
        out[...] = result.reshape(out.shape)


def mirror(image: Array) -> None:
    "Flip a contiguous image left to right, in place. NumPy takes fifty times as long."
    if image.dtype in _NATIVE and image.shape[2] <= 4:
        opencv().flip(image, 1, image)
    else:
        image[...] = image[:, ::-1]


def cut_windows(images: Array, tops: Array, lefts: Array, shape: tuple[int, int]) -> Array:
    "One window of each image of a batch, in one gather. Outside the images it has zeros."
    count, height, width, channels = images.shape
    above = max(0, -int(tops.min()))
    before = max(0, -int(lefts.min()))
    rows = max(height, int(tops.max()) + shape[0])
    columns = max(width, int(lefts.max()) + shape[1])
    if (above + rows, before + columns) != (height, width):
        padded = np.zeros((count, above + rows, before + columns, channels), images.dtype)
        padded[:, above : above + height, before : before + width] = images
        images = padded
    lines = images.reshape(count, above + rows, -1)
    windows = np.lib.stride_tricks.sliding_window_view(
        lines, (shape[0], shape[1] * channels), (1, 2)
    )
    cut: Array = windows[np.arange(count), tops + above, (lefts + before) * channels]
    return np.ascontiguousarray(cut).reshape(count, *shape, channels)
