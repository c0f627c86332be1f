"""What a saved state says of a mixture by name, so that the mixture can change at a restore."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jax_dataloader._base.tasks import Lane
from jax_dataloader._steps.mix.dealing import Schedule


class Ingredient(NamedTuple):
    "One source. Its last three fields decide its shuffle and its draws, so they stay as they first were."

    name: str
    data: str  # a digest of what it reads, and in which order
    number: int
    place: int  # of its first step among the loader's
    ordered: bool  # its passes are those of a mixture of indexed data, and not of streams


class Change(NamedTuple):
    "The latest change of a mixture."

    epoch: int
    row: int
    # By lane and source: its draws, less those that the new weights alone give.
    offsets: list[list[int]]


@dataclass(frozen=True)
class Recipe:
    sources: list[Ingredient]
    firsts: list[int]  # as in a `Schedule`
    shares: list[list[float]]
    numbers_used: int
    change: Change | None = None

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Recipe:
        sources = [Ingredient(*each) for each in saved["sources"]]
        change = saved["change"]
        return cls(**{**saved, "sources": sources, "change": change and Change(*change)})

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources]

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.firsts, np.array(self.shares), rounded=True)

    def offsets(self, epoch: int, lane: Lane, draws: int) -> list[int]:
        "What to add to the dealer's counts for a lane's draws from this one on."
        change = self.change
        if change and change.epoch == epoch and draws * lane.total >= change.row:
            return change.offsets[lane.number]
        return [0] * len(self.sources)

    def to_json(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
