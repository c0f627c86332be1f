"""Carry a lane's marks over from one mixture to another.

Each stream's `remixed` changes its own checkpoint and those of the streams under it. A mixture that
the loader reads directly switches to its new weights at the mark's draw. Under a step, such as a
filter, the block at the mark is made of draws that lie beyond it, and must come again as it was. So
that block is read once with the old weights, and the switch is set after the last draw that it took.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, replace
from typing import cast

from jax_dataloader._base.marks import Mark
from jax_dataloader._base.tasks import Lane
from jax_dataloader._steps.mix.dealing import Dealer
from jax_dataloader._steps.mix.mixture import Mixture
from jax_dataloader._steps.mix.recipe import Change, Recipe, Switch
from jax_dataloader._streams.base import Context, Run, Stream, without_maps
from jax_dataloader._streams.cursor import Cursor

_NOT_YET = 2**62


@dataclass
class Remix:
    "One lane's way down the streams."

    epoch: int
    lane: Lane
    changing: list[Recipe]
    under_step: bool = False
    waiting: list[Stream] = dataclasses.field(default_factory=list)  # for their switch

    def changes(self, stream: Stream) -> bool:
        return any(getattr(stream, "recipe", None) is recipe for recipe in self.changing)

    def under_a_step(self) -> Remix:
        return replace(self, under_step=True)

    def begin(self, mixture: Stream, draws: int) -> bool:
        "Set a mixture's switch, if it is one that changes."
        if not self.changes(mixture):
            return False
        if self.under_step:
            self.waiting.append(mixture)
        self._switch(mixture, _NOT_YET if self.under_step else draws)
        return True

    def _switch(self, mixture: Stream, draws: int) -> None:
        recipe = cast(Recipe, cast(Mixture, mixture).recipe)
        change = cast(Change, recipe.change)
        offsets = [0] * len(recipe.sources)
        if draws != _NOT_YET:
            had = cast(Recipe, change.earlier).counts(self.epoch, self.lane, draws)
            dealt = Dealer(recipe.schedule, self.lane).counts(draws)
            offsets = [had.get(name, 0) - count for name, count in zip(recipe.names, dealt)]
        change.lanes[str(self.lane.number)] = Switch(
            draws, offsets, delayed=mixture in self.waiting
        )

    def finish(self, stream: Stream, mark: Mark, seed: int, size: int) -> None:
        "Read the mark's block, without workers, which would read ahead."
        if not self.waiting:
            return
        context = Context.without_workers(seed, self.epoch, "copy")
        context.cursors = []
        try:
            Cursor(stream, Run(context, seed, self.epoch, self.lane), size, mark)
        finally:
            context.resources.release()
        for mixture in self.waiting:
            cursors = [each for each in context.cursors if without_maps(each.stream) is mixture]
            self._switch(mixture, max((cursor.count for cursor in cursors), default=0))
