"""Sentence pairs, packed to a length for the source and one for the target."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import jax_dataloader as jdl
from benchmarks.timing import Race, Timed
from benchmarks.workloads import rng

LENGTHS = {"source": 256, "target": 256}
BATCH = 32
Epoch = Callable[[], Iterable[dict[str, Any]]]


def sentence_pairs(count: int) -> list[dict[str, np.ndarray]]:
    """A translation is about as long as its source."""
    sources = rng.lognormal(np.log(25), 0.6, count)
    lengths = np.stack([sources, sources * rng.lognormal(0, 0.2, count)], 1).clip(1, 256)
    return [
        {name: rng.integers(1, 32_000, n, np.int32) for name, n in zip(LENGTHS, pair)}
        for pair in lengths.astype(int)
    ]


def epochs() -> dict[str, Epoch]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    rows = sentence_pairs(20_000)
    # No threads is Grain's advice for data in memory.
    shuffled = grain.MapDataset.source(rows).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
    theirs = grain.experimental.FirstFitPackIterDataset(
        shuffled, length_struct=LENGTHS, num_packing_bins=32
    )
    ours = jdl.DataLoader(jdl.as_dataset(rows).pack_fields(LENGTHS), "jax", BATCH, True)
    return {"jdl jax": ours.__iter__, "Grain": theirs.batch(BATCH).__iter__}


def count_cells(epoch: Epoch) -> tuple[int, int]:
    """The source's tokens, and its cells with the padding."""
    segments = [batch["source_segment_ids"] for batch in epoch()]
    return sum(map(np.count_nonzero, segments)), sum(each.size for each in segments)


def pairs(_: Path) -> Race:
    """Source tokens are counted, so that emptier rows are no faster."""

    def tokens_per_second(epoch: Epoch) -> Timed:
        def rate() -> float:
            began = perf_counter()
            tokens, _ = count_cells(epoch)
            return tokens / (perf_counter() - began)

        return Timed(rate)

    return Race(1, {name: tokens_per_second(epoch) for name, epoch in epochs().items()})


def pairs_fill(_: Path) -> Race:
    """Not rates: the share of the source's cells that hold tokens."""

    def share(epoch: Epoch) -> Timed:
        return Timed(cache(lambda: float(np.divide(*count_cells(epoch)))))

    return Race(1, {name: share(epoch) for name, epoch in epochs().items()}, turn=0)


ALL = {"pairs": pairs, "pairs-fill": pairs_fill}
