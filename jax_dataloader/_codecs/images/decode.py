"""From anything that a transform takes to a `Picture`, by the quickest decoder that is right for it.

Plain JPEGs go to TurboJPEG, which can decode just a region, and plain PNGs to OpenCV. Pillow takes
all others, and has the last word on any file that those two complain of.
"""

from __future__ import annotations

import io
import math
import struct
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np

from jax_dataloader._base.checks import Array, is_a
from jax_dataloader._base.failures import Misuse
from jax_dataloader._codecs.encoded import Local, Unread
from jax_dataloader._codecs.images import tiff
from jax_dataloader._codecs.images.geometry import Box
from jax_dataloader._codecs.images.picture import Picture, check_pixels, of_array, reduction_for
from jax_dataloader._codecs.images.pillow import (
    as_damage,
    check_uses_16_bits,
    colour_depth,
    from_pillow,
    orientation_of,
    pillow,
    undoing,
)
from jax_dataloader._codecs.images.resample import opencv
from jax_dataloader._codecs.images.turbo import Decompressor
from jax_dataloader._codecs.media import encoded_bytes, refuse_row
from jax_dataloader._columns.tree import is_array_like, is_list, to_numpy

_PNG = b"\x89PNG\r\n\x1a\n"
_GREY, _COLOUR, _PALETTE = 0, 2, 3  # PNG's colour types without alpha
# Where OpenCV puts the stored channels, by PNG's colour type and by Pillow's mode.
_RGB, _RGBA = [2, 1, 0], [2, 1, 0, 3]
_PNG_CHANNELS = {_COLOUR: _RGB, 4: [0, 3], 6: _RGBA}
_CHANNELS = {"RGB": _RGB, "RGBA": _RGBA}
# Chunks with an orientation, transparency or an animation.
_FOR_PILLOW = frozenset({b"eXIf", b"tEXt", b"zTXt", b"iTXt", b"tRNS", b"acTL"})
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_MP4_BRANDS = (b"ftypisom", b"ftypmp41", b"ftypmp42", b"ftypqt  ")
_MATROSKA = b"\x1aE\xdf\xa3"
_NO_IMAGE = (
    "it is a video or a recording, and no image. For a video, give the transform to a clip, as in "
    "jdl.video.CenterClip(16, crop=transform)."
)


def _open_with_pillow(data: bytes) -> Any:
    open_image = pillow().open
    with as_damage():
        return open_image(io.BytesIO(data))


class _Jpeg(Picture):
    "Only the region that is asked for is decoded."

    dtype = np.dtype(np.uint8)

    def __init__(
        self, data: bytes, turbo: Decompressor, shape: tuple[int, int], channels: int
    ) -> None:
        self.data = data
        self.turbo = turbo
        self.stored = shape
        self.channels = channels

    def pixels(self, box: Box, shrink: float) -> tuple[Array, Box]:
        reduction = reduction_for(shrink)
        reduced = box.moved(0, 0, 1 / reduction)
        height, width = (math.ceil(length / reduction) for length in self.stored)
        top, left, bottom, right = reduced.pixels(height, width)
        # Colours are interpolated from their neighbours, so the region's own edges would be off.
        edges = top, max(left - 1, 0), bottom, min(right + 2, width)
        if region := self.turbo.region(self.data, reduction, edges, self.channels):
            pixels, left = region
            return pixels, reduced.moved(-top, -left)
        mode = "RGB" if self.channels == 3 else "L"
        return from_pillow(_open_with_pillow(self.data), True, mode, False).pixels(box, shrink)


class _JpegMarkers(NamedTuple):
    ends: bool  # a decoder that stops after the crop wouldn't see that the file is cut short
    may_be_turned: bool
    by_blocks: bool  # it is not lossless, so a region of it can be decoded


def _jpeg_markers(data: bytes) -> _JpegMarkers:
    at = 2
    may_be_turned = by_blocks = False
    while (at := data.find(b"\xff", at)) >= 0 and at + 4 <= len(data):
        marker = data[at + 1]
        length = data[at + 2] << 8 | data[at + 3]
        if marker == 0xDA:  # the scan, within which the end's marker can't occur
            return _JpegMarkers(data.rfind(b"\xff\xd9", at) >= 0, may_be_turned, by_blocks)
        if marker in (0xC0, 0xC1, 0xC2, 0xC9, 0xCA) and at + 9 <= len(data):
            check_pixels(*struct.unpack_from(">HH", data, at + 5))
            by_blocks = True
        elif marker == 0xE1:
            may_be_turned |= data.startswith((b"Exif", _XMP), at + 4)
        at += 1 if marker in (0, 0xFF) else 2 + length
    raise ValueError("the JPEG is cut short.")


def _from_jpeg(data: bytes, mode: str | None, exif: bool) -> Picture | None:
    markers = _jpeg_markers(data)
    turbo = Decompressor.current()
    if not (turbo and markers.ends and markers.by_blocks and (shape := turbo.header(data))):
        return None
    grey = mode == "L" if mode else turbo.is_grey
    picture = _Jpeg(data, turbo, check_pixels(*shape), 1 if grey else 3)
    picture.flat = grey and mode is None
    if exif and markers.may_be_turned:
        with suppress(ValueError):
            picture.orientation = orientation_of(_open_with_pillow(data))
    return picture


def _png_chunks(data: bytes) -> list[tuple[bytes, slice]]:
    "The name and the bytes of each chunk, up to the last or to where the file is cut."
    at = len(_PNG)
    chunks: list[tuple[bytes, slice]] = []
    while at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        chunks.append((name, slice(at, at + 12 + length)))
        at += 12 + length
        if name == b"IEND":
            break
    return chunks


def _with_opencv(data: bytes, flags: int) -> Array | None:
    return cast("Array | None", opencv().imdecode(np.frombuffer(data, np.uint8), flags))


def _deep_colours(data: bytes, channels: list[int]) -> Picture:
    "Colours of 16 bits, of which Pillow would keep 8."
    if (pixels := _with_opencv(data, opencv().IMREAD_UNCHANGED)) is None:
        raise ValueError("the image can't be decoded.")
    return Picture(pixels[..., channels])


def _check_not_black(data: bytes, brightest: int) -> None:
    "Of 16-bit colours. They are decoded again only if `brightest`, of any 8-bit channel, is dark."
    if brightest < 2**4:
        check_uses_16_bits(_deep_colours(data, _RGB).array)


def _brightest_red(image: Any) -> int:
    with as_damage():
        return int(image.getchannel(0).getextrema()[1])


def _is_plain_png(kind: int, depth: int, mode: str | None) -> bool:
    "Whether OpenCV gives what Pillow would."
    if mode is None:
        return depth == 8 and kind in (_GREY, _COLOUR)
    if kind == _PALETTE:
        return mode == "RGB"
    return kind == _COLOUR or (kind == _GREY and depth < 16)


def _from_plain_png(data: bytes, kind: int, mode: str | None) -> Picture | None:
    cv2 = opencv()
    flags = cv2.IMREAD_GRAYSCALE if kind == _GREY and mode != "RGB" else cv2.IMREAD_COLOR_RGB
    if (pixels := _with_opencv(data, flags)) is None:
        return None
    if mode == "L" and pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    picture = of_array(pixels, flat=mode is None and pixels.ndim == 2)
    picture.fresh = True
    return picture


def _from_deep_png(data: bytes, kind: int, is_whole: bool, exif: bool) -> Picture:
    if not is_whole:
        raise ValueError("the image is cut short.")
    picture = _deep_colours(data, _PNG_CHANNELS[kind])
    picture.orientation = orientation_of(_open_with_pillow(data)) if exif else 1
    return picture


def _from_png(data: bytes, mode: str | None, exif: bool) -> Picture:
    width, height, depth, kind = struct.unpack_from(">IIBB", data, 16)
    check_pixels(height, width)
    chunks = _png_chunks(data)
    names = [name for name, _ in chunks]
    if b"iCCP" in names:  # no decoder applies a profile, but they warn of some and refuse others
        data = _PNG + b"".join(data[place] for name, place in chunks if name != b"iCCP")

    is_whole = names[-1] == b"IEND"
    is_deep = depth == 16 and kind in _PNG_CHANNELS
    if is_deep and mode is None:
        return _from_deep_png(data, kind, is_whole, exif)
    is_plain = is_whole and _is_plain_png(kind, depth, mode) and _FOR_PILLOW.isdisjoint(names)
    if is_plain and (plain := _from_plain_png(data, kind, mode)):
        if is_deep:
            _check_not_black(data, plain.array.max())
        return plain
    return _from_opened(data, _open_with_pillow(data), 16 if is_deep else 8, mode, exif)


def _from_opened(data: bytes, image: Any, depth: int, mode: str | None, exif: bool) -> Picture:
    "`depth` is that of its colours."
    if mode is None and depth > 8:
        check_pixels(image.height, image.width)
        picture = _deep_colours(data, _CHANNELS[image.mode])
        if not exif:  # OpenCV turns a TIFF whatever it is told
            picture.orientation = undoing(tiff.orientation_in(getattr(image, "tag_v2", {})))
        return picture
    picture = from_pillow(image, True, mode, exif)
    if depth == 16:
        _check_not_black(data, _brightest_red(image))
    return picture


def _open_tiff(data: bytes, mode: str | None) -> Any:
    try:
        image = _open_with_pillow(data)
    except ValueError as error:
        if error.__cause__:  # Pillow knew the layout, and has another complaint
            raise
        raise tiff.unopened(data) from None
    tiff.check_tags(image.tag_v2, mode)
    if image.is_animated:
        with as_damage():
            has_pages = tiff.has_several_pages(data)
        if has_pages:
            raise tiff.refusal("several pages")
    return image


def _from_bytes(data: bytes, mode: str | None, exif: bool) -> Picture:
    if not data:
        raise ValueError("the image has 0 bytes.")
    if data.startswith(_PNG) and len(data) > 26:
        return _from_png(data, mode, exif)
    if data.startswith(b"\xff\xd8") and (picture := _from_jpeg(data, mode, exif)):
        return picture
    if data.startswith(_MP4_BRANDS, 4) or data.startswith(_MATROSKA):
        raise ValueError(_NO_IMAGE)
    image = _open_tiff(data, mode) if data.startswith(tiff.MAGIC) else _open_with_pillow(data)
    return _from_opened(data, image, colour_depth(image), mode, exif)


def check_layout(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    "Refuse an array that is no image."
    if len(shape) not in (2, 3) or 0 in shape or dtype.kind in "OSUTcmM":
        raise ValueError(f"an array of {dtype} and shape {shape} is not height x width x channels.")
    if len(shape) == 3 and shape[0] <= 4 < min(shape[1:]):
        raise ValueError(
            f"an array of shape {shape} has its channels first. Move that axis to the end."
        )


def open_picture(image: object, mode: str | None, exif: bool) -> Picture:
    if (data := encoded_bytes(image)) is not None:
        return _from_bytes(data, mode, exif)
    if is_a(image, "PIL.Image", "Image"):
        return from_pillow(image, False, mode, exif)
    is_segment = isinstance(image, dict) and image.keys() == {"bytes", "start", "end"}
    if is_segment or isinstance(image, Local | Unread):
        raise Misuse(_NO_IMAGE)
    refuse_row(image, "an image")
    if not (is_array_like(image) or is_list(image)):
        raise ValueError(f"{image!r:.60} is not bytes, a path, a PIL image or an array.")
    pixels = to_numpy(image)
    check_layout(pixels.shape, pixels.dtype)
    if mode == "L" and pixels.shape[2:] not in ((), (1,)):
        raise Misuse(
            f"mode='L' can't change the {pixels.shape[2]} channels of an array. Pass it to the "
            "transform that decodes the image, or omit it."
        )
    return of_array(pixels, flat=pixels.ndim == 2)
