"""The smallest use of each module in `_text/`."""

import numpy as np

from jax_dataloader._codecs.text.best_fit import best_fit
from jax_dataloader._codecs.text.cutting import Cut
from jax_dataloader._codecs.text.shifting import Shift
from jax_dataloader._columns.columns import Column


def test_best_fit():
    documents, starts = best_fit(np.array([2, 3, 1]), capacity=3)
    assert documents.tolist() == [1, 0, 2] and starts.tolist() == [0, 1, 3]


def test_cutting():
    row = Cut(4, 0, -100)(np.array([[1, 2, 0, 3, 4]]))
    assert row["targets"].tolist() == [[2, 0, -100, 4]] and row["positions"].tolist() == [
        [0, 1, 2, 0]
    ]


def test_shifting():
    inputs, targets = Shift(9, -100, False, None, None, True)(Column([[1, 2], [3]]))
    assert inputs.values.tolist() == [1, 2, 3] and targets.values.tolist() == [2, 9, 9]
