"""Just the right tokens are learnt: no second end token, no padding, and no filler."""

import ast
import json

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.support import BACKENDS, ROOT, assert_same_tree, notes, whole

END, BREAK = 9, 8
WAYS = {
    "collate": lambda rows, **options: jdl.CausalLMCollate(END, **options)(rows)[1],
    "PackedDataset": lambda rows, **options: whole(jdl.PackedDataset(rows, 6, END, **options))[
        "targets"
    ],
    "pack": lambda rows, **options: whole(jdl.as_dataset(rows).pack(6, END, **options))["targets"],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("tokens", "mask", "learnt"),
    [
        ([1, 2, END], None, [2, END]),
        ([END, 1, 2], None, [1, 2, END]),
        ([1, END, 2], None, [END, 2, END]),
        ([1, 2, END, BREAK], [0, 1, 1, 1], [2, END, BREAK]),
        ([1, 2, END, BREAK], [0, 1, 1, 0], [2, END]),
        ([1, END, 2, 3], [0, 0, 1, 1], [2, 3, END]),
        ([1, 2, END, 3, 4], [0, 1, 1, 0, 1], [2, END, 4, END]),
        ([END, 1, 2], [1, 1, 1], [1, 2, END]),
    ],
)
def test_one_end_token_is_learnt(way, tokens, mask, learnt):
    row = {"input_ids": tokens} | ({"assistant_masks": mask} if mask else {})
    targets = WAYS[way]([row, row], loss_mask=mask and "assistant_masks")
    assert targets[targets != -100].tolist() == 2 * learnt


def test_an_answer_that_ends_in_its_end_token_and_a_line_break():
    rows = [{"input_ids": [1, END, 2, end, BREAK], "prompt_length": 2} for end in (END, 3)]
    assert WAYS["collate"](rows, mask_prompt=True).tolist() == [
        [-100, 2, END, BREAK, -100],
        [-100, 2, 3, BREAK, END],
    ]


def test_labels_and_masks_are_padded_as_transformers_pads_them(backend, tokenizer):
    from transformers import DataCollatorForSeq2Seq

    options = {"return_special_tokens_mask": True, "return_token_type_ids": True}
    rows = [dict(tokenizer(text, **options)) for text in ("one two three", "four")]
    rows = [row | {"labels": row["input_ids"]} for row in rows]
    expected = DataCollatorForSeq2Seq(tokenizer, return_tensors="np")(rows)
    batch = whole(rows, backend, collate_fn=jdl.PadCollate(50256))
    assert_same_tree(batch, {name: expected[name] for name in batch})
    assert batch["labels"][1, 1:].tolist() == [-100, -100]


@pytest.mark.parametrize("texts", [["one two three", "four"], ["one two", "three four"]])
def test_offsets_are_padded_as_the_tokenizer_pads_them(tokenizer, texts):
    rows = [dict(tokenizer(text, return_offsets_mapping=True)) for text in texts]
    expected = tokenizer(texts, return_offsets_mapping=True, padding=True, return_tensors="np")
    assert_same_tree(whole(rows, collate_fn=jdl.PadCollate(50256)), dict(expected))


def padding_of(collate, **fields):
    short = {name: values[:1] for name, values in fields.items()}
    return {name: array[1, -1] for name, array in collate([fields, short]).items()}


def test_a_dict_of_values_decides():
    fields = {"input_ids": [1, 2], "labels": [1, 2], "loss_mask": [1, 1]}
    found = padding_of(jdl.PadCollate({"input_ids": 7, "labels": -1}), **fields)
    assert found == {"input_ids": 7, "labels": -1, "loss_mask": 0}
    assert padding_of(jdl.PadCollate({"input_ids": 7}), **fields)["labels"] == -100


@pytest.mark.parametrize("token", [0, 9])
def test_labels_are_padded_alike_whatever_their_lengths(backend, token):
    rows = [{"input_ids": [1] * a, "labels": [3] * b} for a, b in [(2, 2), (1, 1), (2, 2), (1, 3)]]
    loader = jdl.DataLoader(rows, backend, 2, collate_fn=jdl.PadCollate(token))
    expected = [[[3, 3], [3, -100]], [[3, 3, -100], [3, 3, 3]]]
    assert [batch["labels"].tolist() for batch in loader] == expected


@pytest.mark.parametrize(
    "expected",
    [
        {"input_ids_chosen": 7, "attention_mask_chosen": 0},
        {"prompt_ids": 7, "prompt_mask": 0, "labels": -100},
        {"input_ids": 7, "targets": 7},
        {"input_ids": 7, "ner_tags": -100},
        {"input_ids": 7, "loss_weights": 0, "segment_ids": 0},
        {"input_ids_chosen": 7, "token_type_ids_chosen": 0},
    ],
)
def test_a_token_for_unknown_fields_is_refused_with_a_dict(expected):
    fields = dict.fromkeys(expected, [1, 1])
    with pytest.raises(ValueError, match="can't tell") as caught:
        jdl.PadCollate(7)([fields, fields])  # though this batch needs no padding
    offer = ast.literal_eval(str(caught.value).partition("pass it: ")[2])
    assert padding_of(jdl.PadCollate(offer), **fields) == expected


@pytest.mark.parametrize(
    "pad_value, options",
    [(50256, {"max_length": 9}), ({"input_ids": 50256, "labels": -100}, {"pad_to_multiple_of": 4})],
)
def test_a_translations_labels_are_padded_as_transformers_does(pad_value, options):
    from transformers import AutoTokenizer, DataCollatorForSeq2Seq

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    multiple = options.get("pad_to_multiple_of")
    theirs = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=multiple, return_tensors="np")
    rows = [
        {"input_ids": [5] * n, "attention_mask": [1] * n, "labels": [6] * m}
        for n, m in ((3, 1), (6, 2))
    ]
    assert_same_tree(jdl.PadCollate(pad_value, **options)(rows), dict(theirs(rows)))


def test_a_token_pads_only_tokens():
    fields = {"input_ids": [1, 2], "advantages": [0.5, 0.5], "position_ids": [0, 1]}
    expected = {"input_ids": 7, "advantages": 0, "position_ids": 0}
    assert padding_of(jdl.PadCollate(7), **fields) == expected
    assert padding_of(jdl.PadCollate(7), prompt=[1, 2]) == {"prompt": 7}
    assert padding_of(jdl.PadCollate(-1), x=[0.5, 1], y=[1, 2]) == {"x": -1, "y": -1}
    row = {"chosen": dict.fromkeys(["input_ids", "attention_mask", "labels"], [1])}
    batch = jdl.PadCollate({"chosen": 7}, buckets=[2])([row])
    assert [array.tolist() for array in batch["chosen"].values()] == [
        [[1, 7]],
        [[1, 0]],
        [[1, -100]],
    ]
    with pytest.raises(ValueError, match="'mask'.*a dict"):
        padding_of(jdl.PadCollate(7, fields="ids", max_length=4), ids=[1, 2], mask=[1, 1])


def test_labels_for_each_class_are_not_cut():
    rows = [{"input_ids": [1, 2, 3], "labels": [0, 1, 0, 1]}]
    with pytest.raises(ValueError, match="'labels'.*fields="):
        jdl.PadCollate(7, max_length=2)(rows)
    for collate in (jdl.PadCollate(7), jdl.PadCollate(7, fields="input_ids", max_length=2)):
        assert collate(rows)["labels"].tolist() == [[0, 1, 0, 1]]


def test_masks_get_the_width_of_their_tokens():
    rows = [{"input_ids": [1, 2, 3], "attention_mask": [1, 1, 1]}]
    with pytest.raises(ValueError, match="'attention_mask'.*another width"):
        jdl.PadCollate(7, fields="input_ids", max_length=2)(rows)
    batch = jdl.PadCollate(7, fields=list(rows[0]), max_length=2)(rows)
    assert [array.tolist() for array in batch.values()] == [[[1, 2]], [[1, 1]]]


@pytest.mark.parametrize("missing", [None, "NaN"])
@pytest.mark.parametrize("length", [1, 3])
def test_a_missing_number_is_named(tmp_path, missing, length):
    rows = [{"t": [1, missing, 3]}, {"t": [1] * length}]
    with pytest.raises(ValueError, match=f"'t': row 0 has {missing!r}"):
        jdl.PadCollate()(rows)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(ValueError, match=f"'t': .* has {missing!r}"):
        whole(jdl.FileDataset(tmp_path), collate_fn=jdl.PadCollate(buckets=[4], fields="t"))


def test_prefixed_and_unsigned_labels():
    tokens = np.uint16([1, 65535])
    fields = {"chosen_input_ids": tokens, "chosen_labels": tokens, "chosen_mask": [True, True]}
    expected = {"chosen_input_ids": 50256, "chosen_labels": -100, "chosen_mask": False}
    assert padding_of(jdl.PadCollate(50256), **fields) == expected
    assert jdl.PadCollate(50256)([fields])["chosen_labels"].tolist() == [[1, 65535]]


@pytest.mark.parametrize("options", [{}, {"pad_to_multiple_of": 2}])
def test_labels_beside_images(backend, options):
    rows = [{"image": np.ones((2, 2), np.uint8), "labels": labels} for labels in ([1, 2], [3])]
    batch = whole(rows, backend, collate_fn=jdl.PadCollate(-1, fields=["labels"], **options))
    expected = {"image": np.ones((2, 2, 2), np.uint8), "labels": np.array([[1, 2], [3, -1]])}
    assert_same_tree(batch, expected)


def test_a_field_that_fields_leaves_out_is_not_padded_by_a_guess():
    rows = [{"image": np.ones(n, np.uint8), "labels": [n] * n} for n in (2, 1)]
    with pytest.raises(ValueError, match="'image'.*a dict"):
        jdl.PadCollate(-1, fields=["labels"])(rows)
    assert jdl.PadCollate({"labels": -1})(rows)["image"].tolist() == [[1, 1], [1, 0]]


DOCUMENTS = [np.arange(1, 8, dtype=np.int32)] * 21  # 147 targets, in 11 rows of 16


def renamed(row):
    return {"labels": row["targets"], "segments": row["segment_ids"]}


def selected(packed):
    return packed.select_columns(labels="targets", segments="segment_ids")


STEPS = {
    "select_columns": selected,
    "map": lambda packed: packed.map(renamed),
    "batched": lambda packed: packed.map(renamed, batched=True),
    "map and filter": lambda packed: packed.map(renamed).filter(lambda row: row["segments"].any()),
    "flat_map": lambda packed: packed.flat_map(lambda row: [renamed(row)]),
    "take": lambda packed: selected(packed.take(11)),
    "repeat": lambda packed: selected(packed).repeat(1),
}
PACKERS = {
    "pack": lambda: jdl.as_dataset(DOCUMENTS).pack(16, 0),
    "PackedDataset": lambda: jdl.PackedDataset(DOCUMENTS, 16, 0),
}


def count_targets(dataset, backend="jax", shards=1, **options):
    batches = [
        batch
        for shard in range(shards)
        for batch in jdl.DataLoader(
            dataset, backend, 8, pad_batches=True, num_shards=shards, shard_index=shard, **options
        )
    ]
    labels, segments = (
        np.stack([b.data[name] for b in batches]) for name in ("labels", "segments")
    )
    assert labels.dtype == np.int32 and np.array_equal(segments > 0, labels != -100)
    assert np.array_equal(segments.any(-1), [batch.mask for batch in batches])
    return np.count_nonzero(segments)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("packer", PACKERS)
def test_no_step_exposes_the_filler(packer, step, shards):
    assert count_targets(STEPS[step](PACKERS[packer]()), shards=shards) == 147


@pytest.mark.parametrize("options", [{}, {"collate_fn": jdl.on_samples(jdl.default_collate)}])
def test_filler_on_each_backend(backend, options):
    assert count_targets(selected(PACKERS["pack"]()), backend, **options) == 147


def test_filler_in_worker_processes():
    dataset = STEPS["flat_map"](PACKERS["pack"]()).map(dict)
    assert count_targets(dataset, num_workers=1, worker_type="process") == 147


def test_filler_of_token_files(tmp_path):
    np.arange(1, 50, dtype=np.uint16).tofile(tmp_path / "a.bin")
    assert count_targets(selected(jdl.TokenDataset(tmp_path, 16, dtype="u2"))) == 48


def test_filler_of_joined_datasets():
    packed = selected(PACKERS["PackedDataset"]())
    assert count_targets(jdl.ConcatDataset([packed, packed])) == 2 * 147


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("packer", PACKERS)
def test_a_save_remembers_its_filler(tmp_path, packer, shuffle):
    PACKERS[packer]().save(tmp_path / "rows", rows_per_file=4)
    assert count_targets(selected(jdl.FileDataset(tmp_path / "rows")), shuffle=shuffle) == 147
    narrow = jdl.FileDataset(tmp_path / "rows", columns=["targets", "segment_ids"])
    narrow.map(renamed).save(tmp_path / "renamed")
    assert count_targets(jdl.FileDataset(tmp_path / "renamed"), shuffle=shuffle) == 147


def test_a_stored_save_has_its_filler():
    assert count_targets(jdl.FileDataset(ROOT / "tests/fixtures/save-1-packed")) == 147


def needs_a_document(row):
    return renamed(row) | {"share": 1 / int(row["segment_ids"].max())}


def test_a_step_that_refuses_the_filler(tmp_path):
    dataset = PACKERS["pack"]().map(needs_a_document)
    with pytest.raises(ZeroDivisionError) as caught:
        count_targets(dataset)
    assert "filler row" in notes(caught)
    assert len(list(jdl.DataLoader(dataset, batch_size=8, drop_last=True))) == 1
    dataset.save(tmp_path)
    assert len(whole(jdl.FileDataset(tmp_path))["labels"]) == 11
    with pytest.raises(ValueError, match="no filler row.*ZeroDivisionError"):
        count_targets(jdl.FileDataset(tmp_path))


@pytest.mark.filterwarnings("ignore:Skipped")
def test_filler_takes_the_place_of_a_skipped_row_of_a_mixture():
    def refuses_twos(row):
        if (row["inputs"] == 2).any():
            raise ValueError("damaged")
        return renamed(row)

    sources = [jdl.as_dataset([[token] * 4]).pack(4, 0) for token in (1, 2)]
    dataset = jdl.MixedDataset(sources, [1, 1]).map(refuses_twos)
    batch = next(jdl.DataLoader(dataset, batch_size=4, on_error="skip"))
    assert batch["labels"].tolist() == 2 * [[1, 1, 1, 0]] + 2 * [[-100] * 4]


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_labels_for_each_class_are_left_as_they_are(dtype):
    rows = [{"input_ids": [1] * n, "labels": np.array([0, 1, 1], dtype)} for n in (1, 3)]
    for collate in jdl.PadCollate(), jdl.PadCollate(7, max_length=3):
        assert_same_tree(collate(rows)["labels"], np.array([[0, 1, 1]] * 2, dtype))
    with pytest.raises(ValueError, match="'labels'.*fields="):
        jdl.PadCollate(buckets=[4])(rows)
    both = jdl.PadCollate(fields=list(rows[0]), buckets=[4])
    assert both(rows)["labels"].tolist() == [[0, 1, 1, -100]] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_whose_floats_beside_tokens_are_all_empty(backend):
    rows = [{"input_ids": [1, 2], "rewards": each} for each in ([0.5], [0.25, 1.5], [], [])]
    loader = jdl.DataLoader(rows, backend, batch_size=2, collate_fn=jdl.PadCollate(9))
    assert [batch["rewards"].tolist() for batch in loader] == [[[0.5, 0], [0.25, 1.5]], [[], []]]
