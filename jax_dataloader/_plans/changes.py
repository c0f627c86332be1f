"""From the state of one mixture to the same place in another."""

from __future__ import annotations

import bisect
import itertools
import operator
from typing import Any

from jax_dataloader._base.tasks import Lane, Shard
from jax_dataloader._plans.base import Plan
from jax_dataloader._plans.position import Position
from jax_dataloader._steps.mix.dealing import Dealer
from jax_dataloader._steps.mix.recipe import Change, Recipe


def _differences(old: Recipe, new: Recipe, draws: int, lanes: int) -> list[str]:
    "What has changed that the rows so far depend on."
    added, removed = ([n for n in a.names if n not in b.names] for a, b in ((new, old), (old, new)))
    found = [f"{names} {verb}" for names, verb in ((added, "added"), (removed, "removed")) if names]
    lane = Lane(0, lanes)
    if old.names != new.names or old.schedule.digest(draws, lane) != new.schedule.digest(
        draws, lane
    ):
        before, after = (
            {
                name: round(share, 4)
                for name, share in zip(
                    r.names, r.shares[bisect.bisect(r.firsts, draws * lanes) - 1]
                )
            }
            for r in (old, new)
        )
        found.append(f"the shares were {before} and are now {after}")
    return found


def _carried_over(old: Recipe, new: Recipe, epoch: int, row: int, lanes: int) -> Recipe:
    "The new recipe, in which each source that stays goes on from where it is."
    known = dict(zip(old.names, old.sources))
    numbers = itertools.count(old.numbers_used)
    sources = [
        known.get(each.name) or each._replace(number=next(numbers), ordered=False)
        for each in new.sources
    ]
    offsets = []
    draws = row // lanes
    for lane in Shard().lanes(lanes):
        counts = map(
            operator.add, Dealer(old.schedule, lane).counts(draws), old.offsets(epoch, lane, draws)
        )
        had = dict(zip(old.names, counts))
        dealt = Dealer(new.schedule, lane).counts(draws)
        offsets.append([had.get(name, 0) - count for name, count in zip(new.names, dealt)])
    return Recipe(sources, new.firsts, new.shares, next(numbers), Change(epoch, row, offsets))


def _checkpoints(mark: Any, old: Recipe, new: Recipe, row: int, lanes: int) -> dict[str, object]:
    "The lanes' positions, with those of their sources under the new numbers."
    moved = {str(i): str(new.names.index(n)) for i, n in enumerate(old.names) if n in new.names}
    found = {}
    for lane in mark["lanes"] if mark else map(str, range(lanes)):
        saved = mark["lanes"][lane]["token"]["sources"] if mark else {}
        token = {
            "count": row // lanes,
            "sources": {moved[i]: at for i, at in saved.items() if i in moved},
        }
        found[lane] = {"count": row // lanes, "token": token, "rows": 0, "skip": 0, "check": None}
    return {"row": row, "lanes": found}


def remix(
    state: dict[str, Any], plan: Plan, strict: bool
) -> tuple[dict[str, Any], Recipe | None, str]:
    """The state for this plan; the recipe that its mixture must go on from, if it was ever changed; and
    what has changed just now."""
    if not (state["mixture"] and (new := plan.traits.recipe)):
        return state, None, ""
    old = Recipe.from_json(state["mixture"])
    saved = state["plan"]
    row = Position(0, state["step"], None, tuple(state["origin"])).row(saved["global batch size"])
    lanes = saved["num_lanes"]
    data = {source.name: source.data for source in old.sources}
    if strict:
        if any(name != there and name in data for name, there in zip(new.names, old.names)):
            raise ValueError(
                f"The state is for another loader: the sources are {new.names} here but {old.names} "
                "in the state. Build the mixture as it was, or pass strict=False."
            )
        return state, old if old.change else None, ""
    for source in new.sources:
        if data.get(source.name, source.data) != source.data:
            raise ValueError(
                f"The source {source.name!r} has other data than in the state, or is read or shuffled "
                "in another way. To start it from its beginning, give it a new name."
            )
    if not (differences := _differences(old, new, row // lanes, lanes)):
        return state, old if old.change else None, ""
    counted = "weights so far" in saved
    if not counted and row != (state["mark"]["row"] if state["mark"] else 0):
        raise ValueError(
            "The state was saved after set_step. To change the mixture, save one after a batch."
        )
    mark = None if plan.traits.counted else _checkpoints(state["mark"], old, new, row, lanes)
    message = f"The mixture changes at step {state['step']}: {'; '.join(differences)}."
    return {**state, "mark": mark}, _carried_over(old, new, state["epoch"], row, lanes), message
