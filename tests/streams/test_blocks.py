"""The smallest use of each module in `_streams/`."""

from itertools import islice
from types import SimpleNamespace

import numpy as np

from jax_dataloader._adapters.base import Adapter
from jax_dataloader._adapters.detect import open_adapter
from jax_dataloader._adapters.huggingface import HuggingFaceStream
from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.replay import Replayed
from jax_dataloader._adapters.steering import Snapshots, Steering, parse_native_state
from jax_dataloader._adapters.tensorflow import TensorStream
from jax_dataloader._base.tasks import Lane
from jax_dataloader._codecs.text.shifting import Shift
from jax_dataloader._runners.base import EpochResources, LoaderResources, Payload, Runner
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Want, even_chunks
from jax_dataloader._sources.held import Items, whole
from jax_dataloader._steps.filter import Keep, Processed
from jax_dataloader._steps.map import Step
from jax_dataloader._steps.mix.dealing import Schedule
from jax_dataloader._steps.mix.mixture import Mixture
from jax_dataloader._steps.packing.tokens import ShiftDocuments, TokenPacker
from jax_dataloader._steps.packing.windows import Packed
from jax_dataloader._steps.repeat import Repeated
from jax_dataloader._streams.base import Context, Run, Stream
from jax_dataloader._streams.block import Block
from jax_dataloader._streams.chunked import Chunked
from jax_dataloader._streams.cursor import Cursor
from jax_dataloader._streams.ordered import EachOnce
from jax_dataloader._streams.shuffle import shuffled


def test_adapters():
    sources, _ = Adapter(range(5)).read(range(5), None, size=2, state=None)
    assert [source.items for source in sources] == [[0, 1], [2, 3], [4]]


def test_base():
    class Letters(Stream):
        def open(self, run, size, state):
            for number in range(state or 0, 2):
                yield Block.of(*whole(Items(list(["abc", "de"][number])))), number

    run = Run(Context.without_workers(0, 0), seed=0, epoch=0)
    cursor = Cursor(Letters(), run, size=2)
    assert cursor.take(4).read(Want(), None) == list("abcd")
    assert Cursor(Letters(), run, 2, cursor.mark()).take(4).read(Want(), None) == ["e"]


def test_block():
    block = Block.join([Block.of(*whole(Items(["a", "b"]))), Block.of(*whole(Items(["c"])))])
    assert block.take(np.array([2, 0])).read(Want(), None) == ["c", "a"]
    assert len(block.merged().parts) == 1


def test_chunked():
    source = ArraySource(np.arange(64))
    stream = Chunked(source, even_chunks(source, 2), buffer=32)
    buffers = [block.read(Want(), None) for block, _ in stream.open(Run(None, 0, 0), 8, 0)]
    assert sorted(buffers[0]) == list(range(0, 64, 2)) and sorted(buffers[1]) == list(
        range(1, 64, 2)
    )


def test_detect():
    assert type(open_adapter(iter([1]))) is Adapter and open_adapter([1]) is None


def test_filter():
    odd = Keep(Step(lambda n: n % 2, False, "filter", 0))
    stream = Processed(Replayed(Passes(Adapter(range(7)))), odd, "filter", block_rows=4)
    resources = EpochResources(
        LoaderResources(Runner, None), Payload([], None, None), key=(0,), temporary=True
    )
    cursor = Cursor(stream, Run(Context(0, 0, resources), seed=0, epoch=0), size=2)
    assert cursor.take(9).read(Want(), None).tolist() == [1, 3, 5]


def test_huggingface():
    import datasets

    stream = datasets.Dataset.from_dict({"i": range(3)}).to_iterable_dataset()
    tables, _ = HuggingFaceStream(stream).read(stream, Run(None, 0, 0), size=2, state=None)
    assert [table.size for table in tables] == [2, 1]


def test_mixture():
    sources = [
        Repeated(Replayed(Passes(Adapter(letters))), "", False) for letters in (["a", "b"], ["x"])
    ]
    stream = Mixture(sources, Schedule([0], np.array([[2.0, 1]])))
    cursor = Cursor(stream, Run(Context(0, 0, resources=None), seed=0, epoch=0), size=2)
    assert "".join(cursor.take(6).read(Want(), None)) == "axbaxb"


def test_ordered():
    rows = EachOnce(5, shuffle=True).rows(seed=42, epoch=0, lane=Lane())(np.arange(5))
    assert sorted(rows) == [0, 1, 2, 3, 4]


def test_pack():
    shift = Shift(9, -100, False, None, None, True)
    work = ShiftDocuments(shift, limit=None, truncate=False, keep=[])
    documents = Processed(
        Replayed(Passes(Adapter([[1, 2, 3], [4, 5]]))), work, "pack", block_rows=4
    )
    resources = EpochResources(
        LoaderResources(Runner, None), Payload([], None, None), key=(0,), temporary=True
    )
    packer = TokenPacker(shift, 2, split=True, max_segments=None, keep=[], mixed=False)
    cursor = Cursor(
        Packed(documents, packer, shuffle=False, passes_apart=True),
        Run(Context(0, 0, resources), 0, 0),
        2,
    )
    assert cursor.take(9).read(Want(), None)["targets"].tolist() == [[2, 3], [9, 5], [9, -100]]


def test_passes():
    passes = Passes(Adapter(iter(range(5))))
    run = Run(None, 0, 0)
    assert next(passes.peek(run, 2)[1]).items == [0, 1]
    assert [source.items for source in passes.start(passes.adapter, run, 2)[1]] == [
        [0, 1],
        [2, 3],
        [4],
    ]


def test_repeat():
    stream = Repeated(Replayed(Passes(Adapter(range(3)))), "the example", shuffled=False)
    cursor = Cursor(stream, Run(Context(0, 0, resources=None), seed=0, epoch=0), size=2)
    assert cursor.take(7).read(Want(), None).tolist() == [0, 1, 2, 0, 1, 2, 0]


def test_replay():
    run = Run(Context(0, 0, resources=None), seed=0, epoch=0)
    _, checkpoint = next(islice(Replayed(Passes(Adapter(range(5)))).open(run, 2, None), 1, None))
    rest = Replayed(Passes(Adapter(range(5)))).open(run, 2, checkpoint.saved())
    assert [block.read(Want(), None).tolist() for block, _ in rest] == [[2, 3], [4]]


def test_shuffle():
    blocks = shuffled(iter([Block.of(*whole(Items(list(range(10)))))]), buffer=4, seed=0, epoch=0)
    rows = Block.join(list(blocks)).read(Want(), None).tolist()
    assert sorted(rows) == list(range(10)) != rows


def test_steering():

    import torch

    sampler = torch.utils.data.DistributedSampler(range(4), 2, 0)
    steering = Steering(sampler)
    assert steering.steer(sampler, 3) == 3
    sampler.set_epoch(3)
    assert steering.steer(sampler, 4) == 3
    state = SimpleNamespace(get_state=lambda: {"at": np.int64(3), "raw": b"\xff"}, set_state=print)
    assert parse_native_state(Snapshots(state, False).take()) == {"at": 3, "raw": b"\xff"}


def test_tensorflow():
    import tensorflow as tf

    sources, _ = TensorStream(tf.data.Dataset.range(3)).read(None, None, size=2, state=None)
    assert [source.tree.tolist() for source in sources] == [[0, 1], [2]]
