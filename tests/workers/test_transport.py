"""Open files and shared memory reach a worker as the program sees them, or are refused."""

import os

import numpy as np
import pytest

import jax_dataloader as jdl
from jax_dataloader._runners.transport import dumps, loads
from tests.support import Rows, notes, rows_of


def sent(value):
    return loads(dumps(value, outward=True))


def test_an_open_text_file_is_refused(tmp_path):
    (tmp_path / "lines").write_text("café 0\ncafé 1\n", "utf8")
    with open(tmp_path / "lines", encoding="utf8") as file:
        dataset = Rows(2, lambda i: (file.seek(8 * i), file.readline())[1])
        with pytest.raises(TypeError, match="open text file.*num_workers=1") as caught:
            list(jdl.DataLoader(dataset, num_workers=1))
        assert "worker_type='thread'" in notes(caught)
        with jdl.DataLoader(dataset, num_workers=1, worker_type="thread") as loader:
            assert list(loader) == [["café 0\n"], ["café 1\n"]]


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("offset", [0, 128, 4096, 5000])
def test_a_memmap_whose_path_means_another_file(offset, moved, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    np.arange(2000).tofile(old)
    np.zeros(2000, int).tofile(new)
    mapped = np.memmap(old, int, "r", offset)[1:]
    by_path = dumps(mapped, outward=True)
    if moved:
        old.rename(tmp_path / "moved")
    new.replace(old)
    assert len(by_path) == 1
    assert sent(mapped).tolist() == list(range(offset // 8 + 1, 2000))
    with pytest.raises(OSError, match="was replaced"):
        loads(by_path)


def test_an_hdf5_file_whose_path_means_another_file(tmp_path, monkeypatch):
    import h5py

    (tmp_path / "other").mkdir()
    for path, values in {"x.h5": [1, 2], "other/x.h5": [3, 4]}.items():
        with h5py.File(tmp_path / path, "w") as file:
            file["x"] = values
    monkeypatch.chdir(tmp_path)
    with h5py.File("x.h5", locking=False) as file:
        os.chdir("other")
        assert sent(file["x"])[:].tolist() == [1, 2]
        os.replace("x.h5", "../x.h5")
        with pytest.raises(TypeError, match="no longer leads"):
            sent(file["x"])
        with jdl.DataLoader(file["x"], num_workers=1, worker_type="thread") as loader:
            assert rows_of(loader) == [[1], [2]]


def test_tensors_that_start_at_one_address():
    import torch

    table = np.arange(6).reshape(3, 2)
    column, whole = sent([torch.from_numpy(table[:, 0]), torch.from_numpy(table)])
    assert column.tolist() == [0, 2, 4] and whole.tolist() == [[0, 1], [2, 3], [4, 5]]
