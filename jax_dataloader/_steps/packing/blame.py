"""Find the document for which `pack` has failed, and say what it lacks."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from jax_dataloader._columns.columns import find_field


def _fault(sample: Any, name: str) -> str | None:
    if not isinstance(sample, Mapping):
        return "is None. Filter it out." if sample is None else None
    try:
        value = find_field(sample, name)
    except ValueError:
        advice = "Give it one, or filter it out."
        if name == "input_ids":
            advice += " If another holds the tokens, rename that: select_columns(input_ids=name)."
        return f"has no field {name!r}. Its fields are {list(sample)}. {advice}"
    return f"has None as {name!r}. Fill it in, or filter it out." if value is None else None


def first_gap(samples: list[Any], needed: Collection[str]) -> tuple[int, str] | None:
    "The place of the first sample that lacks a `needed` field or has `None` there, and what to say."
    for place, sample in enumerate(samples):
        for name in needed:
            if fault := _fault(sample, name):
                return place, fault
    return None
