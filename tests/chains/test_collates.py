"""Fixed shapes on any axis, and fields beside tokens."""

import numpy as np
import pyarrow as pa
import pytest

import jax_dataloader as jdl
from tests.support import assert_same_tree, whole


def test_shapes(backend):
    rows = [
        {"image": np.ones((1, 2, 1)), "boxes": [], "mel": np.ones((2, 3)), "n": 1},
        {"image": np.ones((2, 1, 1)), "boxes": [[1, 2]], "mel": np.ones((1, 1)), "n": 2},
    ]
    shapes = {"image": (3, 3, 1), "boxes": (2, 2), "mel": (None, [2, 4, 8])}
    batch, masks = whole(rows, backend, collate_fn=jdl.PadCollate(shapes=shapes, return_mask=True))
    assert batch["image"][..., 0].tolist() == [
        [[1, 1, 0], [0] * 3, [0] * 3],
        [[1, 0, 0], [1, 0, 0], [0] * 3],
    ]
    assert batch["boxes"].tolist() == [[[0, 0], [0, 0]], [[1, 2], [0, 0]]]
    assert batch["mel"].shape == (2, 2, 4)
    for name in shapes:
        assert_same_tree(masks[name], batch[name] > 0)
    assert whole(rows[:1], backend, collate_fn=jdl.PadCollate(shapes=shapes))["boxes"].shape == (
        1,
        2,
        2,
    )


def test_shapes_and_truncation_on_the_left():
    collate = jdl.PadCollate(shapes={"x": (3, 2)}, side="left", max_length=2, truncate_side="left")
    assert collate([{"x": [[1], [2], [3]]}])["x"].tolist() == [[[0, 0], [0, 2], [0, 3]]]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_a_row_that_doesnt_fit_is_named(form):
    data = form([{"x": [[1, 2]] * (3 if i == 5 else 1)} for i in range(8)])
    with pytest.raises(
        ValueError, match=r"'x': row 5 has shape \(3, 2\), but shapes allows \(2, 2\)"
    ):
        list(jdl.DataLoader(data, batch_size=4, collate_fn=jdl.PadCollate(shapes={"x": (2, 2)})))
    with pytest.raises(ValueError, match="3 axes, but its rows have 2"):
        whole(data, collate_fn=jdl.PadCollate(shapes={"x": (9, 9, 9)}))


DOCUMENTS = [
    {"input_ids": [1, 2, 3], "advantage": [0.1, 0.2, 0.3], "label": 7, "id": "a"},
    {"input_ids": [4], "advantage": [0.4], "label": 8, "id": "b"},
]


def test_kept_fields_of_a_causal_batch(backend):
    collate = jdl.CausalLMCollate(9, keep=["advantage", "label", "id"])
    expected = {
        "inputs": np.array([[1, 2, 3], [4, 9, 9]]),
        "targets": np.array([[2, 3, 9], [9, -100, -100]]),
        "advantage": np.array([[0.2, 0.3, 0], [0, 0, 0]]),
        "label": np.array([7, 8]),
        "id": ["a", "b"],
    }
    assert_same_tree(whole(DOCUMENTS, backend, collate_fn=collate), expected)
    with pytest.raises(ValueError, match="one number for each token"):
        collate([{**DOCUMENTS[0], "advantage": [1.0]}])


@pytest.mark.parametrize("split", [False, True])
def test_a_number_for_each_token_is_packed_with_its_target(split):
    documents = [{"input_ids": np.arange(1, n) + 10 * n} for n in range(2, 9)]
    documents = [{**each, "weight": each["input_ids"] / 2} for each in documents]
    batch = whole(jdl.as_dataset(documents).pack(8, 0, split=split, keep=["weight"]))
    assert_same_tree(batch["weight"], batch["targets"].clip(0) / 2)


def test_a_template_that_marks_no_assistant_token():
    with pytest.warns(UserWarning, match="template marks no assistant token") as caught:
        jdl.CausalLMCollate(0, loss_mask="assistant_masks")(
            [{"input_ids": [1], "assistant_masks": [0]}]
        )
    assert "length" not in str(caught[0].message).replace("mask_prompt", "")
