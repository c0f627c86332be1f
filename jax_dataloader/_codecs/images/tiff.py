"""Which TIFF files are read: only the layouts that Pillow or OpenCV are known to decode truly.

They open many others, and give scrambled values or fewer bands without a word.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from jax_dataloader._base.checks import require

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE, _WIDTH, _HEIGHT, _BITS, _COMPRESSION, _COLOURS = 254, 256, 257, 258, 259, 262
_ORIENTATION, _BANDS, _PLANAR, _EXTRA, _SAMPLE_FORMAT, _SLICES = 274, 277, 284, 338, 339, 32997
_PREVIEW_OR_MASK = 0b101  # of the subfile's type
_KINDS = {1: "uint", 2: "int", 3: "float"}
_SPACES = {0: "inverted grey", 1: "grey", 2: "RGB", 3: "palette", 5: "CMYK", 6: "YCbCr", 8: "Lab"}
_EXTRAS = {0: "other", 1: "premultiplied alpha"}

_SHALLOW = ("uint1", "uint2", "uint4", "uint8")
_WIDE = ("int16", "int32", "uint32", "float32")
# The types of samples that are read, by the bands: in any mode, only as stored, and only converted.
_ALWAYS = {
    "grey": (*_SHALLOW, "uint12", "uint16", "int8", *_WIDE),
    "grey + alpha": ("uint8",),
    "palette": _SHALLOW,
    "palette + alpha": ("uint8",),
    "RGB": ("uint8", "uint16"),
    "RGB + alpha": ("uint8", "uint16"),
    "CMYK": ("uint8",),
    "YCbCr": ("uint8",),
    "Lab": ("uint8",),
}
_AS_STORED = {"inverted grey": ("uint16", "float32")}
_CONVERTED = {
    "inverted grey": _SHALLOW,
    "RGB + other": ("uint8", "uint16"),
    "RGB + premultiplied alpha": ("uint8", "uint16"),
    "CMYK": ("uint16",),
}
_IN_PLANES = ("grey", "palette", "RGB", "RGB + alpha", "RGB + other", "CMYK")  # of uint8


class Layout(NamedTuple):
    bands: str
    samples: str  # their type
    planar: bool
    compressed: bool
    big_endian: bool

    def is_read(self, mode: str | None) -> bool:
        in_this_mode = _CONVERTED if mode else _AS_STORED
        if self.samples not in _ALWAYS.get(self.bands, ()) + in_this_mode.get(self.bands, ()):
            return False
        if self.planar and self.bands == "grey" and self.samples.endswith("32"):
            return not self.big_endian
        if self.planar:
            return self.samples == "uint8" and self.bands in _IN_PLANES
        if self.compressed:
            return not (self.big_endian and self.samples in _WIDE)
        return self.bands != "YCbCr"

    def __str__(self) -> str:
        words = [f"{self.bands} in {self.samples}"]
        if self.planar:
            words.append("planar")
        if self.big_endian:
            words.append("big-endian")
        words.append("compressed" if self.compressed else "uncompressed")
        return ", ".join(words)


def layout_of(tags: Any) -> Layout:
    space = _SPACES.get(tags.get(_COLOURS, 0), "unknown colours")
    count = tags.get(_BANDS, 1)
    extras = [_EXTRAS.get(each, "alpha") for each in tags.get(_EXTRA, ())]
    if (space, count, extras) == ("RGB", 4, []):
        extras = ["alpha"]
    if len(extras) > 1:
        extras = [f"{len(extras)} more bands"]
    kind = _KINDS.get(max(tags.get(_SAMPLE_FORMAT, (1,))), "other")
    compressed = tags.get(_COMPRESSION, 1) != 1
    # One band has no planes, but Pillow's reader of uncompressed files goes by the tag alone.
    planar = tags.get(_PLANAR) == 2 and (count > 1 or not compressed)
    samples = f"{kind}{max(tags.get(_BITS, (1,)))}"
    return Layout(" + ".join([space, *extras]), samples, planar, compressed, tags.prefix == b"MM")


def orientation_in(tags: Any) -> int:
    return int(tags.get(_ORIENTATION, 1))


def refusal(what: object) -> ValueError:
    return ValueError(
        f"this kind of TIFF isn't read: {what}. Install tifffile, and first map the field with "
        "lambda data: tifffile.imread(io.BytesIO(data)), which gives the axes and colours as they "
        "are stored."
    )


def check_tags(tags: Any, mode: str | None) -> None:
    if not (layout := layout_of(tags)).is_read(mode):
        raise refusal(f"{layout}, with mode={mode!r}")
    if tags.get(_SLICES, 1) != 1:
        raise refusal("a volume")


def _pages(data: bytes) -> Iterator[Any]:
    "The tags of each, as far as they can be found."
    directory = require("PIL.TiffImagePlugin", "vision").ImageFileDirectory_v2
    header = data[: 16 if data[2] == ord("+") else 8]
    file = io.BytesIO(data)
    place = directory(header).next
    seen = set()
    while 0 < place < len(data) and place not in seen:
        seen.add(place)
        tags = directory(header)
        file.seek(place)
        tags.load(file)
        yield tags
        place = tags.next


def has_several_pages(data: bytes) -> bool:
    "Smaller pages are previews, or the levels of a pyramid."
    pages = _pages(data)
    first = next(pages)
    for page in pages:
        is_smaller = all(page.get(side, 0) < first[side] for side in (_WIDTH, _HEIGHT))
        if not (is_smaller or page.get(_SUBFILE, 0) & _PREVIEW_OR_MASK):
            return True
    return False


def unopened(data: bytes) -> ValueError:
    "The error for a TIFF that Pillow can't open."
    with suppress(Exception):  # Pillow raises errors of many types
        tags = next(_pages(data))
        if tags[_WIDTH] and not (layout := layout_of(tags)).is_read(None):
            return refusal(layout)
    return refusal("it is damaged, or has a rare layout or compression")
