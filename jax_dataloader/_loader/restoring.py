"""Fit a saved state and a loader's pipeline to each other. The loader doesn't change here.

The pipeline is opened again with what the state needs: the orders of the release that began the run,
its lanes, and its mixtures. With `strict=False`, the state is rewritten for what has changed since.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from jax_dataloader._base.checks import check_flag
from jax_dataloader._loader.lengths import find_length_change
from jax_dataloader._loader.numbering import check_numbering
from jax_dataloader._loader.pipeline import Pipeline
from jax_dataloader._loader.scope import KeptOrders
from jax_dataloader._plans.changes import Changes, find_changes, remix
from jax_dataloader._plans.migrations import FIRST_MENDED, first_shuffles
from jax_dataloader._plans.open_epoch import OpenEpoch
from jax_dataloader._plans.position import Position
from jax_dataloader._plans.state import decode
from jax_dataloader._streams.base import Context


class Fitted(NamedTuple):
    pipeline: Pipeline
    at: Position
    warnings: list[str]  # of what changes at this restore


def _reopened(dataset: Any, pipeline: Pipeline, **asked: Any) -> Pipeline:
    restored = replace(pipeline.parts.restored, **asked)
    return Pipeline(dataset, replace(pipeline.parts, restored=restored))


def _ordered_otherwise(saved: dict[str, Any], pipeline: Pipeline, strict: bool) -> frozenset[str]:
    "As `first_shuffles`, where another length of packed rows is no difference."
    plan = pipeline.plan
    lengths = find_length_change(saved, plan, strict)
    return first_shuffles(lengths.relabelled(saved, plan) if lengths else saved, plan)


def _with_orders_of(
    saved: dict[str, Any], dataset: Any, pipeline: Pipeline, strict: bool
) -> Pipeline:
    "The pipeline that orders its rows as the one did that saved the state."
    has_newer = any(format > saved["orders"] for format in pipeline.registry.new_orders)
    orders = KeptOrders(saved["orders"]) if has_newer else KeptOrders()
    if pipeline.parts.restored.orders != orders:
        pipeline = _reopened(dataset, pipeline, orders=orders)
    mended = FIRST_MENDED in pipeline.registry.new_orders
    if mended and (names := _ordered_otherwise(saved, pipeline, strict)):
        earlier = _reopened(dataset, pipeline, orders=replace(orders, first_shuffles=names))
        if _ordered_otherwise(saved, earlier, strict) != names:  # else the cause is another
            return earlier
    return pipeline


def _laid_out_as(
    saved: dict[str, Any], dataset: Any, pipeline: Pipeline, changes: Changes
) -> Pipeline:
    "The pipeline with the lanes, mixtures and batch sizes that a state needs."
    lanes = saved["plan"].get("num_lanes")
    other_lanes = lanes and pipeline.plan.lanes not in (None, lanes)
    sizes = pipeline.options.batch_sizes_to_keep(saved["plan"], pipeline.plan.shard.total)
    before = pipeline.parts.restored
    if other_lanes or changes.recipes != before.changed or sizes != before.batch_sizes:
        return _reopened(dataset, pipeline, lanes=lanes, changed=changes.recipes, batch_sizes=sizes)
    return pipeline


def fit_state(saved: dict[str, Any], dataset: Any, pipeline: Pipeline, strict: bool) -> Fitted:
    "The pipeline that goes on from a whole state, and the position there."
    pipeline = _with_orders_of(saved, dataset, pipeline, check_flag("strict", strict))
    lengths = find_length_change(saved, pipeline.plan, strict)
    if lengths:
        saved = lengths.relabelled(saved, pipeline.plan)
    changes = find_changes(saved, pipeline.plan, strict)
    pipeline = _laid_out_as(saved, dataset, pipeline, changes)

    remixes = bool(changes.fresh)
    warnings = [changes.message] if remixes else []
    if lengths:
        saved = lengths.rewound(saved, pipeline.plan, remixes)
        warnings.append(lengths.message)
    if remixes:
        saved = remix(saved, pipeline.plan, changes)
    at = decode(saved, pipeline.plan, strict, remixes)
    check_numbering(saved, pipeline.registry)
    return Fitted(pipeline, at, warnings)


def open_at(pipeline: Pipeline, at: Position, context: Context) -> OpenEpoch | None:
    """Open the streams at a restored position, so that one that can't be reached is refused now.
    This sets `at.end`. Without streams to resume, or with no rows left, it gives `None`."""
    at.end = pipeline.plan.end(context.seed, at)
    if not at.stream_state:
        return None
    opened = OpenEpoch(pipeline.tasks(at, context), context, {})
    if opened.is_empty():
        at.end = at.step
        return None
    return opened
