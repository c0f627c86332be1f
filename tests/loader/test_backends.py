"""The smallest use of each module in `loaders/`."""

import numpy as np

from jax_dataloader._loader.base import BaseDataLoader
from jax_dataloader._loader.epoch import EpochIterator
from jax_dataloader._loader.options import Options
from jax_dataloader._loader.pipeline import Parts, Pipeline
from jax_dataloader._plans.position import Progress
from jax_dataloader._runners.base import EpochResources, LoaderResources, Runner
from jax_dataloader._streams.base import Context


def test_base():
    loader = BaseDataLoader([1, 2, 3], batch_size=2, collate_fn=sum)
    assert list(loader) == [3, 3] and loader.epoch == 1


def test_options():
    options, native = Options.parse({"batch_size": np.int64(4), "extra": 1}, native=("extra",))
    assert options.batch_size == 4 and native == {"extra": 1}


def test_pipeline():

    pipeline = Pipeline(
        np.arange(3), Parts(Options(2, pad_batches=True), lambda _: None, None, False)
    )
    resources = EpochResources(
        LoaderResources(Runner, None), pipeline.payload, key=(0,), temporary=False
    )
    context, progress = Context(seed=0, epoch=0, resources=resources), Progress()
    at = progress.begin(endless=False)
    epoch = EpochIterator(
        pipeline.run(pipeline.tasks(at, context), context), resources, at, progress
    )
    assert [batch.index.tolist() for batch in epoch] == [[0, 1], [2, -1]] and at.step == 2
