"""Refuse a pipeline that would give each shard another order.

Without `presplit`, every shard must read the same rows in the same order. A WebDataset pipeline
shows in its stages whether it would.
"""

from __future__ import annotations

from typing import Any

from jax_dataloader._adapters.base import shards_would_differ

# Without a seed, `WebDataset` draws one up to a million and keeps no sign of that. A small one is
# taken for the user's: the hosts of a job hardly all draw one.
_DRAWN_SEEDS = range(4096, 1_000_001)


def _varies(stage: Any, drawn_seed: int | None) -> bool:
    name = getattr(getattr(stage, "f", stage), "__name__", type(stage).__name__)
    if name == "split_by_node":
        return True
    if name.startswith("Resampled"):
        return not getattr(stage, "deterministic", False) or stage.seed == drawn_seed
    if name == "SimpleShardList":
        return isinstance(stage.seed, float) and stage.seed > 1e9  # seed=True takes the time
    if name == "detshuffle":
        return bool(stage.bufsize and stage.seed == drawn_seed)
    if name == "_shuffle":
        switched_off = stage.args[:1] == (0,)
        seeded = stage.kw.get("seed") not in (None, drawn_seed) or "rng" in stage.kw
        return not (switched_off or seeded)
    return False


def check_stages(pipeline: Any) -> None:
    seed = getattr(pipeline, "seed", None)
    drawn_seed = seed if isinstance(seed, int) and seed in _DRAWN_SEEDS else None
    if any(_varies(stage, drawn_seed) for stage in pipeline.pipeline):
        raise shards_would_differ(
            "this WebDataset splits itself or shuffles with no seed",
            "Pass presplit='hosts' with a nodesplitter, give it and each shuffle a small seed= "
            "such as 0, or leave the shuffling to the loader.",
        )
