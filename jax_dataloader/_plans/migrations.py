"""What states of earlier releases need in order to go on. nbs/stored.md has their formats."""

from __future__ import annotations

from typing import Any

from jax_dataloader._loader.opener import ALL_DATA
from jax_dataloader._plans.base import Plan
from jax_dataloader._plans.position import Position
from jax_dataloader._steps.mix.recipe import Recipe


def first_shuffles(state: dict[str, Any], plan: Plan) -> frozenset[str]:
    """The data that must be shuffled as it first was, for `state` to fit: `ALL_DATA`, or the names
    of a mixture's sources.

    Data in few chunks was once mixed in a buffer of 10,000 rows, and a Hugging Face stream kept the
    order of its files. A state shows that only by describing another order than the plan does.
    """
    if state["mixture"] and plan.recipe:
        saved = {each.name: each.data for each in Recipe.from_json(state["mixture"]).sources}
        return frozenset(
            each.name
            for each in plan.recipe.sources
            if saved.get(each.name, each.data) != each.data
        )
    if state["plan"]["order"] != plan.describe(Position(0))["order"]:
        return frozenset({ALL_DATA})
    return frozenset()
