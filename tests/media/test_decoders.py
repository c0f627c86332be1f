"""Images as cameras, editors and failing disks leave them."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from jax_dataloader.vision import Decode, Resize
from tests.media.pictures import difference, encoded, opened, photograph

PHOTO = photograph().resize((96, 64))
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def test_a_damaged_progressive_jpeg_never_gives_an_earlier_images_pixels():
    good, random = encoded(PHOTO, progressive=True), np.random.default_rng(0)
    white, refused = encoded(Image.new("RGB", PHOTO.size, "white")), 0
    for _ in range(300):
        data = bytearray(good)
        for at in random.integers(200, len(data), 3):
            data[at] = random.integers(256)
        Decode()(white)
        try:
            pixels = Decode()(bytes(data))
        except ValueError:
            refused += 1
        else:
            assert difference(pixels, Image.open(io.BytesIO(data)).convert("RGB")) < 2
    assert refused > 30


def png_with(key, text):
    info = PngImagePlugin.PngInfo()
    info.add_text(key, text)
    return encoded(PHOTO, "PNG", pnginfo=info)


def turned_exif():
    exif = Image.Exif()
    exif[274] = 6
    return exif


@pytest.mark.parametrize(
    "data",
    [
        encoded(PHOTO, xmp=XMP.encode()),
        png_with("XML:com.adobe.xmp", XMP),
        png_with("Raw profile type exif", f"\nexif\n99\n{turned_exif().tobytes().hex()}"),
        encoded(PHOTO, "TIFF", exif=turned_exif()),
    ],
    ids=["jpeg-xmp", "png-xmp", "png-text", "tiff"],
)
@pytest.mark.parametrize("form", [bytes, lambda data: Image.open(io.BytesIO(data))])
def test_orientation_wherever_it_is_kept(data, form):
    assert difference(Decode()(form(data)), PHOTO.rotate(-90, expand=True)) < 8
    assert difference(Decode(exif=False)(form(data)), PHOTO) < 8


def large_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2 << 20)


BAD_EXIF = b"Exif\0\0not a TIFF header"
ODD = {
    "bad EXIF in PNG": lambda: encoded(PHOTO, "PNG", exif=BAD_EXIF),
    "bad EXIF in WebP": lambda: encoded(PHOTO, "WEBP", exif=BAD_EXIF, lossless=True),
    "bad EXIF in CMYK": lambda: encoded(PHOTO.convert("CMYK"), exif=BAD_EXIF),
    "large profile in PNG": lambda: encoded(PHOTO, "PNG", icc_profile=large_profile()),
    "large profile in JPEG": lambda: encoded(PHOTO, icc_profile=large_profile()),
    "a trailer for an end": lambda: encoded(PHOTO)[:-2] + b"made by a camera" * 9,
    "4:2:2": lambda: encoded(PHOTO, subsampling=1),
    "16-bit PPM": lambda: b"P6 96 64 65535 " + (np.uint16(PHOTO) * 257).astype(">u2").tobytes(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ODD)
def test_odd_files_give_their_picture(name):
    assert difference(Decode()(ODD[name]()), PHOTO) < 8


def test_unusual_chroma_sampling():
    import cv2

    for name in ("411", "440"):
        factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{name}")
        data = cv2.imencode(".jpg", np.array(PHOTO), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1]
        assert difference(Decode()(data.tobytes()), opened(data.tobytes())) < 2


def test_a_lossless_jpeg():
    """Its only Huffman code says "no difference", so all pixels keep the first prediction, 128."""
    frame = b"\xff\xc3\x00\x0b\x08\x00\x08\x00\x08\x01\x01\x11\x00"
    table = b"\xff\xc4\x00\x14\x00\x01" + bytes(15) + b"\x00"
    scan = b"\xff\xda\x00\x08\x01\x01\x00\x01\x00\x00" + bytes(8)
    pixels = Decode("L")(b"\xff\xd8" + frame + table + scan + b"\xff\xd9")
    assert pixels.shape == (8, 8, 1) and (pixels == 128).all()


def test_a_16_bit_pgm():
    grey = np.array(ImageOps.grayscale(PHOTO))
    data = b"P5 96 64 65535 " + (grey.astype("u2") * 257).astype(">u2").tobytes()
    np.testing.assert_array_equal(Decode("L")(data)[..., 0], grey)


@pytest.mark.parametrize("mode", Image.MODES)
def test_any_mode_of_pillows(mode):
    image = Image.new(mode, (6, 5))
    assert Decode(None)(image).shape[:2] == (5, 6)
    if mode not in ("I", "F"):
        assert Resize((3, 3))(image).shape == (3, 3, 3)


def test_hundreds_of_channels():
    bands = np.broadcast_to(np.arange(600, dtype=np.float32), (20, 20, 600))
    np.testing.assert_allclose(Resize((7, 9))(bands), bands[:7, :9], atol=1e-3)
