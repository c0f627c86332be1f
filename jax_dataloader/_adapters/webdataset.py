"""Refuse a pipeline that would give each shard another order.

Without `presplit`, every shard must read the same rows in the same order. A WebDataset pipeline
shows in its stages whether it would.
"""

from __future__ import annotations

from typing import Any

from jax_dataloader._adapters.base import shards_would_differ, splits_other_orders

# Without a seed, `WebDataset` draws one up to a million and keeps no sign of that. A small one is
# taken for the user's: the hosts of a job hardly all draw one.
_DRAWN_SEEDS = range(4096, 1_000_001)


def _name(stage: Any) -> str:
    return str(getattr(getattr(stage, "f", stage), "__name__", type(stage).__name__))


def _drawn_seed(pipeline: Any) -> int | None:
    seed = getattr(pipeline, "seed", None)
    return seed if isinstance(seed, int) and seed in _DRAWN_SEEDS else None


def _varies(stage: Any, drawn_seed: int | None) -> bool:
    name = _name(stage)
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


def check_node_split(pipeline: Any, hosts: int) -> None:
    names = list(map(_name, pipeline.pipeline))
    if "split_by_node" not in names or hosts == 1:
        return
    before = pipeline.pipeline[: names.index("split_by_node")]
    varying = [_name(stage) for stage in before if _varies(stage, _drawn_seed(pipeline))]
    if any(name.startswith("Resampled") for name in varying):
        return  # each host draws its own files, so there is nothing to divide
    if varying:
        raise splits_other_orders(
            "this WebDataset shuffles with no seed before split_by_node",
            "Give that shuffle a small seed= such as 0, or move it after the split.",
        )
    from webdataset.utils import pytorch_worker_info

    if pytorch_worker_info()[1] == 1:
        raise ValueError(
            f"split_by_node would give all {hosts} hosts every row: it asks torch.distributed for "
            "the number of hosts, and finds one. Set the environment variables RANK and WORLD_SIZE "
            "to jax.process_index() and jax.process_count()."
        )


def check_stages(pipeline: Any) -> None:
    drawn_seed = _drawn_seed(pipeline)
    if any(_varies(stage, drawn_seed) for stage in pipeline.pipeline):
        raise shards_would_differ(
            "this WebDataset splits itself or shuffles with no seed",
            "Pass presplit='hosts' with a nodesplitter, give it and each shuffle a small seed= "
            "such as 0, or leave the shuffling to the loader.",
        )
