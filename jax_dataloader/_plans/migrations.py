"""What states of earlier releases need in order to go on. nbs/stored.md has their formats."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from jax_dataloader._adapters.replay import OwnState, ReplayCheckpoint
from jax_dataloader._base.marks import Mark
from jax_dataloader._plans.base import Plan
from jax_dataloader._plans.changes import saved_recipes
from jax_dataloader._plans.position import Position
from jax_dataloader._steps.mix.recipe import Recipes

ALL_DATA = "all the data, whatever its name"
FIRST_MENDED = 4  # the format that came with the orders of `first_shuffles`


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


def _from_format_3(state: Mapping[str, Any]) -> dict[str, Any]:
    "Format 3 had the recipe of one mixture, which all lanes changed at one draw. Format 2 had none."
    state = dict(state)
    recipe = state.pop("mixture", None)
    if recipe and recipe["change"]:
        epoch, row, offsets = recipe["change"]
        lanes = {str(lane): [row // len(offsets), each] for lane, each in enumerate(offsets)}
        recipe = {**recipe, "change": [epoch, row, lanes, None]}
    return {**state, "mixtures": [[[], recipe]] if recipe else []}


def migrated(state: Mapping[str, Any]) -> dict[str, Any]:
    "A state of any format, with the keys of the present one."
    if state["format"] == 1:
        state = _from_format_1(state)
    if state["format"] <= 3:
        state = _from_format_3(state)
    return {"orders": 4, **state}


def _differing(old: Recipes, new: Recipes) -> Iterator[tuple[str, ...]]:
    "The sources that have other digests. An inner mixture's covers its weights, so its sources tell."
    for path in old.keys() & new.keys():
        saved = {each.name: each.data for each in old[path].sources}
        for source in new[path].sources:
            inner = (*path, source.name)
            is_mixture = inner in old and inner in new
            if not is_mixture and saved.get(source.name, source.data) != source.data:
                yield inner


def first_shuffles(state: dict[str, Any], plan: Plan) -> frozenset[str]:
    """The data that must be shuffled as it first was, for `state` to fit: `ALL_DATA`, or the names
    of a mixture's sources.

    Data in few chunks was once mixed in a buffer of 10,000 rows, and a Hugging Face stream kept the
    order of its files. A state shows that only by describing another order than the plan does.
    """
    old = saved_recipes(state)
    if () in old and () in plan.recipes:
        return frozenset(path[0] for path in _differing(old, plan.recipes))
    if state["plan"]["order"] != plan.describe(Position(0))["order"]:
        return frozenset({ALL_DATA})
    return frozenset()
