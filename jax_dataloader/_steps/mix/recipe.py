"""What a saved state says of a mixture by name, so that the mixture can change at a restore."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_dataloader._base.tasks import Lane
from jax_dataloader._steps.mix.dealing import Dealer
from jax_dataloader._streams.schedule import Schedule

# Each mixture's recipe, by the names of the sources that it lies in. The outermost has none.
Recipes: TypeAlias = "dict[tuple[str, ...], Recipe]"


class Ingredient(NamedTuple):
    "One source. Its last three fields decide its shuffle and its draws, so they stay as they first were."

    name: str
    data: str  # a digest of what it reads, and in which order
    number: int
    place: int  # of its first step among the loader's
    ordered: bool  # its passes are those of a mixture of indexed data, and not of streams


class Switch(NamedTuple):
    "Where one lane goes over to the new weights."

    draws: int  # that the earlier recipe has dealt
    offsets: list[int]  # by source: its draws from then on, less those that the new weights give
    delayed: bool = False  # a step had taken in the draws up to there, so they may come again


class Change(NamedTuple):
    "The latest change of a mixture."

    epoch: int
    row: int  # of the loader
    lanes: dict[str, Switch]  # by number
    earlier: Recipe | None = None  # it deals the rows that a filter or a pack had taken in


@dataclass(frozen=True)
class Recipe:
    sources: list[Ingredient]
    firsts: list[int]  # as in a `Schedule`
    shares: list[list[float]]
    numbers_used: int
    next_place: int | None = None  # of the first step above the mixture
    change: Change | None = None

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Recipe:
        sources = [Ingredient(*each) for each in saved["sources"]]
        change = None
        if saved["change"]:
            epoch, row, lanes, earlier = saved["change"]
            switches = {lane: Switch(*each) for lane, each in lanes.items()}
            change = Change(epoch, row, switches, earlier and cls.from_json(earlier))
        return cls(**{**saved, "sources": sources, "change": change})

    def to_json(self) -> dict[str, object]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.change and self.change.earlier:
            fields["change"] = [*self.change[:3], self.change.earlier.to_json()]
        return fields

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources]

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.firsts, np.array(self.shares), rounded=True)

    def switch(self, epoch: int, lane: Lane) -> Switch:
        "A change holds for the epoch in which it was made. Any other epoch starts afresh."
        if self.change and self.change.epoch == epoch:
            return self.change.lanes[str(lane.number)]
        return Switch(0, [0] * len(self.sources))

    def counts(self, epoch: int, lane: Lane, draws: int) -> dict[str, int]:
        "By name, how many rows each source has given a lane after so many draws."
        switch = self.switch(epoch, lane)
        dealt = Dealer(self.schedule, lane).counts(draws)
        if draws >= switch.draws:
            return dict(zip(self.names, map(operator.add, dealt, switch.offsets)))
        if not switch.delayed:  # only a look at a first batch goes back so far
            return dict(zip(self.names, dealt))
        if self.change and self.change.earlier:
            return self.change.earlier.counts(epoch, lane, draws)
        raise ValueError(
            "The mixture was changed so lately that rows from before that are still to come. Take "
            "more steps before you change it again, or change it from an earlier state."
        )
