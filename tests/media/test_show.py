"""What `show` draws is read back from the figure."""

import io

import numpy as np
import pytest
from matplotlib.image import AxesImage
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


@pytest.mark.parametrize("box", [[12, 4, 18, 8], [12, 4, 6, 4], [0.25, 0.5, 0.5, 0.75]])
def test_masks_and_boxes(box):
    mask = np.zeros((1, 16, 24), np.uint8)
    mask[0, 4:8, 12:18] = 15
    figure = jdl.show({"mask": mask, "image": IMAGES[:1], "boxes": np.float32([[box, [0] * 4]])})
    np.testing.assert_array_equal(pictures(figure)[1][..., 3] > 0, mask[0] > 0)
    assert [each.get_bbox().bounds for each in rectangles(figure)] == [(11.5, 3.5, 6, 4)]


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
