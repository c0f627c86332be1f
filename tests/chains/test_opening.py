"""The smallest use of each module in `_opening/`."""

import numpy as np

from jax_dataloader._base.tasks import Lane
from jax_dataloader._loader.opener import Opener
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._steps.mix.dealing import Schedule
from jax_dataloader._steps.mix.opening import Mixed
from jax_dataloader._streams.ordered import EachOnce, Ordered


def test_mixing():
    order = Mixed(
        [EachOnce(2, False), EachOnce(3, False)],
        np.array([0, 2, 5]),
        Schedule([0], np.ones((1, 2))),
        True,
    )
    index, source = order.labels(order.rows(0, 0, Lane())(np.arange(6)))
    assert index[source == 0].tolist() == [0, 1, 0] and index[source == 1].tolist() == [0, 1, 2]


def test_opener():

    opener = Opener().within(shuffle=True)
    assert type(opener.open(np.arange(3))) is ArraySource and type(opener.stream([1, 2])) is Ordered
