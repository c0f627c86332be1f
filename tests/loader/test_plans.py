"""The smallest use of each module in `_plans/`."""

import numpy as np

from jax_dataloader._adapters.base import Indices
from jax_dataloader._adapters.passes import Passes
from jax_dataloader._base.tasks import Shard
from jax_dataloader._loader.opener import Opener
from jax_dataloader._loader.sampling import Sampling
from jax_dataloader._loader.scope import Restored
from jax_dataloader._plans.base import SlicePlan
from jax_dataloader._plans.position import Position, Progress
from jax_dataloader._plans.state import combine, encode
from jax_dataloader._plans.streamed import SamplerPlan
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._streams.base import Context
from jax_dataloader._streams.ordered import EachOnce, Ordered


def test_base():
    rows = Ordered(ArraySource(np.arange(7)), EachOnce(7, shuffle=False))
    plan = SlicePlan(rows, batch_size=2, drop_last=False, shard=Shard(1, 2), lanes=None)
    assert [each.tolist() for each in plan.rows(0, Position(0))] == [[2, 3], [6]]


def test_position():
    progress = Progress()
    at = progress.begin(endless=False)
    at.step, at.end = 1, 2
    assert progress.current() == (at, 1)
    at.step = 2
    assert progress.current() == (Position(1), 2)


def test_sampling():
    options = Sampling(batch_size=2, shuffle=True)
    assert options.plan(np.arange(5), Opener(options.scope(0, [], Restored())), Shard()).steps == 3


def test_state():

    plan = Sampling().plan(range(9), Opener(), Shard())
    state = combine(encode(2**100, Position(3, 4), next_epoch=4, plan=plan))
    assert (int(state["seed"]), state["epoch"], state["step"]) == (2**100, 3, 4)


def test_streamed():

    passes = Passes(Indices([4, 3, 2, 1, 0], size=5, whole_batches=False))
    plan = SamplerPlan(
        ArraySource(np.arange(5)), passes, batch_size=2, drop_last=False, shard=Shard()
    )
    stream_state = next(plan.tasks(Position(0), Context(0, 0, resources=None))).stream_state
    rest = plan.tasks(Position(0, step=1, stream_state=stream_state), Context(0, 0, resources=None))
    assert [task.rows.tolist() for task in rest] == [[2, 1], [0]]
