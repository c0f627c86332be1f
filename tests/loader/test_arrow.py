import copy
import datetime as dt
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset, Features, List, Value
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jax_dataloader as jdl
from tests.support import ABSENT, assert_same_tree, examples, whole

SCALARS = {
    pa.int8(): st.integers(-128, 127),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float32(): st.floats(allow_nan=False, width=32),
    pa.float64(): st.floats(allow_nan=False),
    pa.bool_(): st.booleans(),
    pa.string(): st.text(max_size=3),
    pa.timestamp("us"): st.datetimes(dt.datetime(1971, 1, 1), dt.datetime(2100, 1, 1)),
    pa.date32(): st.dates(),
}
TYPES = st.recursive(
    st.sampled_from(list(SCALARS)),
    lambda inner: st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        inner.map(lambda kind: pa.list_(kind, 2)),
        st.tuples(inner, inner).map(lambda kinds: pa.struct(zip("ba", kinds))),
    ),
    max_leaves=4,
)


def values_of(kind, nulls, sizes):
    if pa.types.is_struct(kind):
        values = st.fixed_dictionaries({f.name: values_of(f.type, nulls, sizes) for f in kind})
    elif kind in SCALARS:
        values = SCALARS[kind]
    else:
        low, high = (2, 2) if pa.types.is_fixed_size_list(kind) else sizes
        values = st.lists(values_of(kind.value_type, nulls, sizes), min_size=low, max_size=high)
    return st.one_of(values, values, values, st.none()) if nulls else values


def as_python(value):
    if isinstance(value, dict):
        return {key: as_python(field) for key, field in value.items()}
    return (
        [as_python(item) for item in value]
        if isinstance(value, list)
        else getattr(value, "tolist", lambda: value)()
    )


def row(batch, i):
    return (
        {key: row(field, i) for key, field in batch.items()}
        if isinstance(batch, dict)
        else batch[i]
    )


def layout(batch):
    if isinstance(batch, dict):
        return {key: layout(field) for key, field in batch.items()}
    return (batch.dtype, batch.shape[1:]) if isinstance(batch, np.ndarray) else list


@pytest.mark.slow
@settings(max_examples=examples(200))
@given(st.data(), TYPES, st.booleans(), st.sampled_from([(0, 3), (2, 2), (0, 0)]))
def test_batches_hold_what_indexing_gives(data, kind, nulls, sizes):
    chunks = []
    for values in data.draw(
        st.lists(
            st.lists(values_of(kind, nulls, sizes), min_size=1, max_size=9), min_size=1, max_size=4
        )
    ):
        chunks.append(pa.array(values, kind)[data.draw(st.integers(0, len(values) - 1)) :])
    column = pa.chunked_array(chunks)
    dataset = Dataset(pa.table({"c": column, "n": np.arange(len(column))}))
    if data.draw(st.booleans()):
        dataset = dataset.select(range(data.draw(st.integers(0, len(dataset) - 1)), len(dataset)))
    if data.draw(st.booleans()):
        dataset = dataset.select(data.draw(st.lists(st.integers(0, len(dataset) - 1), min_size=1)))
    batches = list(jdl.DataLoader(dataset, batch_size=3, shuffle=True, with_info=True))
    for batch in batches:
        assert layout(batch.data) == layout(batches[0].data)
        for i, index in enumerate(batch.index.tolist()):
            assert as_python(row(batch.data, i)) == dataset[index]


def test_dtypes_come_from_the_schema(backend):
    when = np.array(["2020-01-01T00:00:00.000000001", "2021-01-01"], "M8[ns]")
    columns = {
        "f": np.array([0.1, 0.2]),
        "i": np.int8([1, -2]),
        "u": np.uint64([2**63, 1]),
        "t": when,
    }
    nested = [{"b": np.float32(0.5), "a": "x"}, {"b": np.float32(1), "a": "y"}]
    table = pa.table({**columns, "null": [1, None], "s": nested})
    expected = {**columns, "null": [1, None], "s": {"b": np.float32([0.5, 1]), "a": ["x", "y"]}}
    for dataset in (table, Dataset(table), copy.deepcopy(jdl.Subset(table, [0, 1]))):
        assert_same_tree(whole(dataset, backend), expected)
    assert next(jdl.DataLoader(table, backend))["null"] == [1]


def test_views_of_a_dataset(backend):
    base = Dataset.from_dict({"a": range(12), "b": [str(i) for i in range(12)]})
    for view in (
        base.select([5, 1, 1]),
        base.shuffle(seed=0).filter(lambda r: r["a"] % 2).select(range(1, 4)),
        base.with_format(None, columns=["b"]),
        base.with_format("numpy", columns=["a"], output_all_columns=True),
        base.with_format("numpy" if "torch" in ABSENT else "torch", columns=["a"]),
        base.with_format("numpy", columns=["a"], dtype=np.float16),
        base.with_transform(lambda batch: {"c": [a * 2 for a in batch["a"]]}),
    ):
        before, samples = (view.format, view._fingerprint), [view[i] for i in range(len(view))]
        assert_same_tree(whole(view, backend), jdl.default_collate(samples))
        assert_same_tree(whole(view, backend, collate_fn=jdl.on_samples(list)), samples)
        assert (view.format, view._fingerprint) == before


def test_raggedness_is_decided_from_the_rows_in_use():
    dataset = Dataset.from_dict({"x": [[1, 2], [3], None, [4, 5]]})
    assert_same_tree(whole(dataset.select([0, 3])), {"x": np.array([[1, 2], [4, 5]])})


def test_images_and_tensors(backend):
    features = Features(image=datasets.Image(), grid=datasets.Array2D((2, 1), "int16"))
    images = [Image.new("RGB", (2, 1), (i, 0, 255)) for i in range(2)]
    grid = np.arange(4, dtype=np.int16).reshape(2, 2, 1)
    dataset = Dataset.from_dict({"image": images, "grid": grid}, features)
    expected = {"image": np.stack(images), "grid": grid}
    assert_same_tree(whole(dataset, backend), expected)
    assert_same_tree(whole(dataset.to_iterable_dataset(), backend), expected)
    sizes = jdl.FieldCollate({"image": lambda images: [image.size for image in images]})
    assert whole(dataset, backend, collate_fn=sizes)["image"] == [(2, 1), (2, 1)]
    turned = np.arange(48).reshape(2, 2, 3, 4).transpose(0, 1, 3, 2)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(turned)
    assert_same_tree(whole(pa.table({"t": tensors}), backend), {"t": turned})


def test_a_ragged_column_is_alike_in_every_batch(backend):
    rows = [[1, 2], [3, 4], [], [], [5], [6, 7]]
    dataset = Dataset.from_dict({"x": rows}, Features(x=List(Value("int16"))))
    expected = [{"x": [np.int16(a), np.int16(b)]} for a, b in zip(rows[::2], rows[1::2])]
    assert_same_tree(list(jdl.DataLoader(dataset, backend, 2)), expected)
    padded = [
        batch["x"] for batch in jdl.DataLoader(dataset, backend, 2, collate_fn=jdl.PadCollate())
    ]
    assert_same_tree(padded, [np.int16(rows[:2]), np.int16([[], []]), np.int16([[5, 0], [6, 7]])])


def test_a_mapped_table_stays_mapped(tmp_path):
    size = 200_000
    column = pa.ListArray.from_arrays(
        np.arange(size + 1, dtype=np.int32) * 64, np.ones(size * 64, np.float32)
    )
    Dataset(pa.table({"x": column})).save_to_disk(tmp_path)
    dataset, arrow_before = datasets.load_from_disk(tmp_path), pa.total_allocated_bytes()
    tracemalloc.start()
    loader = jdl.DataLoader(dataset, batch_size=64, shuffle=True)
    assert next(loader)["x"].sum() == 64 * 64
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - arrow_before < 32 * size
