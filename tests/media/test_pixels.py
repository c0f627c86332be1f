"""Pixels mean what they meant in the file."""

import io
import struct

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


COLOURS = np.arange(1000, 1012, dtype=np.uint16).reshape(2, 2, 3)
STORED = {
    "palette": (encoded(with_palette(IDS)), IDS),
    "grey": (encoded(IDS), IDS),
    "one bit": (encoded(IDS > 1), np.uint8(IDS > 1)),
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
