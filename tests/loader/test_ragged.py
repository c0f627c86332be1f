import json

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import ROOT, assert_same_tree, whole


@pytest.mark.parametrize("container", [list, Dataset.from_list])
def test_nested_samples_pad_on_every_axis(backend, container):
    samples = [
        {"text": {"words": {"ids": [[1, 2], [3]]}, "raw": ["a", "b"]}, "linking": [0.5], "y": 1},
        {"text": {"words": {"ids": [[4]]}, "raw": ["c"]}, "linking": [1.5, 2.5, 3.5], "y": 0},
    ]
    collate = jdl.PadCollate({"text": -1}, fields="linking", max_length=2, return_mask=True)
    ids, linking = (
        np.array([[[1, 2], [3, -1]], [[4, -1], [-1, -1]]]),
        np.array([[0.5, 0], [1.5, 2.5]]),
    )
    rows = np.ones(2, bool)
    expected = jdl.Padded(
        {
            "text": {"words": {"ids": ids}, "raw": [["a", "b"], ["c"]]},
            "linking": linking,
            "y": np.array([1, 0]),
        },
        {"text": {"words": {"ids": ids > 0}, "raw": rows}, "linking": linking > 0, "y": rows},
    )
    assert_same_tree(whole(container(samples), backend, collate_fn=collate), expected)


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=5),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, 4]),
)
def test_padding_matches_numpy(shapes, side, limit, multiple):
    rows = [np.arange(a * b, dtype=np.int16).reshape(a, b) for a, b in shapes]
    cut = [row[:limit] for row in rows]
    target = np.max([row.shape for row in cut], 0)
    target[0] += -target[0] % (multiple or 1)
    gaps = [[(n, 0) if side == "left" else (0, n) for n in target - row.shape] for row in cut]
    expected = np.stack([np.pad(row, gap, constant_values=-7) for row, gap in zip(cut, gaps)])
    collate = jdl.PadCollate(-7, side=side, max_length=limit, pad_to_multiple_of=multiple)
    table = pa.table(
        {"x": pa.array([row.tolist() for row in rows], pa.list_(pa.list_(pa.int16())))}
    )
    assert_same_tree(collate(rows), expected)
    assert_same_tree(whole(table, collate_fn=collate)["x"], expected)


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (jdl.PadCollate(-1), "'x' with pad_value=-1.*uint8"),
        (jdl.PadCollate(0.5), "'x' with pad_value=0.5"),
        (jdl.PadCollate({"z": 1}), "no field 'z'"),
        (jdl.PadCollate(buckets=[1]), "'x'.*length 2"),
        (jdl.FieldCollate({"x.y": list}), "no field 'x.y'"),
        (jdl.Compose(jdl.PadCollate(), jdl.Cast({"uint8": "int8"})), "'x'.*200"),
    ],
)
def test_errors_name_the_field(backend, collate, message):
    with pytest.raises(ValueError, match=message):
        whole([{"x": np.uint8([1, 200])}, {"x": np.uint8([3])}], backend, collate_fn=collate)


def test_field_rules_on_arrow(backend):
    ids = pa.array([[1], [2, 3]], pa.list_(pa.int32()))
    table = pa.table(
        {
            "t": pa.StructArray.from_arrays([ids, ids], ["ids", "raw"]),
            "w": np.float32([1, 2]),
            "l": ids,
        }
    )
    rules = jdl.FieldCollate({"t.ids": jdl.PadCollate(), "t.raw": repr, "l": repr})
    expected = {
        "t": {"ids": np.int64([[1, 0], [2, 3]]), "raw": "[[1], [2, 3]]"},
        "w": np.float32([1, 2]),
    }
    for dataset in (table, Dataset(table)):
        batch = whole(dataset, backend, collate_fn=jdl.Compose(rules, jdl.Cast({"int32": "int64"})))
        assert_same_tree(batch, {**expected, "l": "[[1], [2, 3]]"})


def test_compose_may_tokenize_first(backend):
    collate = jdl.Compose(lambda texts: [list(text.encode()) for text in texts], jdl.PadCollate())
    assert whole(["ab", "c"], backend, collate_fn=collate).tolist() == [[97, 98], [99, 0]]


@pytest.mark.parametrize(
    ("samples", "options", "inputs", "targets"),
    [
        ([[0, 1, 2], [4]], {}, [[0, 1, 2], [4, 9, 9]], [[1, 2, 9], [9, -100, -100]]),
        ([[1, 9, 2, 3]], {}, [[1, 9, 2, 3]], [[9, 2, 3, 9]]),
        ([[1, 2, 3, 4]], {"allowed_max_length": 2}, [[1, 2]], [[2, 3]]),
        ([[1], []], {"buckets": [2, 8]}, [[1, 9], [9, 9]], [[9, -100], [-100, -100]]),
        ([[1, 2, 3, 4]], {"mask_prompt": True}, [[1, 2, 3, 4]], [[-100, -100, 4, 9]]),
    ],
)
def test_causal_lm(backend, samples, options, inputs, targets):
    prompt = {"prompt_length": 3} if options.get("mask_prompt") else {}
    records = [{"input_ids": sample, **prompt} for sample in samples]
    plain = (
        [] if options.get("mask_prompt") else [samples, [np.array(s, np.int64) for s in samples]]
    )
    for dataset in (records, Dataset(pa.Table.from_pylist(records)), *plain):
        batch = whole(dataset, backend, collate_fn=jdl.CausalLMCollate(9, **options))
        assert_same_tree(batch, (np.array(inputs), np.array(targets)))


def test_unsigned_tokens_get_signed_targets(backend):
    batch = whole(
        [np.uint16([65535, 1]), np.uint16([2])], backend, collate_fn=jdl.CausalLMCollate(50256)
    )
    assert_same_tree(
        batch, (np.uint16([[65535, 1], [2, 50256]]), np.int32([[1, 50256], [50256, -100]]))
    )


def test_a_transformers_collator(backend, tokenizer):
    from transformers import DataCollatorWithPadding

    collate = jdl.on_samples(DataCollatorWithPadding(tokenizer, return_tensors="np"))
    batch = whole(
        Dataset.from_dict({"input_ids": [[1, 2], [3]]}), backend, collate_fn=collate, pad_batches=3
    )
    assert batch.data["input_ids"].tolist() == [[1, 2], [3, 50256], [1, 2]]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=40), st.integers(1, 3))
def test_buckets_are_the_best_and_cover_every_row(lengths, count):
    from itertools import combinations

    def cells(widths):
        return sum(min(w for w in widths if w >= n) for n in lengths)

    sampler = jdl.BucketBatchSampler(lengths, max_tokens=80, num_buckets=count)
    *lower, top = sorted({max(n, 1) for n in lengths})
    assert cells(sampler.boundaries) == min(
        cells((*c, top)) for c in combinations(lower, min(count - 1, len(lower)))
    )
    batches = list(sampler)
    assert len(batches) == len(sampler) and sorted(sum(batches, [])) == list(range(len(lengths)))
    for batch in batches:
        (width,) = {min(w for w in sampler.boundaries if w >= lengths[i]) for i in batch}
        assert width * len(batch) <= 80


def test_sequence_lengths():
    dataset = Dataset.from_dict(
        {"a": [[1], [], [2, 3]], "s": [{"b": [1, 2]}] * 3, "text": ["abc", "", "d"]}
    )
    assert jdl.sequence_lengths(dataset.select([2, 0]), "a").tolist() == [2, 1]
    assert jdl.sequence_lengths(jdl.Subset(dataset, [1]), "s.b").tolist() == [2]
    assert jdl.sequence_lengths(dataset, "text").tolist() == [3, 0, 1]
    assert jdl.sequence_lengths([([1, 2], 0), ([3], 1)]).tolist() == [2, 1]
    with pytest.raises(ValueError, match=r"field=.*\['a', 's.b'\]"):
        jdl.sequence_lengths(dataset)


@given(st.lists(st.lists(st.integers(0, 9), max_size=9), min_size=1, max_size=20))
def test_packing_keeps_every_document(documents):
    documents = [*documents, [1]]  # so that some has a target
    found = []
    for row in jdl.PackedDataset(documents, 6, pad_token_id=9, truncate=True):
        assert (row["targets"][row["segment_ids"] == 0] == -100).all()
        for segment in range(1, row["segment_ids"].max() + 1):
            inputs, targets, positions = (
                row[k][row["segment_ids"] == segment].tolist()
                for k in ("inputs", "targets", "positions")
            )
            assert positions == list(range(len(inputs)))
            found.append((inputs, targets))
    expected = [(d[:6], [*d[1:], -100 if d[-1] == 9 else 9][:6]) for d in documents if d]
    assert sorted(found) == sorted(expected)


def test_packed_batches(backend):
    records = [{"input_ids": [1, 2, 3], "prompt_length": 2}, {"input_ids": [4], "prompt_length": 0}]
    expected = {
        "inputs": np.int32([[1, 2, 3, 4, 9]]),
        "targets": np.int32([[-100, 3, 9, 9, -100]]),
        "segment_ids": np.int32([[1, 1, 1, 2, 0]]),
        "positions": np.int32([[0, 1, 2, 0, 0]]),
    }
    assert_same_tree(
        whole(jdl.PackedDataset(Dataset.from_list(records), 5, 9, mask_prompt=True), backend),
        expected,
    )
    with pytest.raises(ValueError, match="Document 0 has 3 tokens.*truncate=True"):
        jdl.PackedDataset(records, 2, 50256, mask_prompt=True)


def test_instruction_data_targets(tokenizer):
    path = ROOT.parent / "shared/data/instruction-data.json"
    if not path.exists():
        pytest.skip("instruction-data.json is not distributed with the project")
    texts = [
        "\n\n".join(filter(None, record.values())) for record in json.loads(path.read_text("utf-8"))
    ]
    dataset = Dataset.from_dict({"input_ids": tokenizer(texts)["input_ids"]})
    lengths = jdl.sequence_lengths(dataset)
    sampler = jdl.BucketBatchSampler(lengths, 8, num_buckets=5)
    loader = jdl.DataLoader(
        dataset,
        batch_sampler=sampler,
        collate_fn=jdl.CausalLMCollate(50256, buckets=sampler.boundaries),
    )
    inputs = [batch[0] for batch in loader]
    assert lengths.sum() == 29_925 and len({batch.shape[1] for batch in inputs}) == 5
    assert 1 - lengths.sum() / sum(batch.size for batch in inputs) <= 0.11
    assert len(jdl.PackedDataset(dataset, 256, 50256)) <= 118


def test_rows_that_are_ragged_inside(backend):
    import tensorflow as tf

    rows = [[[1], [2, 3]], [[4]]]
    table = pa.table({"x": pa.array(rows, pa.list_(pa.list_(pa.int32())))})
    for dataset in (
        jdl.ConcatDataset([table]),
        tf.data.Dataset.from_tensor_slices({"x": tf.ragged.constant(rows)}),
    ):
        batch = whole(dataset, backend, collate_fn=jdl.PadCollate())
        assert_same_tree(batch, {"x": np.int32([[[1, 0], [2, 3]], [[4, 0], [0, 0]]])})


@given(st.lists(st.tuples(*[st.integers(1, 3)] * 3), min_size=1, max_size=4))
def test_arrays_that_differ_on_any_axes_are_padded_as_numpy_pads_them(shapes):
    rows = [np.arange(1, 1 + np.prod(shape), dtype=np.uint8).reshape(shape) for shape in shapes]
    most = np.max(shapes, 0)
    expected = np.stack([np.pad(row, [(0, n) for n in most - row.shape]) for row in rows])
    assert_same_tree(jdl.PadCollate()([{"x": row} for row in rows]), {"x": expected})


def test_a_grey_image_among_coloured_ones_is_named_by_its_shape():
    with pytest.raises(ValueError, match=r"'x'.*shapes \(4, 4, 3\) and \(4, 4\)"):
        jdl.PadCollate()([{"x": np.ones((4, 4, 3))}, {"x": np.ones((4, 4))}])
