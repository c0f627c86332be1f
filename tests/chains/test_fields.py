"""map(field=)."""

import collections

import numpy as np
import pyarrow as pa
import pytest

import jax_dataloader as jdl
from tests.support import Items, Rows, assert_same_tree, count_calls, notes, whole

TEXT, SMALL = ["a", "bb", "ccc"], np.arange(3, dtype=np.uint8)
Pair = collections.namedtuple("Pair", "text small")
KINDS = {
    "columns": lambda: {"text": TEXT, "small": SMALL},
    "arrow": lambda: pa.table({"text": TEXT, "small": SMALL}),
    "samples": lambda: Rows(3, lambda i: {"text": TEXT[i], "small": SMALL[i]}),
    "stream": lambda: Items(3, lambda i: {"text": TEXT[i], "small": SMALL[i]}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batched", [False, True])
def test_the_other_fields_keep_their_dtypes(backend, kind, batched):
    fn = (lambda texts: np.array(list(map(len, texts)))) if batched else len
    dataset = jdl.as_dataset(KINDS[kind]()).map(fn, batched=batched, field="text")
    assert_same_tree(whole(dataset, backend), {"text": np.array([1, 2, 3]), "small": SMALL})
    assert [row["text"] for row in dataset] == [1, 2, 3]


def test_paths_positions_and_keys_with_dots():
    rows = [{"a": (1, Pair("x", 2)), "b.c": 3}]
    dataset = jdl.as_dataset(rows).map(str.upper, field="a.1.text").map(str, field="b.c")
    assert dataset[0] == {"a": (1, Pair("X", 2)), "b.c": "3"}
    assert rows == [{"a": (1, Pair("x", 2)), "b.c": 3}]
    doubled = jdl.as_dataset((SMALL, SMALL)).map(lambda x: 2 * x, field=1)
    assert_same_tree(whole(doubled), (SMALL, 2 * SMALL))


def test_the_dataset_keeps_its_kind():
    def given(data):
        return whole(jdl.as_dataset(data).map(len, field="text"), collate_fn=type)

    assert (given(KINDS["arrow"]()), given(KINDS["samples"]())) == (dict, list)


def test_the_other_fields_are_read_a_batch_at_a_time():
    def calls(width):
        table = pa.table({str(i): np.arange(500) for i in range(width)})
        loader = jdl.DataLoader(jdl.as_dataset(table).map(abs, field="0"), batch_size=500)
        return count_calls(lambda: list(loader))

    assert calls(11) - calls(1) < 10 * 500 / 2


def test_samples_may_differ_in_their_other_fields():
    dataset = jdl.as_dataset([{"x": 1}, {"x": 2, "y": 0}]).map(str, field="x")
    assert whole(dataset, collate_fn=list) == [{"x": "1"}, {"x": "2", "y": 0}]


def test_the_function_may_change_its_value_and_draw():
    def noisy(x):
        x += jdl.get_rng().random()
        return x

    data = {"x": np.zeros((6, 1))}
    dataset = jdl.as_dataset(data).map(noisy, field="x")
    pairs = np.concatenate([batch["x"] for batch in jdl.DataLoader(dataset, batch_size=2)])
    assert_same_tree(whole(dataset)["x"], pairs)
    assert len(set(pairs.ravel())) == 6 and not data["x"].any()


def test_mistakes():
    dataset = jdl.as_dataset({"input_ids": [[1], [2]], "n": [1, 0]})
    for mistyped in dataset.map(list, field="ids"), dataset.map(list, field="ids").pack(4, 50256):
        with pytest.raises(ValueError, match=r"no field 'ids'. Their fields are \['input_ids'"):
            whole(mistyped)
    with pytest.raises(TypeError, match="returned None"):
        whole(dataset.map(lambda n: None, field="n"))
    with pytest.raises(TypeError, match="field"):
        dataset.map(list, field=["n"])
    with pytest.raises(ZeroDivisionError) as caught:
        whole(dataset.map(lambda n: 1 // n, field="n"))
    assert "row 1" in notes(caught)
