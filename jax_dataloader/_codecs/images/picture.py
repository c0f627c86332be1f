"""An image whose size is known before it is decoded, and how a crop of it is drawn."""

from __future__ import annotations

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._codecs.images.geometry import Box, Crop
from jax_dataloader._codecs.images.resample import bicubic, mirror, nearest, resample

MOST_PIXELS = 2**28
# By EXIF orientation: whether the stored image is transposed, and then flipped down and across.
TURNS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def check_pixels(height: int, width: int) -> tuple[int, int]:
    if height * width > MOST_PIXELS:
        raise ValueError(f"an image of {height:,} x {width:,} has over {MOST_PIXELS:,} pixels.")
    return height, width


def reduction_for(shrink: float) -> int:
    "The largest of the JPEG scales that libjpeg-turbo has vectorised, up to `shrink`."
    return next((each for each in (8, 4, 2) if shrink >= each), 1)


class Picture:
    "Pixels in memory, with a channel axis."

    orientation = 1
    flat = False  # the result has no channel axis
    fresh = False  # its pixels were decoded just now, so they need no copy
    of_ids = False  # its values are a palette's indices, which can't be averaged

    def __init__(self, pixels: Array) -> None:
        self.array = pixels
        self.stored: tuple[int, int] = pixels.shape[:2]
        self.channels = pixels.shape[2]
        self.dtype = pixels.dtype

    @property
    def shape(self) -> tuple[int, int]:
        "The height and width when it is upright."
        return self.stored[::-1] if self.orientation in (5, 6, 7, 8) else self.stored

    def pixels(self, box: Box, shrink: float) -> tuple[Array, Box]:
        "Pixels that cover a box of the stored image, at most so much smaller; and the box in those."
        return self.array, box

    def _draw_stored(self, box: Box, out: Array, interpolation: str) -> None:
        if self.of_ids or interpolation == "nearest":
            nearest(*self.pixels(box, 1), out)
        elif interpolation == "bicubic":
            bicubic(*self.pixels(box, 1), out)
        else:
            shrink = min((box.bottom - box.top) / len(out), (box.right - box.left) / out.shape[1])
            resample(*self.pixels(box, shrink), out)

    def _draw_upright(self, box: Box, out: Array, interpolation: str) -> None:
        if self.orientation not in TURNS:
            return self._draw_stored(box, out, interpolation)
        transposed, down, across = TURNS[self.orientation]
        top, left, bottom, right = box
        height, width = self.shape
        if down:
            top, bottom = height - bottom, height - top
            out = out[::-1]
        if across:
            left, right = width - right, width - left
            out = out[:, ::-1]
        box = Box(top, left, bottom, right)
        if transposed:
            box = Box(left, top, right, bottom)
            out = out.swapaxes(0, 1)
        stored = np.empty(out.shape, out.dtype)
        self._draw_stored(box, stored, interpolation)
        out[...] = stored

    def draw(self, crop: Crop, out: Array, interpolation: str, fill: float = 0) -> None:
        "Fill `out`, which is contiguous and has a channel axis."
        part = out
        if crop.place:
            out[...] = fill
            part = out[crop.place]
        if part.size:
            self._draw_upright(crop.box, part, interpolation)
        if crop.flip:
            mirror(out)


def of_array(pixels: Array, flat: bool) -> Picture:
    "`pixels` may lack the channel axis."
    picture = Picture(pixels if pixels.ndim == 3 else pixels[..., None])
    picture.flat = flat
    return picture
