"""What a batch holds, for datasets and functions that trip other loaders."""

import dataclasses
from collections import OrderedDict, namedtuple

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import jax_dataloader as jdl
from tests.support import (
    Items,
    Rows,
    assert_same_tree,
    notes,
    peak_memory,
    reset_peak_memory,
    rows_of,
    whole,
)

Point = namedtuple("Point", "b a")


@dataclasses.dataclass(frozen=True)
class Sample:
    x: object
    name: object


def test_getitem_gets_one_python_int(backend):
    x = np.arange(1.0, 13).reshape(4, 3)
    assert whole(Rows(4, lambda i: x[i] / x[i].max()), backend).max(1).tolist() == [1] * 4
    assert whole(Rows(2, lambda i: type(i).__name__), backend) == ["int", "int"]


def test_an_overridden_getitem_is_used(backend):
    class Ours(jdl.ArrayDataset):
        def __getitem__(self, i):
            return -self.arrays[0][i]

    class Theirs(torch.utils.data.Subset):
        __getitems__ = None

        def __getitem__(self, i):
            return -self.dataset[i]

    for dataset in (Ours(np.arange(3)), Theirs([0, 1, 2], [0, 1, 2])):
        assert whole(dataset, backend).tolist() == [0, -1, -2]


def test_getitem_that_needs_an_array(backend):
    with pytest.raises(TypeError, match="has no len") as caught:
        whole(Rows(3, lambda rows: np.zeros(len(rows))), backend)
    assert "batched = True" in notes(caught) and "row 0" in notes(caught)


@pytest.mark.parametrize("collate", [None, jdl.on_samples(jdl.default_collate)])
@pytest.mark.parametrize("kind", [Rows, Items])
@pytest.mark.parametrize("buffer", [np.zeros(1), torch.zeros(1), [0]])
def test_a_refilled_buffer(backend, kind, collate, buffer):
    def refill(i):
        buffer[0] = i
        return buffer

    batches = list(jdl.DataLoader(kind(4, refill), backend, 2, collate_fn=collate))
    assert rows_of(batches) == [[[0], [1]], [[2], [3]]]


def test_batched_lists_are_rows_or_fields(backend):
    class Batched(Rows, jdl.Dataset):
        batched = True

    fields = Batched(2, lambda rows: [rows, -rows])
    assert_same_tree(whole(fields, backend), [np.array([0, 1]), np.array([0, -1])])
    rows = Batched(2, lambda rows: [np.array([i, 7]) for i in rows])
    assert_same_tree(whole(rows, backend), np.array([[0, 7], [1, 7]]))
    with pytest.raises(ValueError, match="must return 2 rows"):
        whole(Batched(2, lambda rows: rows[:1]), backend)


def test_stop_iteration_is_an_error(backend):
    def stop(_):
        raise StopIteration

    for loader in (
        jdl.DataLoader(Rows(4, stop), backend),
        jdl.DataLoader(np.arange(4), backend, collate_fn=stop),
    ):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(loader)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"a": 1}, {"a": 2, "b": 3}], r"row 1 has the fields \['a', 'b'\] but row 0 has"),
        (
            [{"t": {"x": np.ones(5)}}, {"t": {"x": np.ones(7)}}],
            r"'t.x': row 1 has shape \(7,\) but row 0 has \(5,\).*PadCollate",
        ),
        ([-1, 2**63], "exactly"),
        ([0.5, 2**53 + 1], "exactly"),
        ([np.array([-1]), np.array([2**63 + 1], np.uint64)], "exactly"),
    ],
)
def test_samples_that_do_not_stack(backend, samples, message):
    with pytest.raises(ValueError, match=message):
        whole(samples, backend)


@pytest.mark.parametrize(
    "column",
    [
        ["é", "b\0"],
        [b"a\0", b""],
        [None, 1],
        np.array([2**63, 1], np.uint64),
        np.array([0.1, 0.2]),
        np.array([1.5, 2], ml_dtypes.bfloat16),
        np.array(["2020-01-01", "1999-12-31"], "M8[ns]"),
        np.array([True, False]),
    ],
    ids=repr,
)
def test_values_and_dtypes_are_kept(backend, column):
    for dataset in (list(column), Items(2, column.__getitem__)):
        assert_same_tree(whole(dataset, backend), column)
    assert_same_tree(whole(jdl.ArrayDataset(column), backend), (column,))
    assert_same_tree(whole({"c": column}, backend, collate_fn=jdl.on_batch(dict)), {"c": column})


def test_foreign_arrays_become_numpy(backend):
    def sample(i):
        half = torch.ones(1, dtype=torch.bfloat16)
        return torch.ones(2, requires_grad=True) * i, jnp.int8(i), Image.new("L", (2, 1), i), half

    expected = (
        np.array([[0, 0], [1, 1]], np.float32),
        np.array([0, 1], np.int8),
        np.array([[[0, 0]], [[1, 1]]], np.uint8),
        np.ones((2, 1), ml_dtypes.bfloat16),
    )
    assert_same_tree(whole(Rows(2, sample), backend), expected)
    assert_same_tree(jdl.default_collate([sample(0), sample(1)]), expected)


def test_structure_is_kept(backend):
    def sample(i):
        return OrderedDict(z=Point(i, [i, 2]), y=Sample([[i], [3]], "s"), x=[np.ones(1), "t"])

    expected = OrderedDict(
        z=Point(np.array([0, 1]), np.array([[0, 2], [1, 2]])),
        y=Sample(np.array([[[0], [3]], [[1], [3]]]), ["s", "s"]),
        x=[np.ones((2, 1)), ["t", "t"]],
    )
    assert_same_tree(whole(Rows(2, sample), backend), expected)


def test_data_frame_columns(backend):
    when = pd.to_datetime(["2020-01-01", "2020-01-02"])
    frame = pd.DataFrame(
        {"a": np.int8([1, 2]), "b": pd.array([1, None], "Int32"), "c": pd.array([1, 2], "Int32")}
    )
    frame = frame.assign(
        s=["x", None], k=pd.Categorical(["u", "v"]), t=when, z=when.tz_localize("UTC")
    )
    expected = {
        "a": np.int8([1]),
        "b": [1],
        "c": np.int32([1]),
        "s": ["x"],
        "k": ["u"],
        "t": when.to_numpy()[:1],
    }
    first, second = jdl.DataLoader(frame, backend)
    assert_same_tree(first, {**expected, "z": [frame.z[0]]})
    assert second["b"] == second["s"] == [None]


def test_a_plain_function_runs_on_every_batch(backend):
    loader = jdl.DataLoader(
        np.zeros(6), backend, 2, collate_fn=lambda _: Sample(np.random.rand(), "s")
    )
    batches = list(loader)
    assert {type(batch) for batch in batches} == {Sample} and len(
        {batch.x for batch in batches}
    ) == 3


def test_a_functions_error_keeps_its_type_and_names_the_wrappers(backend):
    with pytest.raises(ZeroDivisionError) as caught:
        whole(np.arange(3), backend, collate_fn=lambda _: 1 / 0)
    assert ("on_batch" if backend == "pytorch" else "on_samples") in notes(caught)


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_a_torch_style_function_is_refused(backend):
    loader = jdl.DataLoader(
        (np.arange(8), np.arange(8)), backend, 4, collate_fn=lambda b: np.array([s[0] for s in b])
    )
    for step in (0, 1):
        loader.set_step(step)
        with pytest.raises(TypeError, match="on_samples.*on_batch"):
            next(loader)


def test_large_batches_are_never_overwritten(backend):
    images = np.arange(24, dtype=np.uint8).repeat(2**20).reshape(24, 1024, 1024)
    kept = []
    for x, y in jdl.DataLoader((images, np.arange(24)), backend, 3, shuffle=True):
        assert (x == y[:, None, None]).all()
        kept.append((torch.from_numpy(x[:, -1]) if len(kept) % 2 else x[:, 0].copy(), y))
    assert all((np.asarray(view) == y[:, None]).all() for view, y in kept)


@pytest.mark.parametrize(
    "layout", [lambda x: x, np.asfortranarray, lambda x: x[::2], torch.from_numpy]
)
def test_the_dataset_is_not_copied(backend, layout):
    data = layout(np.ones((40_000, 1000), np.float32))
    next(jdl.DataLoader([0], backend))  # imports
    before = reset_peak_memory()
    next(jdl.DataLoader(jdl.ArrayDataset(data), backend, 32, shuffle=True))
    assert peak_memory() - before < 20e6


def test_npz_files(backend, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.arange(2))
    with np.load(tmp_path / "data.npz") as file:
        assert_same_tree(whole(file, backend), {"x": np.arange(2)})
        assert_same_tree(whole([file], backend), {"x": np.arange(2)[None]})


def test_unequal_channels_are_named_before_padding_is():
    with pytest.raises(ValueError, match="channels, rows have 1 or 2.*mono=True.*PadCollate"):
        whole([np.ones((50, 2)), np.ones((40, 2)), np.ones((50, 1))])
    with pytest.raises(ValueError, match=r"has \(50, 2\). Pass collate_fn"):
        whole([np.ones((50, 2)), np.ones((40, 2))])


@pytest.mark.parametrize("kind", ["M8", "m8"])
@pytest.mark.parametrize("join", [jdl.ConcatDataset, lambda parts: [*parts[0], *parts[1]]])
def test_times_of_two_units_never_wrap(backend, kind, join):
    near = np.array([5, "NaT"], f"{kind}[s]")
    far = np.array([10**10], f"{kind}[s]")
    fine = np.array([7], f"{kind}[ns]")
    expected = np.array([5 * 10**9, "NaT", 7], fine.dtype)
    np.testing.assert_array_equal(whole(join([near, fine]), backend), expected, strict=True)
    with pytest.raises(ValueError, match=r"one unit, as with astype\('\w+64\[s\]'\)"):
        whole(join([far, fine]), backend)
    assert whole(join([far, fine.astype(far.dtype)]), backend)[0] == far[0]
