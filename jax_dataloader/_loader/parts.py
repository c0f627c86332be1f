"""Open a stream for `take` or `skip`. Whether it is read shuffled depends on what it is."""

from __future__ import annotations

from typing import cast

from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.repeating import check_epoch, check_repeats
from jax_dataloader._loader.opener import Opener
from jax_dataloader._steps.take import (
    Buffer,
    Rest,
    RestOfEndless,
    TakeCheckpoint,
    Taken,
    TakenOfShuffled,
)
from jax_dataloader._streams.base import Blocks, Run, Stream


class _CheckedRest(Rest):
    "It checks that the user's streams under it repeat themselves."

    foreign: list[Passes]
    unchecked: list[Passes]

    def open(self, run: Run, size: int, state: TakeCheckpoint | None) -> Blocks:
        for passes in self.foreign:
            check_epoch(passes)
        while self.unchecked:
            check_repeats(self.unchecked[-1], self._inner_run(run))
            self.unchecked.pop()
        yield from super().open(run, size, state)


def open_first(count: int, endless: bool, opener: Opener, dataset: object) -> Stream:
    if endless and opener.scope.shuffle and opener.takes_order_of(5):
        return TakenOfShuffled(opener.with_fixed_mixtures().stream(dataset), count)
    stream = opener.unshuffled(dataset)
    presplit = stream.traits.presplit and opener.takes_order_of(5)
    buffer = Buffer(opener.scope.buffer_for(0), limited=not opener.scope.buffer)
    return Taken(stream, count, buffer, presplit)


def open_rest_of_endless(count: int, opener: Opener, dataset: object) -> Stream:
    return RestOfEndless(opener.stream(dataset), count)


def open_rest_of_files(count: int, opener: Opener, dataset: object) -> Stream:
    "The files leave the rows out themselves, and so keep their shuffle and their lanes."
    return cast(Stream, opener.stream(dataset).after(count))


def open_rest(count: int, opener: Opener, dataset: object) -> Stream:
    scope = opener.scope
    known = len(opener.registry.inputs)
    known_streams = len(opener.registry.streams)
    stream = opener.unshuffled(dataset)
    of_stored_data = len(opener.registry.inputs) > known
    must_fit = of_stored_data and scope.shuffle and not scope.buffer
    rows = scope.buffer_rows if must_fit else scope.buffer_for(0)
    rest = _CheckedRest(stream, count, Buffer(rows, limited=not scope.buffer), must_fit)
    foreign = opener.registry.streams[known_streams:] if count else []
    rest.foreign = [each.passes for each in foreign]
    rest.unchecked = list(rest.foreign)
    return rest
