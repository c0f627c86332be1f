"""From the state of one mixture to the same place in another."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

from jax_dataloader._base.marks import Mark
from jax_dataloader._base.tasks import Lane
from jax_dataloader._plans.base import Plan, SteadyPlan
from jax_dataloader._plans.position import Position
from jax_dataloader._steps.mix.recipe import Change, Recipe, Recipes, Switch
from jax_dataloader._steps.mix.remix import Remix

_Pairs: TypeAlias = dict[tuple[str, ...], tuple[Recipe, Recipe]]  # by path: as saved, and as now
_FIRST_NEW_PLACE = 10_000  # of a new source's steps, whose draws must be like no other step's


def saved_recipes(state: Mapping[str, Any]) -> Recipes:
    return {tuple(path): Recipe.from_json(recipe) for path, recipe in state["mixtures"]}


def saved_row(state: Mapping[str, Any]) -> int:
    size = state["plan"]["global batch size"]
    stride = size if isinstance(size, int) and size else 1
    return Position(0, state["step"], None, tuple(state["origin"])).row(stride)


def _shares(recipe: Recipe, row: int) -> dict[str, float]:
    return dict(zip(recipe.names, recipe.schedule.shares_at(row).round(4).tolist()))


def _differences(old: Recipe, new: Recipe, row: int | None) -> list[str]:
    "What has changed that the rows before `row` depend on. With `None`, any stage may have begun."
    found = []
    if added := [name for name in new.names if name not in old.names]:
        found.append(f"{added} added")
    if removed := [name for name in old.names if name not in new.names]:
        found.append(f"{removed} removed")
    digests = {
        recipe.schedule.digest(2**62 if row is None else row, Lane()) for recipe in (old, new)
    }
    if old.names != new.names or len(digests) > 1:
        found.append(
            f"the shares were {_shares(old, row or 0)} and are now {_shares(new, row or 0)}"
        )
    return found


def _check_data(old: Recipe, new: Recipe, with_recipes: set[str]) -> None:
    data = {source.name: source.data for source in old.sources}
    for source in new.sources:
        if source.name not in with_recipes and data.get(source.name, source.data) != source.data:
            raise ValueError(
                f"The source {source.name!r} has other data than in the state, or is read or shuffled "
                "in another way. To start it from its beginning, give it a new name."
            )


def _carried_over(old: Recipe, new: Recipe, epoch: int, row: int, direct: bool) -> Recipe:
    """The new recipe, in which each source that stays keeps its shuffle. It has no switches yet.
    Unless the loader reads it `direct`ly, the steps above it must keep their places too."""
    known = dict(zip(old.names, old.sources))
    numbers = itertools.count(old.numbers_used)
    sources = []
    for source in new.sources:
        if source.name in known:
            sources.append(known[source.name])
        else:
            number = next(numbers)
            place = source.place if direct else _FIRST_NEW_PLACE + 100 * number
            sources.append(source._replace(number=number, place=place, ordered=False))
    earlier = replace(old, change=old.change and old.change._replace(earlier=None))
    change = Change(epoch, row, {}, earlier)
    return Recipe(
        sources, new.firsts, new.shares, next(numbers), None if direct else old.next_place, change
    )


class Changes(NamedTuple):
    recipes: Recipes  # of the mixtures that were ever changed
    fresh: list[tuple[str, ...]]  # those that change just now
    message: str


def _check_order(old: Recipe, new: Recipe) -> None:
    if any(name != there and name in old.names for name, there in zip(new.names, old.names)):
        raise ValueError(
            f"The state is for another loader: the sources are {new.names} here but {old.names} "
            "in the state. Build the mixture as it was, or pass strict=False."
        )


def _all_differences(both: _Pairs, plan: Plan, row: int) -> dict[tuple[str, ...], list[str]]:
    "Of each mixture that has any."
    found = {}
    for path, (old, new) in both.items():
        _check_data(old, new, {inner[-1] for inner in both if inner and inner[:-1] == path})
        is_direct = not path and plan.reads_mixture_directly
        if differences := _differences(old, new, row if is_direct else None):
            found[path] = differences
    return found


def _message(step: int, found: dict[tuple[str, ...], list[str]]) -> str:
    texts = [f"in {'/'.join(p)}, {text}" if p else text for p in found for text in found[p]]
    return f"The mixture changes at step {step}: {'; '.join(texts)}."


def find_changes(state: dict[str, Any], plan: Plan, strict: bool) -> Changes:
    saved = saved_recipes(state)
    both = {path: (saved[path], new) for path, new in plan.recipes.items() if path in saved}
    recipes = {path: old for path, (old, _) in both.items() if old.change}
    if strict:
        for old, new in both.values():
            _check_order(old, new)
        return Changes(recipes, [], "")
    row = saved_row(state)
    found = _all_differences(both, plan, row)
    # A mixture changes with any inside it.
    fresh = [path for path in both if any(inner[: len(path)] == path for inner in found)]
    for path in fresh:
        direct = not path and plan.reads_mixture_directly
        recipes[path] = _carried_over(*both[path], state["epoch"], row, direct)
    return Changes(recipes, fresh, _message(state["step"], found))


def remix(state: dict[str, Any], plan: Plan, changes: Changes) -> dict[str, Any]:
    "The state for a plan whose mixtures change now. This sets their switches."
    assert isinstance(plan, SteadyPlan)
    row = saved_row(state)
    lanes = state["plan"]["num_lanes"]
    counted = "weights so far" in state["plan"]
    if not counted and row != (state["mark"]["row"] if state["mark"] else 0):
        raise ValueError(
            "The state was saved after set_step. To change the mixture, save one after a batch."
        )
    saved = {str(lane): Mark(count=row // lanes) for lane in range(lanes)}
    if state["mark"]:
        saved = state["mark"]["lanes"]
    recipes = [plan.recipes[path] for path in changes.fresh]
    marks = {}
    for number, mark in saved.items():
        for recipe in recipes:  # for one that the lane has not yet read
            cast(Change, recipe.change).lanes[number] = Switch(0, [0] * len(recipe.sources))
        way = Remix(state["epoch"], Lane(int(number), lanes), recipes)
        marks[number] = plan.mixture_stream.remixed(mark, way)
        way.finish(plan.mixture_stream, marks[number], int(state["seed"]), plan.rows_at_a_time)
    moved = {**(state["mark"] or {}), "row": row, "lanes": marks}
    return {**state, "mark": None if plan.traits.counted else moved}
