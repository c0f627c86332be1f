"""Anything that a transform takes, as a picture whose size is known before it is decoded."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, is_a, require
from jax_dataloader._base.tree import children, is_array_like, is_list, to_numpy
from jax_dataloader._images.geometry import Box, Crop
from jax_dataloader._images.resample import mirror, opencv, resample
from jax_dataloader._images.turbo import Decompressor

MOST_PIXELS = 2**28
_PNG = b"\x89PNG\r\n\x1a\n"
_FOR_PILLOW = frozenset({b"iCCP", b"eXIf", b"acTL"})  # chunks with a profile, EXIF or an animation
_ORIENTATION = 274  # the EXIF tag
# By orientation: whether the stored image is transposed, and then flipped down and across.
_TURNS = {
    2: (0, 0, 1),
    3: (0, 1, 1),
    4: (0, 1, 0),
    5: (1, 0, 0),
    6: (1, 0, 1),
    7: (1, 1, 1),
    8: (1, 1, 0),
}


class Picture:
    "Pixels in memory, with a channel axis."

    orientation = 1
    flat = False  # the user's array had no channel axis
    fresh = False  # its pixels were decoded just now, and are upright

    def __init__(self, pixels: Array) -> None:
        self.array, self.stored = pixels, cast("tuple[int, int]", pixels.shape[:2])
        self.channels, self.dtype = pixels.shape[2], pixels.dtype

    @property
    def shape(self) -> tuple[int, int]:
        "The height and width when it is upright."
        return self.stored[::-1] if self.orientation in (5, 6, 7, 8) else self.stored

    def pixels(self, box: Box, shrink: float) -> tuple[Array, Box]:
        "Pixels that cover a box of the stored image, at most so much smaller; and the box in those."
        return self.array, box

    def _draw_stored(self, box: Box, out: Array) -> None:
        shrink = min((box.bottom - box.top) / len(out), (box.right - box.left) / out.shape[1])
        resample(*self.pixels(box, shrink), out)

    def _draw_upright(self, box: Box, out: Array) -> None:
        if self.orientation not in _TURNS:
            return self._draw_stored(box, out)
        transposed, down, across = _TURNS[self.orientation]
        (top, left, bottom, right), (height, width) = box, self.shape
        top, bottom = (height - bottom, height - top) if down else (top, bottom)
        left, right = (width - right, width - left) if across else (left, right)
        box = Box(left, top, right, bottom) if transposed else Box(top, left, bottom, right)
        view = out[:: -1 if down else 1, :: -1 if across else 1].swapaxes(0, transposed)
        self._draw_stored(box, stored := np.empty(view.shape, out.dtype))
        view[...] = stored

    def draw(self, crop: Crop, out: Array) -> None:
        "Fill `out`, which is contiguous and has a channel axis."
        if crop.place:
            out[...] = 0
        if (part := out[crop.place] if crop.place else out).size:
            self._draw_upright(crop.box, part)
        if crop.flip:
            mirror(out)


def check_pixels(height: int, width: int) -> tuple[int, int]:
    if height * width > MOST_PIXELS:
        raise ValueError(f"an image of {height:,} x {width:,} has over {MOST_PIXELS:,} pixels.")
    return height, width


def _reduction(shrink: float) -> int:
    "The scales that libjpeg-turbo has vectorised."
    return 8 if shrink >= 8 else 4 if shrink >= 4 else 2 if shrink >= 2 else 1


class _Jpeg(Picture):
    "Only the region that is asked for is decoded."

    dtype = np.dtype(np.uint8)

    def __init__(
        self, data: bytes, turbo: Decompressor, shape: tuple[int, int], channels: int
    ) -> None:
        self.data, self.turbo, self.stored, self.channels = data, turbo, shape, channels

    def pixels(self, box: Box, shrink: float) -> tuple[Array, Box]:
        box = box.moved(0, 0, 1 / (reduction := _reduction(shrink)))
        height, width = -(-self.stored[0] // reduction), -(-self.stored[1] // reduction)
        top, left, bottom, right = box.pixels(height, width)
        # Colours are interpolated from their neighbours, so the region's own edges would be off.
        edges = top, max(left - 1, 0), bottom, min(right + 2, width)
        pixels, left = self.turbo.region(self.data, reduction, edges, self.channels)
        return pixels, box.moved(-top, -left)


@contextmanager
def _as_damage() -> Iterator[None]:
    "Pillow's decoders raise errors of many types."
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "UnidentifiedImageError":
            raise ValueError("it is not an image of a known format.") from None
        raise ValueError(f"the image can't be decoded: {error}") from error


class _Pillow(Picture):
    "Any format that Pillow knows. An image that is `own` may be decoded at a reduced scale."

    dtype = np.dtype(np.uint8)

    def __init__(self, image: Any, own: bool, channels: int, exif: bool) -> None:
        self.image, self.own, self.channels = image, own, channels
        self.stored = check_pixels(image.height, image.width)
        if image.mode in ("I", "F"):
            raise ValueError(
                "the image has 32 bits for each pixel. Decode it to an array yourself."
            )
        with _as_damage():
            if image.format == "TIFF":  # Pillow turns these as it loads them
                image.load()
                self.stored = image.height, image.width
            self.orientation = image.getexif().get(_ORIENTATION, 1) if exif else 1

    def pixels(self, box: Box, shrink: float) -> tuple[Array, Box]:
        image, (height, width), reduction = self.image, self.stored, _reduction(shrink)
        with _as_damage():
            smaller = width // reduction, height // reduction
            if self.own and reduction > 1 and (draft := image.draft(None, smaller)):
                box = box.moved(0, 0, draft[1][2] / width)
            if image.mode.startswith("I;16"):  # `convert` would clip it to white
                image = _pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode == "P" and "transparency" in image.info:
                image = image.convert("RGBA")
            pixels = np.asarray(image.convert("RGB" if self.channels == 3 else "L"))
        return pixels.reshape(*pixels.shape[:2], -1), box


def _pillow() -> Any:
    return require("PIL.Image", "vision")


def _check_jpeg(data: bytes) -> bytes:
    "Its EXIF block. A decoder that stops after the crop wouldn't see that the file is cut short."
    at, exif = 2, b""
    while (at := data.find(b"\xff", at)) >= 0 and at + 4 <= len(data):
        marker, length = data[at + 1], data[at + 2] << 8 | data[at + 3]
        if marker == 0xDA:  # the scan, within which the end's marker can't occur
            if data.rfind(b"\xff\xd9", at) >= 0:
                return exif
            break
        if 0xC0 <= marker <= 0xC2 and at + 9 <= len(data):
            check_pixels(*struct.unpack_from(">HH", data, at + 5))
        elif marker == 0xE1 and not exif and data.startswith(b"Exif", at + 4):
            exif = data[at + 4 : at + 2 + length]
        at += 1 if marker in (0, 0xFF) else 2 + length
    raise ValueError("the JPEG is cut short.")


def _orientation(block: bytes) -> int:
    "Upright, if the block is damaged."
    with suppress(Exception):
        (exif := _pillow().Exif()).load(block)
        return int(exif.get(_ORIENTATION, 1))
    return 1


def _png_chunks(data: bytes) -> list[bytes]:
    at, names = 8, list[bytes]()
    while at + 12 <= len(data) and names[-1:] != [b"IEND"]:
        length, name = struct.unpack_from(">I4s", data, at)
        at += 12 + length
        names.append(name)
    return names


def _from_bytes(data: bytes, channels: int, exif: bool) -> Picture:
    if data.startswith(b"\xff\xd8"):
        block, turbo = _check_jpeg(data), Decompressor.current()
        if turbo and (shape := turbo.header(data)):
            picture: Picture = _Jpeg(data, turbo, check_pixels(*shape), channels)
            picture.orientation = _orientation(block) if block and exif else 1
            return picture
    elif data.startswith(_PNG) and len(data) > 24:
        check_pixels(*struct.unpack_from(">II", data, 16)[::-1])
        # OpenCV is quicker, but prints warnings about profiles and about files that are cut short.
        if (chunks := _png_chunks(data))[-1] == b"IEND" and _FOR_PILLOW.isdisjoint(chunks):
            cv2 = opencv()
            if (
                pixels := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
            ) is not None:
                picture = Picture(
                    pixels if channels == 3 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
                )
                picture.fresh = True
                return picture
    elif not data:
        raise ValueError("the image has 0 bytes.")
    pillow = _pillow()
    with _as_damage():
        image = pillow.open(io.BytesIO(data))
    return _Pillow(image, True, channels, exif)


def check_layout(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    "Refuse an array that is no image."
    if len(shape) not in (2, 3) or 0 in shape or dtype.kind in "OSUTcmM":
        raise ValueError(f"an array of {dtype} and shape {shape} is not height x width x channels.")
    if len(shape) == 3 and shape[0] <= 4 < min(shape[1:]):
        raise ValueError(
            f"an array of shape {shape} has its channels first. Move that axis to the end."
        )


def open_picture(image: object, channels: int, exif: bool) -> Picture:
    if isinstance(image, (bytes, bytearray, memoryview)):
        return _from_bytes(bytes(image), channels, exif)
    if isinstance(image, dict) and image.keys() == {"bytes", "path"}:
        return open_picture(image["path" if image["bytes"] is None else "bytes"], channels, exif)
    if isinstance(image, str | os.PathLike):
        opener = require("fsspec", "vision").open if "://" in (path := os.fspath(image)) else open
        with opener(path, "rb") as file:
            return _from_bytes(file.read(), channels, exif)
    if is_a(image, "PIL.Image", "Image"):
        return _Pillow(image, False, channels, exif)
    if (fields := children(image)) is not None:
        raise TypeError(
            f"A transform takes an image, but got a row with the fields {list(fields)}. Name the "
            f"image's field, as in map(transform, field={next(iter(fields), 'image')!r})."
        )
    if not (is_array_like(image) or is_list(image)):
        raise ValueError(f"{image!r:.60} is not bytes, a path, a PIL image or an array.")
    pixels = to_numpy(image)
    check_layout(pixels.shape, pixels.dtype)
    picture = Picture(pixels if pixels.ndim == 3 else pixels[..., None])
    picture.flat = pixels.ndim == 2
    return picture
