"""The image transforms as plain functions, against Pillow."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from jax_dataloader._codecs.images import turbo
from jax_dataloader.vision import CenterCrop, Decode, RandomCrop, RandomResizedCrop, Resize
from tests.media.pictures import difference, encoded, opened, photograph

rng = np.random.default_rng


@pytest.fixture(params=["as installed", "without TurboJPEG"])
def decoder(request, monkeypatch):
    if request.param == "without TurboJPEG":
        monkeypatch.setattr(turbo.Decompressor, "current", lambda: None)


def test_grey_is_not_ignored_for_an_array():
    crop = CenterCrop(4, mode="L")
    assert crop(np.zeros((8, 8, 1), np.uint8)).shape == (4, 4, 1)
    with pytest.raises(ValueError, match="can't change the 3 channels"):
        crop(np.zeros((8, 8, 3), np.uint8))


def ycck():
    """The transform in Adobe's marker says how the four channels are to be read."""
    data = bytearray(encoded(photograph().convert("CMYK")))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


FILES = {
    "4:2:0": lambda: encoded(photograph()),
    "4:2:2": lambda: encoded(photograph(), subsampling=1),
    "4:4:4": lambda: encoded(photograph(), subsampling=0),
    "grey": lambda: encoded(photograph().convert("L")),
    "CMYK": lambda: encoded(photograph().convert("CMYK")),
    "YCCK": ycck,
    "progressive": lambda: encoded(photograph(), progressive=True),
    "restart markers": lambda: encoded(photograph(), restart_marker_rows=1),
    "bytes after the end": lambda: encoded(photograph()) + bytes(99),
    "bytes between markers": lambda: encoded(photograph()).replace(b"\xff\xdb", b"ab\xff\xdb", 1),
    "PNG": lambda: encoded(photograph(), "PNG"),
    "grey PNG": lambda: encoded(photograph().convert("LA"), "PNG"),
    "one bit": lambda: encoded(photograph().convert("1"), "PNG"),
    "palette": lambda: encoded(photograph().quantize(), "PNG", transparency=3),
    "GIF": lambda: encoded(photograph(), "GIF"),
    "alpha": lambda: encoded(np.dstack([photograph(), photograph().convert("L")]), "PNG"),
    "WebP": lambda: encoded(photograph(), "WEBP"),
    "TIFF": lambda: encoded(photograph(), "TIFF"),
}


@pytest.mark.parametrize("name", FILES)
def test_formats_are_decoded_as_pillow_does(name, decoder):
    data = FILES[name]()
    image = Image.new("RGB", opened(data).size, "white")
    image.paste(opened(data).convert("RGB"), mask=opened(data).convert("RGBA"))
    assert difference(Decode()(data), image) < 0.1
    if opened(data).mode != "P":
        assert difference(Decode("L")(data), image.convert("L")) < 1
    assert difference(CenterCrop((101, 50))(data), image.crop((295, 163, 345, 264))) < 0.1
    limit = 8 if name == "YCCK" else 3  # its false colours are clipped before Pillow resizes
    assert difference(Resize((50, 70))(data), image.resize((70, 50), Image.BILINEAR)) < limit


@pytest.mark.parametrize("name", ["china", "flower"])
@pytest.mark.parametrize("side", [700, 427, 400, 350, 300, 224, 213, 200, 150, 106, 64, 53, 20])
def test_resizing_is_close_to_pillows(name, side, decoder):
    data = encoded(photograph(name), quality=92)
    expected = opened(data).resize((int(side * 640 / 427), side), Image.BILINEAR)
    assert difference(Resize(side)(data), expected) < 3
    assert difference(Resize(side)(np.asarray(opened(data))), expected) < 3


def test_random_crops_are_close_to_pillows(decoder):
    data, transform = encoded(photograph(), quality=92), RandomResizedCrop(96, flip=True)
    differences = []
    for seed in range(40):
        crop = transform.crop(427, 640, rng(seed).random(transform.draws).tolist())
        top, left, bottom, right = crop.box
        expected = opened(data).crop((left, top, right, bottom)).resize((96, 96), Image.BILINEAR)
        expected = ImageOps.mirror(expected) if crop.flip else expected
        differences.append(difference(transform(data, rng(seed)), expected))
    assert np.mean(differences) < 2.5 and max(differences) < 4


def test_the_evaluation_crop(decoder):
    data = encoded(photograph(), quality=92)
    expected = opened(data).resize((383, 256), Image.BILINEAR)
    assert difference(CenterCrop(224, resize=256)(data), expected.crop((80, 16, 304, 240))) < 3
    assert difference(CenterCrop(300, resize=256)(data), expected.crop((42, -22, 342, 278))) < 3


@pytest.mark.parametrize("factor", [1.9, 3, 8])
@pytest.mark.parametrize("form", ["array", "JPEG"])
def test_stripes_turn_grey(factor, form):
    stripes = np.tile(np.uint8([0, 255]), (456, 228))
    for image in (stripes, stripes.T):
        image = encoded(image, quality=100) if form == "JPEG" else image
        inner = Resize(round(456 / factor))(image)[1:-1, 1:-1]
        assert np.abs(inner - 127.5).max() < 8


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif(orientation, format, decoder):
    (exif := Image.Exif())[274] = orientation
    data = encoded(photograph().reduce(4), format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(opened(data)))
    assert difference(Decode()(data), upright) < 0.1
    assert difference(Decode()(opened(data)), upright) < 0.1
    crop = RandomCrop((60, 40), padding=20, flip=True)
    assert difference(crop(data, rng(1)), crop(upright, rng(1))) < 0.5
    if format != "TIFF":
        assert difference(Decode(exif=False)(data), opened(data)) < 0.1


def test_sixteen_bits_keep_their_upper_eight():
    data = encoded(np.uint16([[0, 0x1234, 0xFF00]]), "PNG")
    for image in (data, opened(data)):
        assert Decode("L")(image).tolist() == [[[0], [0x12], [0xFF]]]


def test_what_a_transform_takes(tmp_path):
    (path := tmp_path / "png.JPEG").write_bytes(data := encoded(photograph(), "PNG"))
    stored = {"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(path)}
    for image in (data, bytearray(data), path, str(path), f"file://{path}", opened(data), *stored):
        assert difference(Decode()(image), photograph()) == 0


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float16", "int64", "bool"])
@pytest.mark.parametrize("channels", [(), (1,), (3,), (7,)])
def test_an_array_keeps_its_dtype_and_channels(dtype, channels):
    image = np.ones((30, 50, *channels), dtype)
    for each in Resize((8, 8)), CenterCrop(8, resize=9), RandomResizedCrop(8, flip=True):
        out = each(image, rng(2))
        np.testing.assert_allclose(out, np.ones((8, 8, *channels), dtype), 1e-6, strict=True)


@pytest.mark.parametrize("shape", [(1, 1), (20, 4000), (4000, 20), (30, 30)])
def test_extreme_shapes(shape, decoder):
    data = encoded(np.full((*shape, 3), 200, np.uint8))
    for each in RandomResizedCrop(64), Resize((64, 64)), CenterCrop(64, resize=64):
        assert difference(each(data, rng(0)), np.full((64, 64, 3), 200)) < 1
    assert CenterCrop(64)(data).shape == (64, 64, 3)
    with pytest.raises(ValueError, match="too small"):
        RandomCrop(64)(data, rng(0))


def test_padding_is_where_torchvision_puts_it():
    assert CenterCrop((1, 5))(np.array([[1, 2]])).tolist() == [[0, 1, 2, 0, 0]]
    crops = {str(RandomCrop(1, padding=1)(np.ones((1, 1)), rng(seed))) for seed in range(60)}
    assert crops == {"[[0.]]", "[[1.]]"}


def test_crops_have_torchvisions_distribution():
    transform, draws = RandomResizedCrop(8), rng(0).random((20_000, 23)).tolist()
    top, left, bottom, right = np.array([transform.crop(375, 500, d).box for d in draws]).T
    # The rule by itself: a size is drawn, and kept if it fits.
    area = 375 * 500 * rng(1).uniform(0.08, 1, 10**5)
    ratio = np.exp(rng(2).uniform(np.log(3 / 4), np.log(4 / 3), 10**5))
    heights, widths = np.sqrt(area / ratio).round(), np.sqrt(area * ratio).round()
    fits, levels = (heights <= 375) & (widths <= 500), np.linspace(0, 1, 11)[1:-1]
    for ours, theirs in (bottom - top, heights[fits]), (right - left, widths[fits]):
        np.testing.assert_allclose(np.quantile(ours, levels), np.quantile(theirs, levels), 0.02)
    assert (top.min(), left.min(), bottom.max(), right.max()) == (0, 0, 375, 500)
    assert abs((top + bottom).mean() - 375) < 3 and abs((left + right).mean() - 500) < 3


def test_only_the_crop_is_decoded(monkeypatch):
    if turbo.turbo_library() is None:
        pytest.skip("needs TurboJPEG 3")
    shapes, region = [], turbo.Decompressor.region

    def watched(*arguments):
        shapes.append((found := region(*arguments))[0].shape)
        return found

    monkeypatch.setattr(turbo.Decompressor, "region", watched)
    CenterCrop(64)(data := encoded(photograph()))
    Resize(50)(data)
    assert shapes == [(64, 82, 3), (54, 80, 3)]


@pytest.mark.parametrize("sampling", [0x111111, 0x211111, 0x121111, 0x221111, 0x411111])
@pytest.mark.parametrize("progressive", [0, 1])
def test_any_region_has_the_pixels_of_the_whole_image(sampling, progressive):
    import cv2

    if (decoder := turbo.Decompressor.current()) is None:
        pytest.skip("needs TurboJPEG 3")
    draw, options = (
        rng(0),
        [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling, cv2.IMWRITE_JPEG_PROGRESSIVE, progressive],
    )
    for height, width in draw.integers(1, 130, (20, 2)).tolist():
        data = cv2.imencode(".jpg", np.asarray(photograph())[200:, 100:][:height, :width], options)[
            1
        ].tobytes()

        def region(reduction, *edges, data=data):
            decoder.header(data)
            return decoder.region(data, reduction, edges, 3)

        for reduction in (1, 2, 4, 8):
            shape = -(-height // reduction), -(-width // reduction)
            everything = region(reduction, 0, 0, *shape)[0]
            for _ in range(10):
                (top, bottom), (left, right) = (
                    sorted(draw.choice(n + 1, 2, False).tolist()) for n in shape
                )
                pixels, left = region(reduction, top, left, bottom, right)
                assert (pixels == everything[top:bottom, left:right])[:, 1:-2].all()


def claiming(side):
    data = bytearray(encoded(photograph()))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    return bytes(data)


def test_bad_images(decoder):
    jpeg, png = encoded(photograph()), encoded(photograph(), "PNG")
    (exif := Image.Exif())[270] = "holds \xff\xd9, as a thumbnail does"
    for data, cause in [
        (jpeg[:-500], "cut short"),
        (encoded(photograph(), comment=b"\xff\xd9", exif=exif)[:-500], "cut short"),
        (jpeg[:100], "cut short"),
        (png[:-5000], "cut short"),
        (b"", "0 bytes"),
        (b"<html>Not found</html>", "not an image"),
        (claiming(60_000), "60,000 x 60,000"),
        (png[:16] + struct.pack(">II", 60_000, 60_000) + png[24:], "60,000 x 60,000"),
        (None, "None is not bytes"),
        (np.zeros((3, 32, 32)), "channels first"),
        (np.zeros(9), "not height x width"),
    ]:
        with pytest.raises(ValueError, match=cause):
            CenterCrop(8)(data)
    assert difference(Decode()(jpeg), opened(jpeg)) < 0.1


def test_flipped_bytes_give_an_image_or_a_value_error():
    for data in (encoded(photograph().reduce(8), format) for format in ("JPEG", "PNG", "WEBP")):
        refused = 0
        for seed in range(150):
            damaged = bytearray(data)
            damaged[rng(seed).integers(min(len(data), 700))] ^= 1 + seed
            try:
                assert RandomResizedCrop(16)(damaged, rng(seed)).shape == (16, 16, 3)
            except ValueError:
                refused += 1
        assert refused


def test_mistakes():
    with pytest.raises(RuntimeError, match="rng="):
        RandomCrop(2)(np.zeros((4, 4)))
    for build in [
        lambda: Resize(0),
        lambda: Resize((1, 2, 3)),
        lambda: CenterCrop(2.5),
        lambda: Decode("BGR"),
        lambda: RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: RandomResizedCrop(8, ratio=(0, 1)),
    ]:
        with pytest.raises((ValueError, TypeError), match="must be"):
            build()
    assert repr(RandomCrop(32, padding=4)) == "RandomCrop(size=(32, 32), padding=4)"
