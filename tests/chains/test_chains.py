"""map, filter, pack, repeat and windows; seeking; masks for the loss."""

from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jax_dataloader as jdl
from tests.support import (
    ROOT,
    Items,
    Rows,
    assert_same_tree,
    first,
    noisy,
    notes,
    peak_memory,
    pid,
    reset_peak_memory,
    rows_of,
    saved,
    whole,
)

X = np.arange(20)
THREADS = {"num_workers": 2, "worker_type": "thread"}


def test_a_batched_map_must_keep_its_rows(backend):
    with pytest.raises(ValueError, match="has 10.*use filter"):
        whole(jdl.as_dataset(X).map(lambda x: x[::2], batched=True), backend)
    with pytest.raises(TypeError, match="returned None"):
        whole(jdl.as_dataset(X).map(lambda x: None), backend)
    with pytest.raises(ValueError, match="a bool for each of its 20 rows"):
        whole(jdl.as_dataset(X).filter(np.flatnonzero, batched=True), backend)
    with pytest.raises(ZeroDivisionError) as caught:
        whole(jdl.as_dataset(range(9)).map(lambda i: 1 // (i - 4)), backend, shuffle=True)
    assert "map's function on row 4" in notes(caught)


def test_functions_may_change_their_samples_in_place(backend):
    def spoil(sample):
        sample["x"] += 1
        sample["box"].value = sample.pop("list").pop()
        return sample

    data = [{"x": np.zeros(2), "list": [5], "box": SimpleNamespace(value=0)} for _ in range(3)]
    for source in (data, Rows(3, data.__getitem__), Items(3, data.__getitem__)):
        chain = jdl.as_dataset(source).filter(spoil).map(spoil)
        assert whole(chain, backend)["x"].tolist() == [[1, 1]] * 3
    assert all(not s["x"].any() and s["list"] == [5] and s["box"].value == 0 for s in data)
    arrays = {"x": np.zeros(3)}
    whole(jdl.as_dataset(arrays).map(lambda b: {"x": np.add(b["x"], 1, out=b["x"])}, batched=True))
    assert not arrays["x"].any()


def test_a_batch_never_shares_a_functions_buffer(backend):
    buffer = np.zeros(2, np.int64)
    chain = jdl.as_dataset(X[:4]).map(lambda x: np.add(x, 1, out=buffer), batched=True)
    assert rows_of(list(jdl.DataLoader(chain, backend, 2))) == [[1, 2], [3, 4]]


def test_filter_repeat_and_an_idle_map_keep_types_and_kind(backend):
    table = datasets.Dataset(
        pa.table(
            {
                "w": np.float32([1, 2, 3]),
                "r": [[1], [2], [3, 4]],
                "n": [1, 2, None],
                "s": [["a"]] * 3,
            }
        )
    )
    expected = next(jdl.DataLoader(table, batch_size=2))
    for data in (table, table.with_format("numpy", columns=["w"], output_all_columns=True)):
        base = jdl.as_dataset(data)
        for chain in (
            base.filter(len),
            base.repeat(),
            base.map(dict, batched=True),
            base.filter(len).repeat(),
        ):
            assert_same_tree(next(jdl.DataLoader(chain, backend, 2)), expected)
    kept = jdl.as_dataset(table).filter(lambda row: row["w"] > 1)
    assert whole(kept, backend, collate_fn=jdl.on_samples(list)) == [table[1], table[2]]
    assert whole(kept, collate_fn=type) is dict and whole(kept.map(dict), collate_fn=type) is list


def test_indexed_results_take_samplers_and_views(backend):
    doubled = jdl.as_dataset(X).map(lambda x: 2 * x)
    assert len(doubled) == 20 and doubled[-1] == 38
    assert whole(jdl.Subset(doubled, [3, 4]), backend, sampler=[1]).tolist() == [8]
    for chain in (doubled.filter(bool), doubled.repeat()):
        with pytest.raises(TypeError, match="len"):
            len(jdl.DataLoader(chain, backend))
        with pytest.raises(ValueError, match="is a stream"):
            jdl.DataLoader(chain, backend, sampler=[0])


@pytest.mark.parametrize("backend", ["jax", "pytorch"])
def test_functions_run_in_the_worker_processes_once_for_each_row(backend, tmp_path):
    def logged(i):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{i}\n")
        return i, pid(0)

    parent = pid(0)
    for source in (range(200), Items(200)):
        (tmp_path / "log").write_text("")
        chain = jdl.as_dataset(source).map(logged).filter(lambda _: pid(0) != parent)
        rows, workers = whole(chain, backend, num_workers=2, worker_type="process")
        assert rows.tolist() == list(range(200)) and parent not in workers
        assert len((tmp_path / "log").read_text().split()) == 200


def test_draws_differ_by_step_row_and_pass(backend):
    def draw(row):
        return [*row, jdl.get_rng().random()]

    def chain(source):
        twice = (
            jdl.as_dataset(source).map(draw).filter(lambda _: jdl.get_rng().random() < 2).map(draw)
        )
        return jdl.MixedDataset([twice, jdl.as_dataset(source).map(draw).map(draw)], [1, 1])

    for source in ([[0.0]] * 3, Items(3, lambda _: [0.0])):
        draws = np.concatenate(first(jdl.DataLoader(chain(source), backend, 5, **THREADS), 6))[
            :, 1:
        ]
        assert len(np.unique(draws)) == 60
        assert_same_tree(next(jdl.DataLoader(chain(source), batch_size=30))[:, 1:], draws)


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_filter_that_rejects_everything_does_not_hang(backend, lanes):
    for source in (X, Items(20)):
        base = jdl.as_dataset(source)
        for chain in (base.filter(lambda _: False).repeat(), base.repeat().filter(lambda _: False)):
            with pytest.raises(ValueError, match="every row"):
                next(jdl.DataLoader(chain, backend, 4, shuffle=True, num_lanes=lanes))
        for rare in (
            base.filter(lambda i: i == 7).repeat(),
            base.repeat().filter(lambda i: i == 7),
        ):
            assert next(jdl.DataLoader(rare, backend, 8, num_lanes=lanes)).tolist() == [7] * 8
    with pytest.raises(ValueError, match="every row"):
        next(jdl.DataLoader(jdl.as_dataset([[], []]).repeat().pack(4, 50256), backend))


def test_what_cannot_be_repeated():
    import tensorflow as tf

    with pytest.raises(TypeError, match="only one pass"):
        jdl.as_dataset(iter([1])).map(abs).repeat()
    with pytest.raises(ValueError, match="no rows"):
        jdl.as_dataset([]).repeat()
    reshuffling = jdl.as_dataset(tf.data.Dataset.range(99).shuffle(99, seed=0)).repeat()
    with pytest.raises(ValueError, match="another order each time"):
        next(jdl.DataLoader(reshuffling, batch_size=4, num_lanes=2))


@pytest.mark.parametrize("source", [X, Items(20)])
def test_endless_data_is_one_epoch(backend, source):
    loader = jdl.DataLoader(jdl.as_dataset(source).repeat(), backend, 8, shuffle=True)
    rows = np.concatenate([*first(loader, 2), next(loader), *first(loader, 2)]).reshape(2, 20)
    assert (np.sort(rows) == X).all() and (rows[0] != rows[1]).any()
    assert (loader.epoch, loader.step) == (0, 5)
    loader.set_epoch(0)
    following = loader.batch_at(5)
    loader.close()
    assert_same_tree(next(loader), following)
    loader.set_epoch(1)
    assert loader.step == 0 and next(loader).tolist() != rows[0, :8].tolist() and loader.epoch == 1


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skipping_in_chains(backend):
    patchy = jdl.as_dataset(range(6)).map(lambda i: [i, 1 // (i - 2)])
    for chain in (patchy, patchy.filter(len)):
        loader = jdl.DataLoader(chain, backend, 9, on_error="skip", with_info=True)
        assert next(loader).index.tolist() == [0, 1, 3, 4, 5] and loader.skipped == [2]
    for source in (patchy, patchy.filter(len)):
        loader = jdl.DataLoader(
            jdl.MixedDataset([[[0, 0]], source], [1, 1]), backend, 8, on_error="skip"
        )
        next(loader)
        assert loader.skipped == [(1, 2)]


def documents_of(batches):
    found = []
    for batch in batches:
        for inputs, targets, segments, positions in zip(*batch.values()):
            assert (targets[segments == 0] == -100).all()
            for number in range(1, segments.max() + 1):
                assert positions[segments == number].tolist() == list(
                    range((segments == number).sum())
                )
                found.append(
                    (inputs[segments == number].tolist(), targets[segments == number].tolist())
                )
    return found


@settings(max_examples=60)
@given(st.integers(0, 900), st.integers(1, 6), st.booleans(), st.integers(0, 400))
def test_pack_keeps_every_target_and_resumes(count, length, split, stop):
    sizes = np.random.default_rng(count).integers(
        0, 1000 if split and count < 9 else length + 1, count
    )
    documents = [list(range(i + 1, i + 1 + size)) for i, size in enumerate(sizes)]
    loader, other = (
        jdl.DataLoader(jdl.as_dataset(documents).pack(length, 0, split=split), batch_size=3)
        for _ in range(2)
    )
    head = first(batches := iter(loader), stop)
    other.load_state_dict(saved(loader))
    rest = list(batches)
    assert_same_tree(list(other) if other.epoch == 0 else [], rest)
    found, expected = documents_of(head + rest), [(d, [*d[1:], 0]) for d in documents if d]
    if split:
        assert [sum(each, []) for each in zip(*found)] == [sum(each, []) for each in zip(*expected)]
        assert sum(len(batch["inputs"]) for batch in head + rest) == -(-sizes.sum() // length)
    else:
        assert sorted(found) == sorted(expected)


def test_pack_gives_the_rows_of_a_packed_dataset(backend):
    samples = [
        {"input_ids": np.arange(n, dtype=np.uint16), "prompt_length": 2} for n in (3, 9, 5, 4)
    ]
    options = {"mask_prompt": True, "truncate": True, "eos_token_id": 7}
    expected = whole(jdl.PackedDataset(samples, 8, 9, **options))
    for source in (samples, Items(4, samples.__getitem__)):
        assert_same_tree(whole(jdl.as_dataset(source).pack(8, 9, **options), backend), expected)
    with pytest.raises(ValueError, match="row 1.*9 tokens.*split=True"):
        whole(jdl.as_dataset(samples).pack(8, 50256, mask_prompt=True), backend)


@pytest.mark.slow
def test_packing_pads_little_in_flat_memory():
    lengths = np.random.default_rng(0).lognormal(np.log(90), 0.7, 1000).clip(1, 512).astype(int)

    def run(count):
        before, real, cells = reset_peak_memory(), 0, 0
        chain = jdl.as_dataset(Rows(count, lambda i: np.ones(lengths[i % 1000], np.int32))).pack(
            1024, 50256
        )
        for batch in jdl.DataLoader(chain, batch_size=8, shuffle=True):
            real, cells = (
                real + np.count_nonzero(batch["segment_ids"]),
                cells + batch["inputs"].size,
            )
        assert real > 0.98 * cells
        return peak_memory() - before

    assert run(20_000) + 20e6 > run(200_000)


def test_windows(backend, tmp_path):
    expected = np.array([[0, 1, 2, 3], [3, 4, 5, 6], [6, 7, 8, 9]])
    np.save(tmp_path / "x.npy", np.arange(10))
    for data in (np.arange(10), list(range(10)), np.load(tmp_path / "x.npy", mmap_mode="r")):
        assert_same_tree(whole(jdl.WindowDataset(data, 4, stride=3), backend), expected)
        assert list(jdl.DataLoader(jdl.WindowDataset(data, 11), backend)) == []
    table = pa.table({"x": np.int8([1, 2, 3]), "name": list("abc")})
    batch = {"x": np.int8([[2, 3], [1, 2]]), "name": [["b", "c"], ["a", "b"]]}
    assert_same_tree(whole(jdl.WindowDataset(table, 2), backend, sampler=[1, 0]), batch)
    assert len(jdl.WindowDataset(np.broadcast_to(1, 10**12), 1025, stride=1024)) == 976_562_499
    with pytest.raises(TypeError, match="is a stream"):
        jdl.WindowDataset(Items(3), 2)


SEEKABLE = {
    "shuffled": lambda: (Rows(40, noisy), {"batch_size": 4, "shuffle": True}),
    "buckets": lambda: (Rows(40, noisy), {"batch_sampler": jdl.BucketBatchSampler(range(40), 4)}),
    "stream": lambda: (Items(40), {"batch_size": 4, "shuffle": True}),
    "filtered": lambda: (
        jdl.as_dataset(Rows(60, noisy)).filter(lambda r: r[0] % 3),
        {"batch_size": 4, "shuffle": True},
    ),
    "torch sampler": lambda: (
        Rows(40, noisy),
        {
            "batch_size": 4,
            "sampler": torch.utils.data.RandomSampler(
                range(40), generator=torch.Generator().manual_seed(0)
            ),
        },
    ),
}


@pytest.mark.parametrize("name", SEEKABLE)
def test_looking_at_a_batch_and_skipping_it(backend, name):
    def make(backend="jax"):
        dataset, options = SEEKABLE[name]()
        return jdl.DataLoader(dataset, backend, **options)

    plain, loader = make(), make(backend)
    epochs = [list(plain) for _ in range(3)]
    assert_same_tree(loader.batch_at(2), epochs[0][2])
    list(loader), first(loader, 5)
    state = saved(loader)
    assert_same_tree(
        [loader.batch_at(4), loader.batch_at(7), loader.batch_at(3, 0)],
        [epochs[1][4], epochs[1][7], epochs[0][3]],
    )
    assert saved(loader) == state and loader.step == 5
    for step in (7, 2):
        loader.set_step(step)
        (other := make()).load_state_dict(saved(loader))
        assert (loader.epoch, loader.step) == (1, step)
        assert_same_tree(
            [first(loader, 2), list(other)], [epochs[1][step : step + 2], epochs[1][step:]]
        )
    assert_same_tree(list(other), epochs[2])
    with pytest.raises(IndexError, match="step is 99"):
        loader.batch_at(99)


def test_a_batch_that_cannot_be_found_again_is_refused():
    loader = jdl.DataLoader(X, batch_size=4, sampler=torch.utils.data.RandomSampler(X))
    for _ in range(2):
        with pytest.raises(ValueError, match="another order each time|did not repeat"):
            loader.batch_at(1)
        next(loader)


@pytest.mark.parametrize("name", ["shuffled", "stream", "filtered", "torch sampler"])
def test_raising_the_batch_size(backend, name):
    def make(size):
        dataset, options = SEEKABLE[name]()
        return jdl.DataLoader(dataset, backend, **{**options, "batch_size": size})

    def rows(batches):
        return np.concatenate(
            [np.column_stack(b) if type(b) is tuple else b for b in batches]
        ).tolist()

    first(batches := iter(small := make(4)), 3)
    large, again = make(5), make(5)
    with pytest.raises(ValueError, match="strict=False"):
        large.load_state_dict(saved(small))
    large.load_state_dict(saved(small), strict=False)
    assert large.step == 3
    head = first(large, 2)
    again.load_state_dict(saved(large))
    assert again.step == 5 and rows([*head, *again]) == rows(batches) and len(rows(head)) == 10
    assert len(rows(again)) == 40


def test_strict_false_allows_nothing_else():
    import json

    fixture = json.loads((ROOT / "tests/fixtures/state_format_1.json").read_text())["shuffle"]
    loader = jdl.DataLoader(Rows(20, noisy), batch_size=8, shuffle=True)
    loader.load_state_dict(fixture["state"], strict=False)
    assert rows_of(next(loader)) == [a + b for a, b in zip(*fixture["rest"])]
    with pytest.raises(ValueError, match="dataset length"):
        jdl.DataLoader(X[1:], batch_size=8, shuffle=True).load_state_dict(
            fixture["state"], strict=False
        )
    buckets = jdl.DataLoader(X, batch_sampler=jdl.BucketBatchSampler(X, 4))
    with pytest.raises(ValueError, match="batch sampler"):
        buckets.load_state_dict(saved(buckets), strict=False)


@pytest.mark.parametrize(
    ("options", "inputs", "targets"),
    [
        ({"loss_mask": "m"}, [5, 6, 7], [-100, 7, 9]),
        ({"loss_mask": "m", "eos_token_id": 2}, [5, 6, 7], [-100, 7, 2]),
        ({"loss_mask": "labels"}, [5, 6, 7], [6, -100, -100]),
        ({"loss_mask": "m", "append_eos": False}, [5, 6], [-100, 7]),
    ],
)
def test_loss_masks(backend, options, inputs, targets):
    name = options["loss_mask"]
    samples = [{"input_ids": [5, 6, 7], name: {"m": [0, 0, 1], "labels": [5, 6, -100]}[name]}] * 2
    for data in (samples, datasets.Dataset.from_list(samples)):
        batch = whole(data, backend, collate_fn=jdl.CausalLMCollate(9, **options))
        assert rows_of(batch) == [[inputs] * 2, [targets] * 2]
        width = 2 * len(inputs)
        for packed in (
            jdl.PackedDataset(data, width, 9, **options),
            jdl.as_dataset(data).pack(width, 9, **options),
        ):
            assert whole(packed, backend)["targets"].tolist() == [targets * 2]


def test_masks_that_are_wrong():
    for mask, message in (([1], "one number for each token"), ([0, 2], "0 or 1")):
        with pytest.raises(ValueError, match=message):
            jdl.CausalLMCollate(50256, loss_mask="m")([{"input_ids": [1, 2], "m": mask}])
    with pytest.raises(ValueError, match="unshifted"):
        jdl.CausalLMCollate(50256, loss_mask="labels")([{"input_ids": [1, 2], "labels": [2, -100]}])


@pytest.mark.slow
def test_the_mask_of_a_chat_template(backend, tokenizer):
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
        "{% generation %} {{ m.content }}{% endgeneration %}{% else %} {{ m.content }}{% endif %}"
        "{{ '\\n' if not loop.last }}{% endfor %}"
    )
    turns = ["Hello there", "Hi, how can I help?", "Name a colour", "Blue"]
    chat = [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(turns)]
    options = {"chat_template": template, "return_dict": True, "return_assistant_tokens_mask": True}
    chain = jdl.as_dataset([chat]).map(
        lambda messages: tokenizer.apply_chat_template(messages, **options)
    )
    padded = whole(
        chain, backend, collate_fn=jdl.CausalLMCollate(50256, loss_mask="assistant_masks")
    )[1]
    for targets in (
        padded,
        whole(chain.pack(64, 50256, loss_mask="assistant_masks"), backend)["targets"],
    ):
        assert (
            tokenizer.decode(targets[targets != -100]) == " Hi, how can I help? Blue<|endoftext|>"
        )


def test_preference_pairs_get_one_width(backend):
    pairs = [{"chosen": [1], "rejected": [2, 3, 4], "prompt": [5]}]
    batch = whole(
        pairs, backend, collate_fn=jdl.PadCollate(fields=["chosen", "rejected"], same_length=True)
    )
    assert rows_of(batch.values()) == [[[1, 0, 0]], [[2, 3, 4]], [[5]]]
    batch = whole(pairs, backend, collate_fn=jdl.PadCollate(same_length=True, max_length=2))
    assert rows_of(batch.values()) == [[[1, 0]], [[2, 3]], [[5, 0]]]


@pytest.mark.parametrize("words", [[["a", "b"], ["c", "d"]], [[], ["c", "d"]]])
def test_a_map_keeps_a_table_s_lists_of_strings_whole(backend, words):
    table = datasets.Dataset.from_dict({"w": words})
    for data in table, table.to_iterable_dataset(), jdl.ConcatDataset([table]):
        mapped = jdl.as_dataset(data).map(dict)
        for chain in mapped, mapped.filter(len).map(dict), mapped.map(dict, batched=True):
            assert next(jdl.DataLoader(chain, backend, 2)) == {"w": words}


def test_a_batched_map_of_unequal_rows_does_not_advise_a_collate():
    data = jdl.as_dataset([[1], [2, 3]]).map(list)
    with pytest.raises(ValueError, match=r"has \(1,\)\. A batched function.*omit batched=True"):
        next(
            jdl.DataLoader(data.map(list, batched=True), batch_size=2, collate_fn=jdl.PadCollate())
        )


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[{"c": 1}, {"c": 2}], [{"c": 3}, {"c": 4}]]),
        pa.array([[{"c": 1}], []]),
        pa.array([[("a", 1), ("b", 2)], [("c", 3), ("d", 4)]], pa.map_(pa.string(), pa.int32())),
        pa.array([[["a"], ["b"]], [["c"], ["d"]]]),
        pa.array([["a", None], ["c", "d"]]),
    ],
)
def test_functions_keep_any_list_of_a_table_whole(backend, column):
    data = jdl.as_dataset(pa.table({"o": column}))
    for chain in data.map(dict), data.flat_map(lambda row: [row]):
        for each in chain, chain.filter(len).map(dict):
            assert next(jdl.DataLoader(each, backend, 2)) == {"o": column.to_pylist()}


def test_a_list_of_arrays_that_a_map_makes_is_structure():
    data = jdl.as_dataset(np.arange(3)).map(lambda i: {"views": [np.full(1, i), np.full(2, i)]})
    assert [views.shape for views in whole(data)["views"]] == [(3, 1), (3, 2)]


def test_functions_keep_a_table_s_lists_of_images_whole():
    images = [[Image.new("RGB", (2, 2), 2 * i + j) for j in range(2)] for i in range(2)]
    features = datasets.Features({"o": [datasets.Image()]})
    data = jdl.as_dataset(datasets.Dataset.from_dict({"o": images}, features))
    for chain in data, data.map(dict).filter(len).map(dict), data.flat_map(lambda row: [row]):
        assert np.array(whole(chain)["o"])[..., 0, 0, 0].tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    "boxes",
    [[[[0, 1], [2, 3]], [[4, 5], [6, 7]]], [[[[0], [1]], [[2], [3]]], [[[4], [5]], [[6], [7]]]]],
)
def test_nested_lists_stay_in_their_rows_after_a_batched_map(boxes, tmp_path):
    table = datasets.Dataset.from_dict({"box": boxes})
    table.to_parquet(tmp_path / "boxes.parquet")
    for data in jdl.FileDataset(tmp_path / "boxes.parquet"), table.to_iterable_dataset():
        batched = jdl.as_dataset(data).map(dict, batched=True)
        for chain in batched.map(dict), batched.flat_map(lambda row: [row]):
            assert whole(chain)["box"].tolist() == boxes


def test_lists_have_one_layout_in_all_batches_of_a_join():
    pairs = [[f"q{i}", f"a{i}"] for i in range(8)]
    table = pa.table({"pair": pairs[:2]})
    own = [{"pair": pair} for pair in pairs[2:]]

    def check(data, **options):
        with jdl.DataLoader(data, batch_size=2, **options) as loader:
            rows = [pair for batch in first(loader, 4) for pair in batch["pair"]]
        assert len(rows) == 8 and all(pair in pairs for pair in rows)

    with_a_stream = jdl.MixedDataset([table, Items(6, own.__getitem__)], [1, 3])
    for join in (
        jdl.ConcatDataset([table, own]),
        jdl.ConcatDataset([jdl.as_dataset(table).map(dict), own]),
        jdl.MixedDataset([table, own], [1, 3]),
        with_a_stream,
    ):
        for chain in join, join.map(dict), join.filter(len).map(dict):
            check(chain)
    check(with_a_stream.map(dict), num_workers=1, worker_type="process")
