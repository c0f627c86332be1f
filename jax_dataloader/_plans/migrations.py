"""What states of earlier releases need in order to go on. nbs/stored.md has their formats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jax_dataloader._adapters.replay import OwnState, ReplayCheckpoint
from jax_dataloader._plans.base import Plan
from jax_dataloader._plans.position import Position
from jax_dataloader._steps.mix.recipe import Recipe
from jax_dataloader._streams.cursor import Mark

ALL_DATA = "all the data, whatever its name"


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    "Format 1 knew one stream or sampler, read in blocks of a batch, and had no lanes."
    step = state["step"]
    size = state["plan"]["global batch size"]
    old = state["mark"]
    stream_state = None
    if old:
        own = old["own"] and OwnState(blocks=step - 1, crc=old["previous"], state=old["own"])
        checkpoint: ReplayCheckpoint = {
            "format": 1,
            "pass": None,
            "size": size,
            "blocks": step,
            "own": own,
            "first": old["first"],
            "latest": old["latest"],
        }
        mark = Mark(count=step * size, token=checkpoint, rows=0, skip=None, check=None)
        stream_state = {"row": step * (size or 1), "lanes": {"0": mark}}
    added = {"then": state["epoch"] + 1, "origin": [0, 0], "passes": {}}
    return {**state, **added, "mark": stream_state}


def migrated(state: Mapping[str, Any]) -> dict[str, Any]:
    "A state of any format, with the keys of the present one."
    if state["format"] == 1:
        state = _from_format_1(state)
    return {"mixture": None, **state}


def first_shuffles(state: dict[str, Any], plan: Plan) -> frozenset[str]:
    """The data that must be shuffled as it first was, for `state` to fit: `ALL_DATA`, or the names
    of a mixture's sources.

    Data in few chunks was once mixed in a buffer of 10,000 rows, and a Hugging Face stream kept the
    order of its files. A state shows that only by describing another order than the plan does.
    """
    if state["mixture"] and plan.traits.recipe:
        saved = {each.name: each.data for each in Recipe.from_json(state["mixture"]).sources}
        return frozenset(
            each.name
            for each in plan.traits.recipe.sources
            if saved.get(each.name, each.data) != each.data
        )
    if state["plan"]["order"] != plan.describe(Position(0))["order"]:
        return frozenset({ALL_DATA})
    return frozenset()
