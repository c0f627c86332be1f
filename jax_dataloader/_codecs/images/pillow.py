"""Any image that Pillow knows, in RGB, in grey, or with its stored values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._codecs.images import tiff
from jax_dataloader._codecs.images.geometry import Box
from jax_dataloader._codecs.images.picture import Picture, check_pixels, of_array, reduction_for

_ORIENTATION, _BITS_PER_SAMPLE, _SAMPLE_FORMAT = 274, 258, 339  # tags of EXIF and TIFF
_WITH_ALPHA = ("RGBA", "LA", "PA", "RGBa", "La")


def pillow() -> Any:
    return require("PIL.Image", "vision")


@contextmanager
def as_damage() -> Iterator[None]:
    "Pillow's decoders raise errors of many types."
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "UnidentifiedImageError":
            raise ValueError("it is not an image of a known format.") from None
        if "truncated" in str(error).lower():
            raise ValueError("the image is cut short.") from error
        raise ValueError(f"the image can't be decoded: {error}") from error


def orientation_of(image: Any) -> int:
    "From EXIF, XMP or a PNG's text. Upright, if that is damaged."
    with suppress(Exception):
        return int(image.getexif().get(_ORIENTATION, 1))
    return 1


def undoing(orientation: int) -> int:
    "Only the orientations 6 and 8 don't undo themselves."
    return {6: 8, 8: 6}.get(orientation, orientation)


def _declared_maximum(image: Any) -> int | None:
    "The white of a file that Pillow scales to another depth. It must not be loaded yet."
    for decoder, _, _, arguments in getattr(image, "tile", None) or ():
        if decoder in ("ppm", "ppm_plain") and isinstance(arguments, tuple):
            return cast("int | None", arguments[-1])
        raw_mode = arguments[0] if isinstance(arguments, tuple) else arguments
        if str(raw_mode).startswith(("L;2", "L;4")):
            return int(2 ** int(raw_mode[2]) - 1)
    return None


def _is_deep_grey(image: Any) -> bool:
    return bool(
        image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG"))
    )


def _signed_bits(image: Any) -> int | None:
    "The depth of a TIFF of signed integers. Pillow widens 16 bits, and takes 8 for unsigned."
    tags = getattr(image, "tag_v2", {})
    return int(max(tags[_BITS_PER_SAMPLE])) if 2 in tags.get(_SAMPLE_FORMAT, ()) else None


def colour_depth(image: Any) -> int:
    "The bits of each colour in a file that isn't loaded yet; 0 if it isn't RGB."
    if image.mode not in ("RGB", "RGBA"):
        return 0
    if maximum := _declared_maximum(image):
        return maximum.bit_length()
    return int(max(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (8,))))


def _stored_values(image: Any, maximum: int | None) -> Array:
    "What the file holds: a palette's indices, 16 or 32 bits, floats and alpha."
    with as_damage():
        pixels = np.array(image)
    if _signed_bits(image) == 8:
        return pixels.view(np.int8)
    if image.mode == "I" and hasattr(image, "tag_v2") and not _signed_bits(image):
        return pixels.view(np.uint32)
    deep = _is_deep_grey(image)
    if maximum:
        pixels = np.round(pixels * (maximum / (65535 if deep else 255)))
    if deep:
        return pixels.astype(np.uint16, copy=False)
    return pixels.astype(np.uint8) if maximum or pixels.dtype == bool else pixels


def check_uses_16_bits(pixels: Array) -> None:
    if 0 < pixels.max() < 2**12:
        raise ValueError(
            "it uses only the lowest 12 of its 16 bits, so it would come out black. Pass mode=None "
            "for its stored values."
        )


def _to_eight_bits(image: Any) -> Any:
    "A deep grey image, scaled from the depth that its file declares."
    depth = max(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,)))
    with as_damage():
        pixels = np.asarray(image)
    if depth == 16:
        check_uses_16_bits(pixels)
    grey = (pixels >> (depth - 8)).astype(np.uint8)
    if "transparency" in image.info:
        grey[pixels == image.info["transparency"]] = 255
    return pillow().fromarray(grey)


def _has_colours(image: Any) -> bool:
    "Whether a palette image uses an entry that isn't grey."
    palette = np.array(image.getpalette("RGB") or [], np.uint8).reshape(-1, 3)
    used = palette[np.array(image.histogram()[: len(palette)]) > 0]
    return bool((used != used[:, :1]).any())


def _on_white(image: Any) -> Any:
    if image.mode == "La":
        image = image.convert("LA")
    white = pillow().new("RGBA", image.size, "white")
    return pillow().alpha_composite(white, image.convert("RGBA"))


def converted(image: Any, mode: str) -> Array:
    "The pixels in `mode`, as uint8."
    if bits := _signed_bits(image):
        raise ValueError(
            f"the image has signed values of {bits} bits, which have no black and white. Pass "
            "mode=None for its stored values."
        )
    if _is_deep_grey(image):
        image = _to_eight_bits(image)
    elif image.mode in ("I", "F"):
        raise ValueError(
            "the image has 32 bits for each pixel. Pass mode=None for its stored values."
        )
    with as_damage():
        image.load()
    if mode == "L" and image.mode in ("P", "PA") and _has_colours(image):
        raise ValueError(
            "it has a coloured palette, so it may be a mask or a picture. Pass mode=None for a "
            "mask's indices. For a picture in grey, first map the field with "
            "lambda data: PIL.Image.open(io.BytesIO(data)).convert('RGBA')."
        )
    with as_damage():
        if image.mode in _WITH_ALPHA or "transparency" in image.info or _palette_has_alpha(image):
            image = _on_white(image)
        if image.mode in ("LAB", "HSV"):  # these convert only to RGB
            image = image.convert("RGB")
        return np.asarray(image.convert(mode))


def _palette_has_alpha(image: Any) -> bool:
    return bool(image.mode == "P" and image.palette.mode == "RGBA")


class _Converted(Picture):
    "It is decoded when it is drawn; at a reduced scale, if the image is our `own`."

    dtype = np.dtype(np.uint8)

    def __init__(self, image: Any, own: bool, mode: str) -> None:
        self.image = image
        self.own = own
        self.mode = mode
        self.channels = len(mode)
        self.stored = image.height, image.width

    def pixels(self, box: Box, shrink: float) -> tuple[Array, Box]:
        height, width = self.stored
        reduction = reduction_for(shrink)
        if self.own and reduction > 1:
            with as_damage():
                draft = self.image.draft(None, (width // reduction, height // reduction))
            if draft:
                box = box.moved(0, 0, draft[1][2] / width)
        pixels = converted(self.image, self.mode)
        return pixels.reshape(*pixels.shape[:2], -1), box


def from_pillow(image: Any, own: bool, mode: str | None, exif: bool) -> Picture:
    "An image that is not our `own` is the user's, and is left as it is."
    check_pixels(image.height, image.width)
    if hasattr(image, "tag_v2"):
        tiff.check_tags(image.tag_v2, mode)
    maximum = _declared_maximum(image)  # the search for an orientation may load the image
    orientation = orientation_of(image) if exif else 1
    if image.format == "TIFF":  # Pillow turns these as it loads them
        undone = orientation_of(image)
        with as_damage():
            image.load()
        orientation = 1 if exif else undoing(undone)
    picture: Picture
    if mode is None:
        pixels = _stored_values(image, maximum)
        picture = of_array(pixels, flat=pixels.ndim == 2)
        picture.of_ids = image.mode in ("P", "PA", "1")
    else:
        picture = _Converted(image, own, mode)
    picture.orientation = orientation
    return picture
