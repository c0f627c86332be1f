"""Real photographs, and files made of them."""

import io
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image


@cache
def photograph(name="china"):
    samples = Path(find_spec("sklearn").origin).parent / "datasets/images"
    with Image.open(samples / f"{name}.jpg") as image:
        return image.convert("RGB")


def encoded(image, format="JPEG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def difference(ours, theirs):
    """The mean, of 255."""
    theirs = np.atleast_3d(np.asarray(theirs))
    assert ours.shape == theirs.shape and ours.dtype == np.uint8
    return np.abs(ours.astype(int) - theirs).mean()


def tile(i):
    return photograph().crop((20 * i, 150, 20 * i + 90 + i, 220))


def write_folder(root, count=6):
    for i in range(count):
        (folder := root / ("cat", "dog")[i >= count // 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{i:02}.jpg").write_bytes(encoded(tile(i)))
    return root
