"""No token is assumed, no mask ignored, and nothing learnt from filler."""

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.support import first, whole

WAYS = {
    "collate": lambda rows, backend, **options: whole(
        rows, backend, collate_fn=jdl.CausalLMCollate(**options)
    )[1],
    "PackedDataset": lambda rows, backend, **options: whole(
        jdl.PackedDataset(rows, 3, **options), backend
    )["targets"],
    "pack": lambda rows, backend, **options: whole(
        jdl.as_dataset(rows).pack(3, **options), backend
    )["targets"],
}
MASKS = {
    "labels": [-100, -100, 3],
    "assistant_masks": [0, 0, 1],
    "loss_mask": [0, 0, 1],
    "attention_mask": [1, 1, 0],
    "prompt_length": 2,
}
HARMLESS = {"input_ids": [1, 2, 3], "labels": [1, 2, 3], "attention_mask": [1, 1, 1]}


@pytest.mark.parametrize("way", WAYS)
def test_the_padding_token_is_required(way):
    with pytest.raises(TypeError, match="pad_token_id.*50256"):
        WAYS[way]([[1, 2, 3]], "jax")


@pytest.mark.parametrize("way", WAYS)
def test_a_field_named_loss_mask_is_used(way):
    rows = [{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}]
    assert WAYS[way](rows, "jax", pad_token_id=9).tolist() == [[-100, 3, 9]]
    assert WAYS[way](rows, "jax", pad_token_id=9, loss_mask=False).tolist() == [[2, 3, 9]]


@pytest.mark.filterwarnings("ignore:A document has no target")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("hidden", "others"), [(3, 0), (1000, 50)])
def test_data_with_no_targets_is_refused(way, hidden, others):
    def rows(count, mask):
        return count * [{"input_ids": [1, 2, 3], "loss_mask": mask}]

    def read(data):
        if way == "collate":
            return list(jdl.DataLoader(data, batch_size=2, collate_fn=jdl.CausalLMCollate(9)))
        packed = jdl.as_dataset(data).pack(3, 9) if way == "pack" else jdl.PackedDataset(data, 3, 9)
        return list(jdl.DataLoader(packed, batch_size=500))

    with pytest.raises(ValueError, match="None of the first .* has a target.*ChatTokens"):
        read(rows(hidden + others, [0, 0, 0]) + rows(others, [1, 1, 1]))
    assert read(rows(hidden - 1, [0, 0, 0]) + rows(1, [1, 1, 1]))


@pytest.mark.parametrize("name", [name for name in MASKS if name != "loss_mask"])
@pytest.mark.parametrize("way", WAYS)
def test_an_unused_mask_is_refused(backend, way, name):
    rows = [{"input_ids": [1, 2, 3], name: MASKS[name]}]
    with pytest.raises(ValueError, match=f"'{name}'.*loss_mask=False"):
        WAYS[way](rows, backend, pad_token_id=9)
    assert WAYS[way](rows, backend, pad_token_id=9, loss_mask=False).tolist() == [[2, 3, 9]]
    assert WAYS[way]([HARMLESS], backend, pad_token_id=9).tolist() == [[2, 3, 9]]


def test_a_second_mask_must_hide_no_more_than_the_one_in_use():
    collate = jdl.CausalLMCollate(9, loss_mask="labels")
    row = {"input_ids": [1, 2, 3], **MASKS, "attention_mask": [1, 1, 1]}
    assert collate([row])[1].tolist() == [[-100, 3, 9]]
    with pytest.raises(ValueError, match="'attention_mask'"):
        collate([{**row, "attention_mask": [1, 1, 0]}])


def test_an_unused_mask_is_not_skipped():
    rows = [HARMLESS, {**HARMLESS, "labels": MASKS["labels"]}]
    with pytest.raises(ValueError, match="'labels'"):
        whole(jdl.PackedDataset(rows, 3, 9), on_error="skip")


@pytest.mark.parametrize("name", MASKS)
def test_a_save_with_a_mask_is_refused(tmp_path, name):
    jdl.as_dataset([{"input_ids": [1, 2, 3], name: MASKS[name]}]).save(tmp_path / "masked")
    jdl.as_dataset([HARMLESS]).save(tmp_path / "plain")
    for tokens in (
        jdl.TokenDataset(tmp_path / "masked", 2, loss_mask=False),
        jdl.TokenDataset(tmp_path / "plain", 2),
    ):
        assert tokens[0]["targets"].tolist() == [2, 3]
    with pytest.raises(ValueError, match=f"'{name}'.*loss_mask=False"):
        jdl.TokenDataset(tmp_path / "masked", 2)


def targets_of_samples(samples):
    return np.stack([sample["targets"] for sample in samples])


@pytest.mark.parametrize("shard", [0, 1])
def test_filler_has_no_targets(backend, tmp_path, shard):
    np.uint16([1, 2, 9]).tofile(tmp_path / "a.bin")
    collate = jdl.CausalLMCollate(9, -1)
    for dataset, collate_fn in (
        ([[1, 2]], jdl.Compose(collate, lambda pair: pair[1])),
        (jdl.PackedDataset([[1, 2]], 2, 9, -1), jdl.on_samples(targets_of_samples)),
        (jdl.as_dataset([[1, 2]]).pack(2, 9, -1), jdl.on_batch(lambda batch: batch["targets"])),
        (jdl.TokenDataset(tmp_path, 2, dtype="u2", ignore_index=-1), None),
    ):
        options = {"pad_batches": True, "num_shards": 2, "shard_index": shard}
        (batch,) = jdl.DataLoader(dataset, backend, 3, collate_fn=collate_fn, **options)
        targets = batch.data if collate_fn else batch.data["targets"]
        assert targets.tolist() == [[-1, -1] if shard else [2, 9], [-1, -1], [-1, -1]]
        assert batch.mask.tolist() == [not shard, False, False]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_the_copy_for_a_skipped_row_has_no_targets(backend):
    dataset = jdl.as_dataset([1, 0]).map(lambda n: [2 // n])
    options = {"collate_fn": jdl.CausalLMCollate(9), "on_error": "skip", "drop_last": True}
    ((_, targets),) = jdl.DataLoader(dataset, backend, 2, **options)
    assert targets.tolist() == [[9], [-100]]


def test_a_small_packed_source_on_many_lanes(backend):
    def make(small):
        large = jdl.as_dataset([[1] * 8] * 4000).pack(64, 0)
        return jdl.DataLoader(jdl.MixedDataset([large, small], [4, 1]), backend, 16, num_lanes=16)

    small = jdl.as_dataset([[2] * 8] * 40)
    with pytest.raises(ValueError, match=r"source 1.*repeat\(\) before pack"):
        next(make(small.pack(64, 0)))
    inputs = np.stack([batch["inputs"] for batch in first(make(small.repeat().pack(64, 0)), 10)])
    assert (inputs == 2).mean() == pytest.approx(0.2)


@pytest.mark.parametrize("named", ["input_ids", "attention_mask"])
def test_shapes_must_name_both_tokens_and_their_mask(named):
    rows = [{"input_ids": [5, 6], "attention_mask": [1, 1], "labels": [7]}]
    with pytest.raises(ValueError, match=f"shapes has '{named}' but not.*another width"):
        whole(rows, collate_fn=jdl.PadCollate(shapes={named: (3,)}), on_error="skip")
    both = jdl.PadCollate(shapes={"input_ids": (3,), "attention_mask": (3,)})
    by_buckets = jdl.PadCollate(shapes={named: (3,), "labels": (1,)}, buckets=[3])
    for collate in (both, by_buckets):
        batch = {name: field.tolist() for name, field in collate(rows).items()}
        assert batch == {"input_ids": [[5, 6, 0]], "attention_mask": [[1, 1, 0]], "labels": [[7]]}


def test_shapes_may_leave_out_a_decoders_tokens_and_mask():
    row = {"input_ids": [5], "decoder_input_ids": [6], "decoder_attention_mask": [1]}
    batch = jdl.PadCollate(shapes={"input_ids": (3,)})([row])
    assert batch["input_ids"].shape == (1, 3) and batch["decoder_attention_mask"].shape == (1, 1)


@pytest.mark.parametrize(
    "name, second",
    [
        ("offset_mapping", [None, (1, 3), (3, 8)]),
        ("offset_mapping", [None, [1, 3], [3, 8]]),
        ("spans", [None, None, (7, 9)]),
        ("spans", [None, (4, 6)]),
    ],
)
def test_offsets_with_none_are_not_regrouped(name, second):
    rows = [{name: [None, (0, 2), (2, 5)]}, {name: second}]
    with pytest.raises(ValueError, match=r"row 0 has None .* \(-1, -1\)"):
        whole(rows, collate_fn=jdl.PadCollate())
    rows = [{name: [tuple(span or (-1, -1)) for span in row[name]]} for row in rows]
    batch = whole(rows, collate_fn=jdl.PadCollate())
    assert batch[name][0].tolist() == [[-1, -1], [0, 2], [2, 5]]


def test_saving_offsets(tmp_path):
    data = jdl.as_dataset([{"offset_mapping": [(0, 1), (1, 3)]}, {"offset_mapping": [(0, 2)]}])
    with pytest.raises(TypeError, match="'offset_mapping': the tuples in its lists"):
        data.save(tmp_path / "tuples")
    lists = data.map(lambda pairs: [list(pair) for pair in pairs], field="offset_mapping")
    lists.save(tmp_path / "lists")
    batch = whole(jdl.FileDataset(tmp_path / "lists"), collate_fn=jdl.PadCollate())
    assert batch["offset_mapping"].tolist() == [[[0, 1], [1, 3]], [[0, 2], [0, 0]]]


def test_a_structure_with_none_is_kept():
    rows = [{"sizes": [None, (2, 3)]}, {"sizes": [None, (4, 5)]}]
    _, (heights, widths) = whole(rows, collate_fn=jdl.PadCollate())["sizes"]
    assert (heights.tolist(), widths.tolist()) == ([2, 4], [3, 5])
