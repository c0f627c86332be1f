"""The recipes' transforms against Pillow, and their boxes against a mask."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import jax_dataloader as jdl
from jax_dataloader.vision import (
    CenterCrop,
    ColorJitter,
    RandAugment,
    Resize,
    ScaleJitter,
    Together,
)
from tests.media.pictures import difference, encoded, photograph, tile
from tests.media.pillow_recipes import JITTERS, rand_augment
from tests.support import assert_same_tree, examples, whole

SHARES = st.floats(0, 1, exclude_max=True)
SHAPES = st.tuples(st.integers(16, 120), st.integers(16, 120))
JITTER = ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8, grayscale=0.2)
GOLDEN = [
    [109, 83, 115, 115, 115, 115, 112, 110],
    [75, 115, 115, 74, 107, 147, 131, 119],
    [38, 84, 5, 96, 82, 128, 111, 3],
]


class Given:
    """A generator whose numbers are known."""

    def __init__(self, *numbers):
        self.numbers = numbers

    def random(self, shape):
        return np.reshape(self.numbers, shape)


@st.composite
def pictures(draw):
    height, width = draw(SHAPES)
    top, left = draw(st.integers(0, 300)), draw(st.integers(0, 500))
    source = photograph(draw(st.sampled_from(["china", "flower"])))
    image = source.crop((left, top, left + width, top + height))
    return image.convert(draw(st.sampled_from(["RGB", "RGB", "L"])))


def pixels(image):
    return np.atleast_3d(np.asarray(image))


@pytest.mark.parametrize("choice", range(14))
@settings(max_examples=examples(20))
@given(image=pictures(), sign=st.sampled_from([1, -1]), magnitude=st.integers(0, 30))
def test_each_operation_is_pillows(choice, image, sign, magnitude):
    draws = Given((choice + 0.5) / 14, 0.25 if sign > 0 else 0.75)
    ours = RandAugment(1, magnitude)(pixels(image), draws)
    assert difference(ours, rand_augment(image, choice, sign, magnitude)) < 1


def test_operations_follow_each_other():
    ours = RandAugment()(pixels(tile(0)), Given(3.5 / 14, 0, 11.5 / 14, 0))
    assert difference(ours, rand_augment(rand_augment(tile(0), 3, 1, 9), 11, 1, 9)) == 0


@pytest.mark.parametrize("shape", [(1, 1), (2, 1, 1), (2, 3, 3), (9, 9, 3)])
def test_tiny_and_blank_images(shape):
    image = np.full(shape, 77, np.uint8)
    for choice in range(14):
        ours = RandAugment(1, 30)(image, Given((choice + 0.5) / 14, 0))
        same = Image.fromarray(image if shape[2:] == (3,) else image.reshape(shape[:2]))
        assert ours.shape == shape
        assert difference(np.atleast_3d(ours), rand_augment(same, choice, 1, 30)) <= 1


@pytest.mark.parametrize("name", JITTERS)
@settings(max_examples=examples(40))
@given(image=pictures(), strength=st.floats(0.01, 0.5), share=SHARES)
def test_each_change_of_colour_is_pillows(name, image, strength, share):
    if name == "hue":
        low, high = -strength, strength
    else:
        strength *= 4
        low, high = max(1 - strength, 0), 1 + strength
    ours = ColorJitter(**{name: strength})(pixels(image), Given(0, 0, *[share] * 8))
    assert difference(ours, JITTERS[name](image, low + (high - low) * share)) < 2


def test_colours_change_in_the_order_that_is_drawn():
    amounts = {"brightness": 1.7, "contrast": 0.5, "saturation": 1.6, "hue": 0.2}
    jitter = ColorJitter(**{name: (amount, amount) for name, amount in amounts.items()})
    image = photograph("flower").resize((64, 48))
    for order in itertools.permutations(amounts):
        theirs = image
        for name in order:
            theirs = JITTERS[name](theirs, amounts[name])
        keys = [order.index(name) / 4 for name in amounts]
        assert difference(jitter(pixels(image), Given(*[0] * 6, *keys)), theirs) < 2


def test_probabilities():
    images = jdl.as_dataset(np.full((1000, 1, 1, 3), [200, 100, 0], np.uint8))
    done = whole(images.map(ColorJitter((0.5, 0.5), p=0.8, grayscale=0.25)), generator=0)
    colours, counts = np.unique(done.reshape(-1, 3), axis=0, return_counts=True)
    assert colours.tolist() == [[59] * 3, [100, 50, 0], [119] * 3, [200, 100, 0]]
    np.testing.assert_allclose(counts, [200, 600, 50, 150], atol=40)


@pytest.mark.parametrize("transform", [RandAugment(3), JITTER], ids=repr)
def test_every_form_of_an_image_and_a_clip_gets_one_draw(transform):
    frame = np.array(tile(0))
    stacked = np.stack([frame] * 12)
    alone = whole(jdl.as_dataset(stacked).map(transform))
    assert len({image.tobytes() for image in alone}) > 6 and (stacked == frame).all()
    for image in (tile(0), encoded(frame, "PNG"), encoded(frame, "BMP"), np.asfortranarray(frame)):
        rows = jdl.as_dataset([{"x": image}] * 12)
        assert_same_tree(whole(rows.map(transform, field="x"))["x"], alone)
    for clips in (np.stack([stacked] * 2, 1), [[encoded(frame, "PNG")] * 2] * 12):
        rows = jdl.as_dataset([{"x": clip} for clip in clips])
        assert_same_tree(whole(rows.map(transform, field="x"))["x"], np.stack([alone] * 2, 1))
    assert repr(pickle.loads(pickle.dumps(transform))) == repr(transform)


@pytest.mark.parametrize(
    "crop", [ScaleJitter(32, flip=True), Resize(32, pad=True), CenterCrop(32, at=1)], ids=repr
)
def test_backends_and_workers_agree(crop, backend):
    rows = jdl.as_dataset([{"image": encoded(tile(i))} for i in range(6)])
    for transform in (crop, RandAugment(), JITTER):
        rows = rows.map(transform, field="image")
    assert_same_tree(whole(rows, backend, num_workers=2), whole(rows, num_workers=0))


def test_a_seed_keeps_its_draws():
    image = np.arange(8 * 12 * 3).astype(np.uint8).reshape(8, 12, 3)
    rows = jdl.as_dataset(np.stack([image] * 16))
    transforms = RandAugment(), JITTER, ScaleJitter(8, flip=True, interpolation="nearest")
    means = [whole(rows.map(each), generator=1).mean((1, 2, 3))[:8] for each in transforms]
    np.testing.assert_allclose(means, GOLDEN, atol=1.5)


@settings(max_examples=examples(60))
@given(image=pictures(), size=SHAPES)
def test_letterboxing_is_pillows(image, size):
    ours = Resize(size, pad=True, interpolation="bicubic")(pixels(image))
    inner = ImageOps.contain(image, size[::-1])
    theirs = Image.new(image.mode, size[::-1])
    theirs.paste(inner, ((size[1] - inner.width) // 2, (size[0] - inner.height) // 2))
    assert difference(ours, theirs) < 2


@settings(max_examples=examples(60))
@given(image=pictures(), at=st.floats(0, 1), size=st.integers(5, 16))
def test_a_crop_lies_at_a_share_of_the_longer_side(image, at, size):
    tall = image.height > image.width
    left = round((image.width - size) * (0.5 if tall else at))
    top = round((image.height - size) * (at if tall else 0.5))
    theirs = image.crop((left, top, left + size, top + size))
    crop = CenterCrop(size, at=at)
    assert difference(crop(pixels(image)), theirs) == 0
    assert difference(whole(jdl.as_dataset(pixels(image)[None]).map(crop))[0], theirs) == 0


@settings(max_examples=examples(100))
@given(image=pictures(), size=SHAPES, draws=st.tuples(*[SHARES] * 4))
def test_scale_jitter_is_a_resize_and_a_crop(image, size, draws):
    ours = ScaleJitter(size, flip=True, interpolation="bicubic")(pixels(image), Given(*draws))
    factor = min(size[0] / image.height, size[1] / image.width) * (0.1 + 1.9 * draws[1])
    scaled = image.resize([max(round(side * factor), 1) for side in image.size], Image.BICUBIC)
    height, width = min(scaled.height, size[0]), min(scaled.width, size[1])
    top = int(draws[2] * (scaled.height - height + 1))
    left = int(draws[3] * (scaled.width - width + 1))
    part = scaled.crop((left, top, left + width, top + height))
    theirs = Image.new(image.mode, size[::-1])
    theirs.paste(ImageOps.mirror(part) if draws[0] < 0.5 else part)
    assert difference(ours, theirs) < 2
    assert not ours[height:].any() and not ours[:, width:].any()


CROPS = st.one_of(
    st.builds(ScaleJitter, SHAPES, flip=st.booleans()),
    st.builds(Resize, SHAPES, pad=st.just(True)),
    st.builds(CenterCrop, SHAPES, resize=st.none() | st.integers(20, 90), at=st.floats(0, 1)),
)


@settings(max_examples=examples(200))
@given(crop=CROPS, shape=SHAPES, place=st.tuples(*[SHARES] * 4), seed=st.integers(0, 99))
def test_a_box_encloses_its_objects_mask(crop, shape, place, seed):
    top, bottom = sorted(int(share * shape[0]) for share in place[:2])
    left, right = sorted(int(share * shape[1]) for share in place[2:])
    mask = np.zeros(shape, np.uint8)
    mask[top : bottom + 1, left : right + 1] = 1
    row = {"image": np.dstack([mask * 255] * 3), "mask": mask}
    row["boxes"] = [[left, top, right + 1, bottom + 1]]
    together = Together(crop, masks="mask", boxes="boxes", mask_fill=9)
    moved = together(row, np.random.default_rng(seed))
    assert not moved["image"][moved["mask"] == 9].any()
    assert (moved["mask"][moved["image"][..., 0] > 250] == 1).all()
    rows, columns = np.nonzero(moved["mask"] == 1)
    if len(rows):
        found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(moved["boxes"], [found], atol=0.501)
    else:
        assert ((moved["boxes"][:, 2:] - moved["boxes"][:, :2]).min(1) < 1.001).all()


def test_together_refuses_rand_augment_and_gives_images_one_jitter():
    with pytest.raises(TypeError, match="can't follow.*ColorJitter"):
        Together(RandAugment(), masks="mask")
    image = pixels(tile(0))
    row = {"image": image, "right": image, "mask": image[..., 0]}
    moved = Together(ColorJitter(0.9), images="right", masks="mask")(row, np.random.default_rng(0))
    assert (moved["image"] == moved["right"]).all() and (moved["image"] != image).any()
    assert (moved["mask"] == row["mask"]).all()


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: RandAugment(magnitude=31), "at most 30"),
        (lambda: RandAugment(magnitude=0.3), "must be an integer"),
        (lambda: ColorJitter(-0.1), "brightness must be a number of 0 or more"),
        (lambda: ColorJitter(contrast=(2, 1)), "contrast must be"),
        (lambda: ColorJitter(saturation=float("inf")), "saturation must be"),
        (lambda: ColorJitter(hue=18), "from 0 to 0.5"),
        (lambda: ColorJitter(0.1, p=80), "p must be from 0 to 1"),
        (lambda: ColorJitter(grayscale=True), "grayscale must be a number"),
        (lambda: CenterCrop(8, at=2), "at must be from 0 to 1"),
        (lambda: Resize(8, pad=True, max_size=9), "no effect with pad"),
        (lambda: ScaleJitter(8, scale=2), "scale must be a pair"),
        (lambda: JITTER(np.zeros((8, 8, 3)), Given(*[0] * 10)), "uint8.*before normalising"),
        (lambda: whole(jdl.as_dataset(np.zeros((1, 8, 8, 4), np.uint8)).map(JITTER)), "with 4"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_randaugment_may_not_follow_together():
    rows = [{"image": np.zeros((8, 8, 3), np.uint8), "mask": np.eye(8, dtype=np.uint8)}]
    cropped = jdl.as_dataset(rows).map(jdl.vision.Together(jdl.vision.CenterCrop(4), masks="mask"))
    with pytest.raises(TypeError, match="away from the masks.*ColorJitter"):
        jdl.DataLoader(cropped.map(jdl.vision.RandAugment(), field="image"))
    batch = next(jdl.DataLoader(cropped.map(jdl.vision.ColorJitter(0.5), field="image")))
    assert batch["mask"][0].tolist() == np.eye(4).tolist()
