"""Other libraries' private names that the adapters use. These tests fail when one changes."""

from concurrent.futures import ThreadPoolExecutor, wait

import datasets
import h5py
import pytest
from datasets import iterable_dataset

import jax_dataloader as jdl
from jax_dataloader._adapters import huggingface
from jax_dataloader._runners.torch import introduce_worker


def test_tf_data_names():
    tf = pytest.importorskip("tensorflow")
    (shuffle,) = tf.data.Dataset.range(2).shuffle(2, seed=7).batch(1)._inputs()
    assert 7 in (shuffle._seed, shuffle._seed2)
    assert shuffle._reshuffle_each_iteration and shuffle._functions() == []
    assert tf.data.Dataset.random(1, rerandomize_each_iteration=True)._rerandomize


def test_torch_describes_the_worker_that_we_name(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_info", None)
    introduce_worker(1, 2, 3, "data")
    info = torch.utils.data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "data")


def test_h5py_reads_under_the_lock_that_we_take(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file, ThreadPoolExecutor(1) as pool:
        data = file.create_dataset("x", data=[1, 2])
        with h5py._objects.phil:
            reading = pool.submit(data.__getitem__, 1)
            assert not wait([reading], 0.2).done
        assert reading.result() == 2


def test_hugging_face_names():
    for name in (*huggingface._WHOLE_STATE, *huggingface._CUTS, huggingface._BUFFER):
        assert issubclass(getattr(iterable_dataset, name), iterable_dataset._BaseExamplesIterable)
    assert all(hasattr(iterable_dataset, name) for name in huggingface._BATCHING)
    table = datasets.Dataset.from_dict({"i": [1, 2]}).select([1, 0])
    assert table._indices.column(0).to_pylist() == [1, 0]
    assert table.features._column_requires_decoding == {"i": False}
    stream = datasets.interleave_datasets([table.to_iterable_dataset().shuffle().skip(1)] * 2)
    assert jdl.DataLoader(stream).element_spec["i"].shape == (1,)
    kinds = huggingface.HuggingFaceStream(stream).kinds
    assert {"SkipExamplesIterable", huggingface._BUFFER, "ArrowExamplesIterable"} <= kinds
