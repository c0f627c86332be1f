"""Write `state_dict()`, and check one before it is trusted. nbs/stored.md has the format."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from jax_dataloader._columns.tree import is_list
from jax_dataloader._plans.base import Plan
from jax_dataloader._plans.migrations import migrated
from jax_dataloader._plans.open_epoch import OpenEpoch
from jax_dataloader._plans.position import Position, plain

FORMAT = 5
_KEYS = {1: {"format", "seed", "epoch", "step", "plan", "mark", "checksum"}}
_KEYS[2] = _KEYS[1] | {"then", "origin", "passes"}
_KEYS[3] = _KEYS[2] | {"mixture"}
_KEYS[4] = _KEYS[2] | {"mixtures"}
_KEYS[5] = _KEYS[4] | {"orders"}
_BATCH_SIZE = "global batch size"


def _checksum(state: Mapping[str, object]) -> int:
    content = {key: value for key, value in state.items() if key != "checksum"}
    return zlib.crc32(json.dumps(content, sort_keys=True, default=repr).encode())


def _checked(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"The state must be the dict that state_dict() gave, but got a {type(state).__name__}."
        )
    version: Any = state.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"The state has format {version}, which is newer than this release reads ({FORMAT}). "
            "Upgrade jax_dataloader."
        )
    missing = sorted(_KEYS[version if version in range(1, FORMAT) else FORMAT] - state.keys())
    if missing or state["checksum"] != _checksum(state):
        cause = f"it lacks {missing}" if missing else "its checksum does not match its content"
        raise ValueError(f"The state is damaged: {cause}. Load it exactly as state_dict() gave it.")
    return migrated(state)


def sealed(state: Mapping[str, object]) -> dict[str, Any]:
    "The state, with its format and checksum."
    state = plain({**state, "format": FORMAT})
    return {**state, "checksum": _checksum(state)}


def encode(
    seed: int,
    at: Position,
    next_epoch: int,
    plan: Plan,
    opened: OpenEpoch | None = None,
    numbering: Mapping[tuple[str, ...], int] | None = None,
) -> dict[str, Any]:
    "A JSON-ready state. The pass of an epoch that is `opened` but waits is yet to be made."
    passes = opened.passes_before if opened else plan.passes()
    place = {
        "epoch": at.epoch,
        "step": at.step,
        "then": next_epoch,
        "origin": at.origin,
        "mark": at.stream_state,
    }
    about = {
        "plan": plan.describe(at),
        "orders": plan.orders or FORMAT,
        "passes": {} if at.stream_state else passes,
        "mixtures": [(path, recipe.to_json()) for path, recipe in plan.recipes.items()],
        "numbering": list((numbering or {}).items()),
    }
    return sealed({"format": FORMAT, "seed": str(seed), **place, **about})


def _add_switches(recipe: dict[str, Any] | None, other: dict[str, Any] | None) -> None:
    "A shard that changed a mixture from its own state knows only its own lanes' switches."
    if recipe and other and recipe["change"] and other["change"]:
        _, _, lanes, earlier = recipe["change"]
        lanes.update(other["change"][2])
        _add_switches(earlier, other["change"][3])


def combine(states: Any) -> dict[str, Any]:
    "One whole state of the present format, from a saved state or the list of all shards' states."
    first, *others = map(plain, map(_checked, states if is_list(states) and states else [states]))
    for other in others:
        for key in ("seed", "epoch", "step", "plan", "origin"):
            if other[key] != first[key]:
                raise ValueError(
                    f"The shards' states were not saved together: {key} is {first[key]!r} in one "
                    f"and {other[key]!r} in another. Save all shards after the same step."
                )
        first["passes"] = {**first["passes"], **other["passes"]}
        for (_, recipe), (_, theirs) in zip(first["mixtures"], other["mixtures"]):
            _add_switches(recipe, theirs)
        if first["mark"] and other["mark"]:
            first["mark"] = {
                **first["mark"],
                "lanes": {**first["mark"]["lanes"], **other["mark"]["lanes"]},
            }
    return cast("dict[str, Any]", first)


def _way_out(state: dict[str, Any], plan: Plan, names: list[str]) -> str:
    if names == [_BATCH_SIZE] and not plan.traits.whole_batches:
        return ", or pass strict=False"
    of_mixture = plan.traits.mixed or "a mixture" in str(state["plan"]["order"])
    if not of_mixture or {"order", "weights so far"}.isdisjoint(names):
        return ""
    if plan.recipes and state["mixtures"]:
        return ", or pass strict=False to change the mixture"
    if plan.recipes and state["format"] < 4:
        return (
            ". The state has no names for its sources: to change the mixture, restore it so, and "
            "save it again"
        )
    return ". Only a mixture by name can change at a restore"


def decode(state: dict[str, Any], plan: Plan, strict: bool, remixed: bool = False) -> Position:
    "The position in a whole state, provided that it was saved for this plan."
    saved = state["plan"]
    step, row = state["origin"]
    at = Position(state["epoch"], state["step"], state["mark"], (step, row))
    if not strict and plan.traits.whole_batches and not plan.recipes:
        raise ValueError(
            "strict=False lets the batch size change, but here a batch sampler or the stream "
            "itself decides the batches. Omit it."
        )
    resizable = not strict and not plan.traits.whole_batches
    if resizable and isinstance(saved[_BATCH_SIZE], int) and saved[_BATCH_SIZE] != plan.stride:
        at.origin = at.step, at.row(saved[_BATCH_SIZE])
        saved = {**saved, _BATCH_SIZE: plan.stride}
    here = plain(plan.describe(at))
    if names := _differences(saved, here, remixed):
        found = [f"{n} is {here.get(n)!r} here but {saved.get(n)!r} in the state" for n in names]
        raise ValueError(
            f"The state is for another loader: {'; '.join(found)}. Build the loader as it was when "
            f"the state was saved{_way_out(state, plan, names)}."
        )
    return at


def _differences(saved: dict[str, Any], here: dict[str, Any], remixed: bool) -> list[str]:
    "The names under which two descriptions of a plan differ, and may not."
    names = [name for name in {**saved, **here} if saved.get(name) != here.get(name)]
    if remixed:
        return [name for name in names if name not in ("order", "weights so far")]
    if _BATCH_SIZE in names:  # the rows so far were counted with the wrong size
        return [name for name in names if name != "weights so far"]
    return names


def gather_states(state: dict[str, Any]) -> list[dict[str, Any]]:
    "The state of each process under `jax.distributed`. All of them must call this."
    from jax.experimental.multihost_utils import process_allgather

    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    longest = int(process_allgather(np.int32(len(text))).max())
    padded = np.pad(text, (0, longest - len(text)), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in process_allgather(padded).reshape(-1, longest)]
