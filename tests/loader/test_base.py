"""The smallest use of each module in `_base/`."""

import pickle

import numpy as np

from jax_dataloader._base.checks import check_int, check_rows, is_a
from jax_dataloader._base.draws import Visit, current_draws
from jax_dataloader._base.failures import attempt
from jax_dataloader._base.naming import FileRows, name_rows
from jax_dataloader._base.permute import TABLE_LIMIT, hash_key, permutation, permute_each
from jax_dataloader._base.runs import ranges
from jax_dataloader._base.tasks import Lane, Shard
from jax_dataloader._base.threads import Threads
from jax_dataloader._columns.columns import Column, stack
from jax_dataloader._columns.dtypes import checked_cast
from jax_dataloader._columns.gather import LARGE, Pieces, gatherer
from jax_dataloader._columns.joining import join_columns, take_rows
from jax_dataloader._columns.ragged import as_ragged, pad, truncate
from jax_dataloader._columns.tree import dotted, snapshot, tree_map
from jax_dataloader._sources.spans import Episodes
from jax_dataloader._steps.mix.dealing import Dealer, Schedule


def test_checks():
    assert check_int("batch_size", np.int64(4)) == 4
    assert check_rows("sampler", [0, -1], size=5).tolist() == [0, 4]
    assert is_a(np.ones(1), "numpy", "ndarray") and not is_a(1, "never_imported", "Tensor")


def test_columns():
    assert ranges(np.array([10, 0]), np.array([2, 3])).tolist() == [10, 11, 0, 1, 2]
    batch = stack(Column([{"x": [1, 2], "name": "a"}, {"x": [3, 2**63], "name": "b"}]))
    assert batch["x"].dtype == np.uint64 and batch["name"] == ["a", "b"]


def test_dealing():
    dealer = Dealer(Schedule([0], np.array([[70.0, 20, 10]])), Lane())
    assert np.bincount(dealer.deal(np.arange(10))[0]).tolist() == dealer.counts(10) == [7, 2, 1]


def test_draws():
    def draw(_):
        return current_draws.get().generator().random()

    visit = Visit(seed=0, epoch=0, positions=range(10, 13), rows=np.array([7, 8, 9]))
    assert visit.call_each(draw, "abc")[2:] == visit.select(np.array([2])).call_each(draw, "c")


def test_dtypes():
    assert checked_cast(np.array([1, 255]), "uint8", (), fix="").tolist() == [1, 255]


def test_failures():
    failure = pickle.loads(pickle.dumps(attempt(int, "x")))
    assert isinstance(failure.error, ValueError) and "Traceback" in failure.error.__notes__[0]


def test_gather():
    images = np.arange(4, dtype=np.uint8).repeat(LARGE).reshape(4, -1)
    take = gatherer(images, 2)
    corner = take(np.array([3, 1]), 0)[:, 0]
    assert take(np.array([0, 2]), 0)[:, 0].tolist() == [0, 2]
    assert corner.tolist() == [3, 1]
    pieces = Pieces([np.arange(3), np.arange(10, 14)])
    assert pieces.take(np.array([1, 0]), np.array([3, 2])).tolist() == [13, 2]
    assert pieces.gather(pieces.starts[[1]] + 1, width=2).tolist() == [[11, 12]]


def test_joining():
    joined = join_columns([{"x": np.int8([1, 2])}, {"x": np.empty(0, np.int32)}])
    assert joined["x"].dtype == np.int32 and take_rows(joined, np.array([1]))["x"].tolist() == [2]


def test_naming():
    rows = FileRows(np.array([7]), np.array([2]), lambda address: ("a.tar", f"row {address}"))
    assert name_rows(rows, {"__key__": "cat"}) == "row 7 (a.tar, row 2) with __key__ 'cat'"


def test_permute():
    passes = np.arange(3).repeat(5)
    rows = permute_each(np.tile(np.arange(5), 3), np.full(15, 5), hash_key(0), passes).reshape(3, 5)
    assert (np.sort(rows) == np.arange(5)).all() and len(set(map(tuple, rows))) == 3
    n = TABLE_LIMIT + 5
    rows = permutation(n, hash_key(42, 0, "shuffle"))(np.arange(n))
    assert np.array_equal(np.sort(rows), np.arange(n))
    assert abs(np.corrcoef(rows, np.arange(n))[0, 1]) < 0.01
    assert abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 0.01


def test_ragged():
    rows = as_ragged(Column([[1, 2, 3], [4]]), ())
    assert pad(truncate(rows, 2), -1).tolist() == [[1, 2], [4, -1]]


def test_spans():
    rows, is_pad = Episodes(np.array([0, 3, 5]), 3, 1, (1, 0)).locate(np.arange(3))
    assert rows.tolist() == [[0, 0, 1], [0, 1, 2], [3, 3, 4]] and is_pad[:, 0].tolist() == [
        True,
        False,
        True,
    ]


def test_tasks():
    assert [Lane(number, 3).span(8) for number in range(3)] == [range(3), range(3, 6), range(6, 8)]
    assert Shard(1, 2).cut(count=5, limit=4) == slice(4, 5)
    assert Shard(1, 2).lanes(4) == [Lane(2, 4), Lane(3, 4)]


def test_threads():
    threads = Threads(2, "example")
    assert [threads.wait(threads.submit(abs, -n)) for n in range(3)] == [0, 1, 2]
    threads.close()
    assert not any(thread.is_alive() for thread in threads.threads)


def test_tree():
    sample = {"text": {"ids": [1, 2]}, "label": 0}
    assert tree_map(lambda leaf, path: dotted(path), sample) == {
        "text": {"ids": "text.ids"},
        "label": "label",
    }
    buffer = np.zeros(2)
    kept = snapshot({"x": buffer})
    buffer += 1
    assert kept["x"].tolist() == [0, 0]
