"""What `show` draws is read back from the figure."""

import io
import itertools

import numpy as np
import pytest
from matplotlib.image import AxesImage
from matplotlib.legend import Legend
from matplotlib.patches import Rectangle
from matplotlib.text import Text

import jax_dataloader as jdl
from tests.support import whole

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 16, 24, 3), np.uint8)


def texts(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return [each.get_text() for each in figure.findobj(Text) if each.get_text()]


def pictures(figure):
    return [np.asarray(each.get_array()) for each in figure.findobj(AxesImage)]


def rectangles(figure):
    return [each for axes in figure.axes for each in axes.patches if isinstance(each, Rectangle)]


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"microbatches": 2}])
def test_images_labels_and_filler(options):
    loader = jdl.DataLoader(
        (IMAGES, np.array([1, 0, 1])), batch_size=4, pad_batches=True, **options
    )
    figure = jdl.show(next(loader), classes=["cat", "dog"])
    np.testing.assert_array_equal(pictures(figure)[:3], IMAGES)
    titles = [axes.get_title() for axes in figure.axes[:4]]
    assert titles[:3] == ["dog", "cat", "dog"] and titles[3].startswith("filler")


@pytest.mark.parametrize(
    "box, box_format",
    [([12, 4, 18, 8], None), ([12, 4, 6, 4], None), ([0.25, 0.5, 0.5, 0.75], "tfds")],
)
def test_masks_and_boxes(box, box_format):
    mask = np.zeros((1, 16, 24), np.uint8)
    mask[0, 4:8, 12:18] = 15
    batch = {"mask": mask, "image": IMAGES[:1], "boxes": np.float32([[box, [0] * 4]])}
    figure = jdl.show(batch, box_format=box_format)
    np.testing.assert_array_equal(pictures(figure)[1][..., 3] > 0, mask[0] > 0)
    assert [each.get_bbox().bounds for each in rectangles(figure)] == [(11.5, 3.5, 6, 4)]


@pytest.mark.parametrize(
    "box, box_format, bounds",
    [
        ([2, 2, 6, 8], "xyxy", (1.5, 1.5, 4, 6)),
        ([2, 2, 6, 8], "xywh", (1.5, 1.5, 6, 8)),
        ([4, 4, 4, 4], "xywh", (3.5, 3.5, 4, 4)),
        ([0.25, 0.5, 0.5, 0.75], "tfds", (11.5, 3.5, 6, 4)),
        ([20, 2, 40, 8], "xyxy", (19.5, 1.5, 20, 6)),
    ],
)
def test_a_box_of_uncertain_format_waits_for_its_argument(box, box_format, bounds):
    batch = {"image": IMAGES[:1], "boxes": np.float32([[box, [-1] * 4]])}
    figure = jdl.show(batch)
    assert not rectangles(figure) and any("pass box_format=" in each for each in texts(figure))
    figure = jdl.show(batch, box_format=box_format)
    assert [each.get_bbox().bounds for each in rectangles(figure)] == [bounds]


def legend(figure):
    (found,) = figure.findobj(Legend)
    pairs = zip(found.get_texts(), found.get_patches())
    return {text.get_text(): patch.get_facecolor()[:3] for text, patch in pairs}


@pytest.mark.parametrize("name", ["mask", "y"])
@pytest.mark.parametrize("shape", [(16, 24), (16, 24, 1), (1, 16, 24)])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_masks_legend_has_its_colours(name, shape, channels):
    mask = np.zeros((16, 24), np.uint8)
    mask[0, :3] = 1, 11, 255
    images = np.moveaxis(IMAGES[:1], 3, channels)
    figure = jdl.show({"x": images, name: mask.reshape(1, *shape)}, classes=["sky", "road"])
    image, overlay = pictures(figure)
    np.testing.assert_array_equal(image, IMAGES[0])
    colours = legend(figure)
    assert list(colours) == [f"{name} 1: road", f"{name} 11", f"{name} 255"]
    assert len(set(colours.values())) == 3
    np.testing.assert_allclose(overlay[0, :3, :3], list(colours.values()))


def test_a_second_grey_image_is_no_mask():
    figure = jdl.show({"left": IMAGES[:1, ..., :1], "right": IMAGES[1:2, ..., :1]})
    assert [each.shape for each in pictures(figure)] == [(16, 24, 3)] * 2


def test_the_labels_of_crowded_boxes_stay_apart():
    corners = np.random.default_rng(0).uniform(0, 150, (1, 40, 2))
    objects = {"bbox": np.dstack([corners, corners + 50]), "category": np.arange(40)[None] % 3}
    batch = {"image": np.zeros((1, 200, 200, 3), np.uint8), "objects": objects}
    figure = jdl.show(batch, classes=["person", "traffic light", "ox"], box_format="xyxy")
    figure.savefig(io.BytesIO())
    tags = [each.get_window_extent() for each in figure.axes[0].texts]
    assert len(rectangles(figure)) == 40 and len(tags) > 20
    assert not any(one.overlaps(other) for one, other in itertools.combinations(tags, 2))
    assert list(legend(figure)) == ["ox", "person", "traffic light"]


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_one_hot_label_is_no_sound(smoothing):
    labels = np.eye(1000, dtype=np.float32)[[7, 999, 0]] * (1 - smoothing) + smoothing / 1000
    figure = jdl.show((IMAGES, labels))
    assert not any(axes.lines for axes in figure.axes)
    assert [axes.get_title() for axes in figure.axes[:3]] == ["7", "999", "0"]


def test_rows_and_size():
    batch = {"image": IMAGES.repeat(4, 0), "input_ids": np.ones((12, 3), int)}
    assert len(pictures(jdl.show(batch))) == 8
    figure = jdl.show(batch, rows=10, size=12)
    assert len(pictures(figure)) == 10 and figure.get_figwidth() == 12
    assert "row 9  " in texts(figure) and "row 10  " not in texts(figure)
    for name, value in {"rows": 0, "size": 224, "box_format": "xyxy"}.items():
        with pytest.raises(ValueError, match=name):
            jdl.show(batch, **{name: value})


def test_clips_sounds_and_other_fields():
    sound = np.sin(np.arange(2000, dtype=np.float32))
    figure = jdl.show({"video": IMAGES[None], "audio": sound[None], "state": np.zeros((1, 7))})
    np.testing.assert_array_equal(pictures(figure)[0][:, 26:50], IMAGES[1])
    np.testing.assert_array_equal(figure.axes[1].lines[0].get_ydata(), sound)
    assert "float64 (1, 7)" in texts(figure)


def test_learnt_tokens_are_marked(tokenizer):
    rows = [
        {"input_ids": tokenizer.encode("Two and two? Four"), "prompt_length": 4},
        {"input_ids": tokenizer.encode("Say hi"), "prompt_length": 1},
    ]
    packed = jdl.as_dataset(rows).pack(16, tokenizer.eos_token_id, mask_prompt=True)
    figure = jdl.show(whole(packed), tokenizer=tokenizer)
    marked = {(each.get_x(), int(each.get_y())) for each in rectangles(figure)}
    pieces = [
        (t.get_text(), (t.get_position()[0], int(t.get_position()[1])))
        for t in figure.axes[0].texts
    ]
    assert [text for text, place in pieces if place in marked] == [
        " Four",
        "<|endoftext|>",
        " hi",
        "<|endoftext|>",
    ]
    assert " | " in texts(figure) and "Two" in texts(figure)


def test_text_stays_text():
    awkward = r"$\frac{$ 5"
    assert awkward in texts(jdl.show({"image": IMAGES[:1], "text": [awkward]}))
    assert f"{awkward}: " in texts(jdl.show({awkward: np.zeros(2)}))


@pytest.mark.parametrize(
    "batch",
    [
        np.arange(3),
        np.zeros((0, 8, 8)),
        {},
        ["a", "b"],
        {"x": [np.zeros(2), np.zeros(3)], "y": None},
        3.5,
        {"image": [b"\xff\xd8"]},
        [{"a": 1}],
    ],
)
def test_any_batch(batch):
    assert "fields" in texts(jdl.show(batch))
