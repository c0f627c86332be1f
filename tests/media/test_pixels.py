"""Pixels mean what they meant in the file."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

import jax_dataloader as jdl
from jax_dataloader.vision import CenterCrop, Decode, RandomResizedCrop, Resize
from tests.support import assert_same_tree, whole

IDS = np.uint8([[0, 1], [15, 255]])
DEPTH = np.uint16([[500, 600], [650, 689]])


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return image


def twelve_bit_tiff():
    """White and black, side by side."""
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0\x0c\0\0\0\xff\xf0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)


def png_row(width, depth, kind, row, *more):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, 1, depth, kind, 0, 0, 0)
    chunks = [header, *more, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    framed = [(len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


COLOURS = np.arange(1000, 1012, dtype=np.uint16).reshape(2, 2, 3)
STORED = {
    "palette": (encoded(with_palette(IDS)), IDS),
    "grey": (encoded(IDS), IDS),
    "one bit": (encoded(IDS > 1), np.uint8(IDS > 1)),
    "two bits": (png_row(4, 2, 0, b"\x1b"), np.uint8([[0, 1, 2, 3]])),
    "deep grey and alpha": (png_row(1, 16, 4, b"\1\2\3\4"), np.uint16([[[258, 772]]])),
    "deep colours with a key": (
        png_row(1, 16, 2, b"\0\1\0\2\0\3", b"tRNS" + bytes(6)),
        np.uint16([[[1, 2, 3]]]),
    ),
    "deep colours, PPM": (b"P6 2 2 65535 " + COLOURS.astype(">u2").tobytes(), COLOURS),
    "16 bits": (encoded(DEPTH), DEPTH),
    "16 bits, TIFF": (encoded(DEPTH, "TIFF"), DEPTH),
    "12 bits": (twelve_bit_tiff(), np.uint16([[4095, 0]])),
    "PGM": (b"P5 2 2 1000 " + DEPTH.astype(">u2").tobytes(), DEPTH),
    "PGM of few values": (b"P5 2 1 20 \x01\x0f", np.uint8([[1, 15]])),
    "32 bits": (encoded(np.int32(DEPTH) << 10, "TIFF"), np.int32(DEPTH) << 10),
    "floats": (encoded(np.float32(DEPTH) / 3, "TIFF"), np.float32(DEPTH) / 3),
    "alpha": (encoded(np.dstack([IDS] * 4)), np.dstack([IDS] * 4)),
    "deep colours": (cv2.imencode(".png", COLOURS[..., ::-1])[1].tobytes(), COLOURS),
    "deep colours, TIFF": (cv2.imencode(".tif", COLOURS[..., ::-1])[1].tobytes(), COLOURS),
    "grey JPEG": (encoded(np.full((2, 2), 90, np.uint8), "JPEG"), np.full((2, 2), 90, np.uint8)),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_values(backend, name):
    data, expected = STORED[name]
    for transform in (Decode(None), CenterCrop(expected.shape[:2], mode=None)):
        batch = whole(jdl.as_dataset([data, data]).map(transform), backend)
        assert_same_tree(batch, np.stack([expected] * 2))


def test_a_palettes_indices_are_never_averaged():
    data = encoded(with_palette(IDS.repeat(20, 0).repeat(20, 1)))
    assert_same_tree(Resize(2, mode=None)(data), IDS)
    crop = RandomResizedCrop(33, mode=None)(Image.open(io.BytesIO(data)), np.random.default_rng(0))
    assert set(crop.ravel()) <= set(IDS.ravel())


@pytest.mark.parametrize(
    "name, mode", [("palette", "L"), ("16 bits", "L"), ("32 bits", "RGB"), ("floats", "RGB")]
)
def test_what_a_mode_would_spoil_is_refused(name, mode):
    with pytest.raises(ValueError, match="mode=None"):
        Decode(mode)(STORED[name][0])


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", [name for name in STORED if name.startswith("deep")])
def test_colours_that_would_come_out_black_are_refused(name, mode):
    with pytest.raises(ValueError, match="lowest 12 of its 16 bits.*mode=None"):
        Decode(mode)(STORED[name][0])


def test_deep_colours_without_red_are_not_black():
    blue = np.uint16([[[0, 0, 65535]]])
    files = [cv2.imencode(kind, blue[..., ::-1])[1].tobytes() for kind in (".png", ".tif")]
    for data in [*files, b"P6 1 1 1023 \0\0\0\0\3\xff"]:
        assert Decode()(data).tolist() == [[[0, 0, 255]]]


def test_samples_are_scaled_from_the_declared_depth():
    assert Decode("L")(twelve_bit_tiff()).ravel().tolist() == [255, 0]
    assert Decode("L")(b"P5 2 1 1023 \x03\xff\0\0").ravel().tolist() == [255, 0]
    assert Decode()(encoded(np.uint16([[65535, 0]]))).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_transparent_pixels_lie_on_white(mode):
    ink = np.uint8([[[0, 0, 0, 255], [0, 0, 0, 0]]])
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette(bytes(6))
    for image in (
        encoded(ink),
        encoded(ink, "WEBP", lossless=True),
        encoded(ink[..., 2:]),
        encoded(palette, transparency=1),
        encoded(np.uint8([[0, 7]]), transparency=7),
        Image.fromarray(ink),
    ):
        assert Decode(mode)(image).mean(2).tolist() == [[0, 255]]


def test_a_picture_with_a_palette_in_grey():
    data = STORED["palette"][0]
    with pytest.raises(ValueError, match=r"convert\('RGBA'\)"):
        Decode("L")(data)
    picture = Image.open(io.BytesIO(data))
    assert_same_tree(Decode("L")(picture.convert("RGBA"))[..., 0], np.array(picture.convert("L")))
