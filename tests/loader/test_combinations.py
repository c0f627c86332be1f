"""Options drawn together: each combination matches a plain loop, or is refused at construction."""

import json

import datasets
import jax
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from jax_dataloader._loader.pipeline import Pipeline
from tests.support import BACKENDS, Items, Rows, assert_same_tree, first, saved, trained
from tests.workers.rows import sample


def columns(size):
    return {"i": np.arange(size), "input_ids": [sample(i)["input_ids"] for i in range(size)]}


def tf_stream(size):
    import tensorflow as tf

    return tf.data.Dataset.range(size).map(
        lambda i: {"i": i, "input_ids": tf.cast(tf.range(i % 3 + 1) + i, tf.int32)}
    )


DATASETS = {
    "columns": columns,
    "samples": lambda size: Rows(size, sample),
    "table": lambda size: datasets.Dataset.from_dict(columns(size)),
    "subset": lambda size: jdl.Subset(datasets.Dataset.from_dict(columns(size + 2)), range(size)),
    "concat": lambda size: jdl.ConcatDataset([Rows(0), columns(size)]),
    "stream": lambda size: Items(size, sample),
    "table stream": lambda size: datasets.Dataset.from_dict(columns(size)).to_iterable_dataset(),
    "tf stream": tf_stream,
}
SAMPLERS = {
    "plain": lambda size, n: {"batch_size": n},
    "shuffle": lambda size, n: {"batch_size": n, "shuffle": True},
    "drop_last": lambda size, n: {"batch_size": n, "shuffle": True, "drop_last": True},
    "weighted": lambda size, n: {"batch_size": n, "sampler": jdl.WeightedSampler(np.ones(size))},
    "foreign": lambda size, n: {"batch_size": n, "sampler": range(size)[::-1]},
    "buckets": lambda size, n: {
        "batch_sampler": jdl.BucketBatchSampler(np.arange(size) % 3 + 1, n)
    },
    "poisson": lambda size, n: {"batch_sampler": jdl.PoissonBatchSampler(size, 0.25)},
    "lists": lambda size, n: {"batch_sampler": [[0], [], list(range(size))]},
}


def padded(rows, value, shift=0):
    """The reference: three tokens for each row, by a plain loop."""
    out = np.full((len(rows), 3), value, np.int32)
    for line, i in zip(out, rows):
        tokens = [*sample(i)["input_ids"], 99][shift:][: i % 3 + 1]
        line[: len(tokens)] = tokens
    return out


PAD = jdl.PadCollate(buckets=[3])
COLLATES = {
    "pad": (PAD, lambda rows: {"i": np.int64(rows), "input_ids": padded(rows, 0)}),
    "causal": (
        jdl.CausalLMCollate(99, buckets=[3]),
        lambda rows: (padded(rows, 99), padded(rows, -100, 1)),
    ),
    "samples": (
        jdl.on_samples(lambda samples: [str(s["i"]) for s in samples]),
        lambda rows: list(map(str, rows)),
    ),
    "fields": (
        jdl.Compose(
            jdl.FieldCollate({"input_ids": PAD, "i": np.float32}),
            lambda batch: list(batch.values()),
        ),
        lambda rows: [np.float32(rows), padded(rows, 0)],
    ),
}


def zeroed(value, size):
    if isinstance(value, np.ndarray):
        return np.zeros((size, *value.shape[1:]), value.dtype)
    if isinstance(value, dict):
        return {key: zeroed(field, size) for key, field in value.items()}
    return type(value)(zeroed(field, size) for field in value) if value else [""] * size


def reference(rows, sampler, shard, shards, limit, pad, collate, stream):
    """One shard's batch, from the global batch `rows`."""
    cuts = [k * limit if limit else k * len(rows) // shards for k in range(shards + 1)]
    parts = [rows[a:b] for a, b in zip(cuts, cuts[1:])]
    mine = parts[shard]
    if not pad:
        return collate(mine)
    size = limit if pad is True else pad * max(1, -(-max(map(len, parts)) // pad))
    data = collate((mine * size)[:size]) if mine else zeroed(collate([]), size)
    if isinstance(data, tuple):  # tokens, whose filler has no targets
        in_slices = not stream and sampler in ("plain", "shuffle", "drop_last", "weighted")
        stand_in = [0] if in_slices or not rows else rows[:1]  # for a shard that has no row
        data = collate(((mine or stand_in) * size)[:size])
        data[1][len(mine) :] = -100
    index = np.int64(mine + [-1] * (size - len(mine)))
    data, label = data if isinstance(data, tuple) else (data, None)
    return jdl.Batch(
        data,
        label,
        None if stream else index,
        index >= 0,
        rows[0] % 3 + 1 if sampler == "buckets" else None,
    )


def choice(options):
    return st.sampled_from(list(options))


@pytest.mark.slow
@settings(max_examples=400)
@example("table", "jax", "poisson", "fields", "process", 2, (1, 2), 9, 2, 1)
@example("stream", "pytorch", "shuffle", "causal", "process", True, (2, 3), 13, 2, 1)
@example("samples", "tensorflow", "buckets", "samples", "process", True, (1, 2), 13, 2, 2)
@given(
    choice(DATASETS),
    choice(BACKENDS),
    choice(SAMPLERS),
    choice(COLLATES),
    choice([None, "thread"]),
    choice([False, True, 2]),
    choice([(0, 1), (0, 2), (1, 2), (2, 3)]),
    st.integers(1, 14),
    st.integers(1, 4),
    st.integers(0, 3),
)
def test_options_together(
    kind, backend, sampler, collate, workers, pad, shard, size, batch_size, stop
):
    def make():
        return jdl.DataLoader(
            DATASETS[kind](size),
            backend,
            generator=5,
            collate_fn=COLLATES[collate][0],
            num_workers=2 if workers else 0,
            worker_type=workers,
            pad_batches=pad,
            shard_index=shard[0],
            num_shards=shard[1],
            **SAMPLERS[sampler](size, batch_size),
        )

    stream, limit = kind.endswith("stream"), None if sampler in ("poisson", "lists") else batch_size
    if (stream and sampler not in ("plain", "shuffle", "drop_last")) or (pad is True and not limit):
        with pytest.raises(ValueError, match="is a stream|needs a batch size"):
            make()
        return
    # Only the order comes from a loader: the plainest one, whose orders the golden tests pin.
    plan = jdl.DataLoader(
        Items(size) if stream else np.arange(size),
        generator=5,
        **SAMPLERS[sampler](size, batch_size * shard[1]),
    )
    expected = [
        reference(rows.tolist(), sampler, *shard, limit, pad, COLLATES[collate][1], stream)
        for rows in plan
    ]
    stop = min(stop, max(0, len(expected) - 1))
    with make() as first, make() as second:
        head = trained(first, stop)
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert_same_tree([*head, *second], expected)


@settings(max_examples=60)
@given(
    size=st.integers(0, 300),
    batch_size=st.integers(1, 5),
    start=st.floats(0, 1),
    kind=st.sampled_from(["arrays", "text", "draws", "endless"]),
    options=st.fixed_dictionaries(
        {"shuffle": st.booleans(), "drop_last": st.booleans()},
        optional={"device": st.just("cpu"), "collate_fn": st.just(jdl.PadCollate())},
    ),
)
def test_the_shortcuts_give_the_general_loops_batches(size, batch_size, start, kind, options):
    rows = np.arange(size, dtype=np.int32)
    dataset = {
        "arrays": lambda: (rows, {"half": np.float32(rows / 2)}),
        "text": lambda: pa.table({"n": rows, "name": list(map(str, rows))}),
        "draws": lambda: jdl.as_dataset(rows).map(lambda n: np.float32(n + jdl.get_rng().random())),
        "endless": lambda: jdl.as_dataset(np.append(rows, rows.dtype.type(7))).repeat(),
    }[kind]()

    def epoch():
        loader = jdl.DataLoader(dataset, batch_size=batch_size, **options)
        loader.set_step(int(start * (size // batch_size)))
        return jax.device_get(first(loader, 100)), saved(loader)

    taken, shortcut = [], Pipeline.shortcut
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pipeline, "shortcut", lambda *a: taken.append(shortcut(*a)) or taken[-1])
        quick = epoch()
        patch.setattr(Pipeline, "shortcut", lambda *_: None)
        assert_same_tree(quick, epoch())
    blocks = kind in ("arrays", "endless") and "collate_fn" not in options
    assert bool(taken[0]) == ("device" not in options or blocks)
