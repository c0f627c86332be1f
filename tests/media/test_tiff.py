"""A TIFF gives what tifffile wrote into it, or is refused."""

import io
import itertools

import numpy as np
import pytest
import tifffile
from PIL import Image

import jax_dataloader as jdl
from jax_dataloader.vision import Decode
from tests.support import assert_same_tree

BANDS = {  # how many, and tifffile's names for them
    "grey": (1, "minisblack", None),
    "inverted": (1, "miniswhite", None),
    "grey, alpha": (2, "minisblack", ["unassalpha"]),
    "four greys": (4, "minisblack", ["unspecified"] * 3),
    "RGB": (3, "rgb", None),
    "RGBA": (4, "rgb", ["unassalpha"]),
    "premultiplied": (4, "rgb", ["assocalpha"]),
    "RGB, infrared": (4, "rgb", ["unspecified"]),
    "CMYK": (4, "separated", None),
    "Lab": (3, "cielab", None),
}
# Uncompressed, little-endian and not planar, these must be read with mode=None.
ORDINARY = {
    "grey": "u1 u2 u4 i1 i2 i4 f4",
    "grey, alpha": "u1",
    "RGB": "u1 u2",
    "RGBA": "u1 u2",
    "CMYK": "u1",
}


def written(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def noise(dtype, bands):
    shape = (18, 20, bands) if bands > 1 else (18, 20)
    rng = np.random.default_rng(0)
    if dtype[0] == "f":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def layouts(name, values):
    """Each file, and whether it is the plainest."""
    count, photometric, extras = BANDS[name]
    planes = ["contig", "separate"] if count > 1 else [None]
    ways = itertools.product(planes, [None, "zlib"], "<>", [None, (16, 16)])
    for number, (planar, compression, order, tile) in enumerate(ways):
        stored = np.moveaxis(values, 2, 0) if planar == "separate" else values
        options = {"compression": compression, "byteorder": order, "tile": tile}
        bands = {"photometric": photometric, "extrasamples": extras, "planarconfig": planar}
        yield written(stored, **options, **bands), number == 0


def decoded(data, mode):
    try:
        return Decode(mode)(data)
    except ValueError as error:
        assert "tifffile.imread" in str(error)
        return None


@pytest.mark.parametrize("name", BANDS)
def test_stored_values_are_true_or_refused(name):
    others = "u4 i1 i2 i4 f2 f4 f8" if BANDS[name][0] == 1 else "f4"
    for dtype in ["u1", "u2", *others.split()]:
        values = noise(dtype, BANDS[name][0])
        for data, is_plainest in layouts(name, values):
            if (found := decoded(data, None)) is not None:
                assert_same_tree(found, values.astype("i4") if dtype == "i2" else values)
            else:
                assert not (is_plainest and dtype in ORDINARY.get(name, ""))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("name", ["grey", "inverted", "four greys", "RGB", "RGBA", "RGB, infrared"])
def test_colours_are_true_or_refused(name, dtype):
    values = noise(dtype, BANDS[name][0])
    if name == "RGBA":
        values[..., 3] = np.iinfo(dtype).max
    upper = np.atleast_3d(values >> 8 * (values.itemsize - 1)).astype("u1")[..., :3]
    expected = np.broadcast_to(~upper if name == "inverted" else upper, (18, 20, 3))
    is_refused = name == "four greys" or (name, dtype) == ("inverted", "u2")
    for data, is_plainest in layouts(name, values):
        found = decoded(data, "RGB")
        if is_plainest:
            assert (found is None) == is_refused
        if found is not None:
            assert_same_tree(found, expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_colours_are_turned_only_by_exif(orientation):
    values = noise("u2", 3)
    options = {"photometric": "rgb", "extratags": [(274, "H", 1, orientation)]}
    data = written(values, **options)
    assert_same_tree(Decode(None, exif=False)(data), values)
    upright = np.array(Image.open(io.BytesIO(written(np.uint8(values >> 8), **options))))
    assert_same_tree(np.uint8(Decode(None)(data) >> 8), upright)


@pytest.mark.parametrize(
    ("values", "options", "layout"),
    [
        (np.stack([noise("u1", 1)] * 7), {}, "several pages"),
        (np.stack([noise("u1", 1)] * 2), {"bigtiff": True}, "several pages"),
        (np.stack([noise("u1", 1)] * 2), {"volumetric": True}, "a volume"),
        (noise("f8", 1), {}, "grey in float64"),
        (noise("f4", 3), {"photometric": "rgb"}, "RGB in float32"),
        (noise("u2", 6), {"planarconfig": "contig"}, r"grey \+ 5 more bands in uint16"),
        (noise("u1", 1) > 99, {}, "inverted grey in uint1"),
    ],
)
def test_a_refusal_names_the_layout_and_a_way_to_read_it(values, options, layout):
    data = written(values, **options)
    with pytest.raises(ValueError, match=f"{layout}.*tifffile.imread"):
        Decode(None)(data)
    rows = jdl.as_dataset([data]).map(lambda data: tifffile.imread(io.BytesIO(data)))
    assert_same_tree(rows[0], values)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4"])
def test_one_band_that_is_marked_as_planar(dtype, compression):
    values = noise(dtype, 1)
    options = {"tiffinfo": {284: 2}, "compression": compression}
    Image.fromarray(values).save(file := io.BytesIO(), "TIFF", **options)
    found = decoded(file.getvalue(), None)
    if (dtype, compression) == ("u2", "raw"):
        assert found is None
    else:
        assert_same_tree(found, values)


def test_a_pyramid_gives_its_base():
    values = noise("u1", 1)
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(values)
        writer.write(values[::2, ::2])
    assert_same_tree(Decode(None)(file.getvalue()), values)


def test_an_image_that_pillow_has_opened_is_checked_too():
    data = written(noise("f4", 1), byteorder=">", compression="zlib")
    with pytest.raises(ValueError, match="grey in float32, big-endian, compressed"):
        Decode(None)(Image.open(io.BytesIO(data)))
