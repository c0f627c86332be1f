"""The operations of `RandAugment` and `ColorJitter`, as Pillow defines them, without the GIL.

Each takes uint8 pixels, of (height, width, 3) or else of (height, width), and leaves them as they
are. Its result is new, or is the same array if nothing changes.
"""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._codecs.images.resample import opencv

_LEVELS = np.arange(256)
_ROUND_DOWN = -0.499  # added to a value, since OpenCV rounds to the nearest and Pillow down
_LUMINANCE = np.array([0.299, 0.587, 0.114])


def _channels(image: Array) -> int:
    return 3 if image.ndim == 3 else 1


def _looked_up(image: Array, table: Array) -> Array:
    "`table` has 256 values, or a row of them for each channel."
    entries = np.ascontiguousarray(table.T, np.uint8).reshape(256, 1, -1)
    return cast(Array, opencv().LUT(image, entries))


def _mixed(image: Array, weights: Array, offsets: Array) -> Array:
    "Each pixel's channels times a matrix, plus an offset for each."
    return cast(Array, opencv().transform(image, np.column_stack([weights, offsets + _ROUND_DOWN])))


def _luminance(image: Array) -> Array:
    cv2 = opencv()
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image


def grey(image: Array) -> Array:
    "With as many channels as before."
    cv2 = opencv()
    return cv2.cvtColor(_luminance(image), cv2.COLOR_GRAY2RGB) if image.ndim == 3 else image


def _scaled_from(level: float, image: Array, factor: float) -> Array:
    offset = level * (1 - factor) + _ROUND_DOWN
    return cast(Array, opencv().addWeighted(image, factor, image, 0, offset))


def brightness(image: Array, factor: float) -> Array:
    return _scaled_from(0, image, factor)


def contrast(image: Array, factor: float) -> Array:
    mean = opencv().mean(_luminance(image))[0]
    return _scaled_from(int(mean + 0.5), image, factor)


def saturation(image: Array, factor: float) -> Array:
    if image.ndim == 2:
        return image
    return _mixed(image, factor * np.eye(3) + (1 - factor) * _LUMINANCE, np.zeros(3))


def hue(image: Array, turns: float) -> Array:
    if image.ndim == 2:
        return image
    cv2 = opencv()
    # OpenCV rounds a hue to 256ths of a turn. It reads 255ths back, to which Pillow rounds down.
    hues = (_LEVELS * 255 // 256 + int(turns * 255)) % 256
    shifted = _looked_up(
        cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL), np.array([hues, _LEVELS, _LEVELS])
    )
    return cast(Array, cv2.cvtColor(shifted, cv2.COLOR_HSV2RGB_FULL))


def sharpness(image: Array, factor: float) -> Array:
    "Away from a smoothed image, where a pixel weighs 5 and each neighbour 1. The edges stay."
    cv2 = opencv()
    of_mean = (1 - factor) * 9 / 13  # that of the nine pixels is quicker than a general filter
    result: Array = cv2.addWeighted(
        image, 1 - of_mean, cv2.blur(image, (3, 3)), of_mean, _ROUND_DOWN
    )
    for edge in (0, -1):
        result[edge] = image[edge]
        result[:, edge] = image[:, edge]
    return result


def posterize(image: Array, bits: int) -> Array:
    return image & np.uint8(256 - 2 ** (8 - bits))


def solarize(image: Array, threshold: float) -> Array:
    "Invert the values from `threshold` up."
    cv2 = opencv()
    _, flips = cv2.threshold(image, math.ceil(threshold) - 1, 255, cv2.THRESH_BINARY)
    return cast(Array, image ^ flips)


def autocontrast(image: Array) -> Array:
    "Stretch each channel from its least value to its greatest."
    lines = image.reshape(len(image), -1)  # NumPy is quick only along a long axis
    lows = lines.min(0).reshape(-1, _channels(image)).min(0)
    highs = lines.max(0).reshape(-1, _channels(image)).max(0)
    varies = highs > lows
    scales = 255 / np.where(varies, highs - lows, 255)
    return _mixed(image, np.diag(scales), -scales * lows * varies)


def _flattening(counts: Array) -> Array:
    "The table that spreads a histogram evenly."
    below = counts.cumsum() - counts
    step = below[np.flatnonzero(counts)[-1]] // 255
    return np.minimum((below + step // 2) // step, 255) if step else _LEVELS


def equalize(image: Array) -> Array:
    tables = []
    for channel in range(_channels(image)):
        counts = opencv().calcHist([image], [channel], None, [256], [0, 256])
        tables.append(_flattening(counts.ravel().astype(np.int64)))
    return _looked_up(image, np.array(tables))


def _warped(image: Array, matrix: list[list[float]]) -> Array:
    """Each pixel takes the value of the one where `matrix` sends its centre, or else zero. The
    image's corner is the origin."""
    cv2 = opencv()
    # Pillow counts in 65,536ths, which decides for a centre that lands on an edge.
    rows = [(x, y, shift + (x + y - 1) / 2) for x, y, shift in matrix]
    exact = np.round(np.array(rows) * 2**16) / 2**16 + [0, 0, 2**-17]
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return cast(Array, cv2.warpAffine(image, exact, image.shape[1::-1], flags=flags))


def shear_x(image: Array, slope: float) -> Array:
    "About the top edge."
    return _warped(image, [[1, slope, 0], [0, 1, 0]])


def shear_y(image: Array, slope: float) -> Array:
    "About the left edge."
    return _warped(image, [[1, 0, 0], [slope, 1, 0]])


def rotate(image: Array, degrees: float) -> Array:
    "Counterclockwise, about the centre."
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    x = image.shape[1] / 2
    y = image.shape[0] / 2
    return _warped(image, [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]])


def translate(image: Array, down: int, across: int) -> Array:
    "By less than the image's size. Zeros come in."
    height, width = image.shape[:2]
    result = np.zeros(image.shape, image.dtype)
    result[_overlap(height, down), _overlap(width, across)] = image[
        _overlap(height, -down), _overlap(width, -across)
    ]
    return result


def _overlap(length: int, shift: int) -> slice:
    return slice(max(shift, 0), length + min(shift, 0))
