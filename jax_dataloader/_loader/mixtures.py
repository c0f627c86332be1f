"""Open the sources of a mixture, and note its recipe, by which a restore can change it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np

from jax_dataloader._base.tasks import Lane
from jax_dataloader._loader.labels import ClassNumbers
from jax_dataloader._loader.opener import Opener, Places
from jax_dataloader._sources.axes import check_same_axes
from jax_dataloader._sources.joined import Joined
from jax_dataloader._steps.mix.mixture import Mixture
from jax_dataloader._steps.mix.opening import Mixed
from jax_dataloader._steps.mix.recipe import Ingredient, Recipe
from jax_dataloader._steps.repeat import Repeated
from jax_dataloader._streams.base import Stream
from jax_dataloader._streams.ordered import Ordered
from jax_dataloader._streams.schedule import Schedule

# Takes the source's own opener, its number, and its name for errors.
OpenSource: TypeAlias = Callable[[Opener, int, str], Stream]


def mix(
    opener: Opener, streams: list[Stream], schedule: Schedule, names: list[str] | None
) -> Stream:
    "A mixture of streams with these `names`, or without names, one stream repeated."
    if all(isinstance(stream, Ordered) for stream in streams):
        ordered = cast(list[Ordered], streams)
        joined = Joined([each.source for each in ordered])
        check_same_axes(joined.parts)
        order = Mixed([each.order for each in ordered], joined.starts, schedule, names is not None)
        source = joined if len(ordered) > 1 else ordered[0].source
        return Ordered(source, order, opener.registry.addresses.add(source))
    endless = [
        s if s.traits.endless else Repeated(s, n, opener.scope.shuffle)
        for s, n in zip(streams, names or ["the dataset"])
    ]
    return Mixture(endless, schedule) if names else endless[0]


def digest(stream: Stream) -> str:
    text = f"{stream.size} {stream.describe()} {stream.weights_so_far(0, Lane())}"
    return f"{zlib.crc32(text.encode()):08x}"


def _passes(opener: Opener, stream: Stream, source: Ingredient) -> Stream:
    "A source's endless rows, in the order that it had in the mixture where it began."
    if source.ordered and isinstance(stream, Ordered):
        starts = np.array([0, stream.source.size])
        alone = Schedule([0], np.ones((1, 1)))
        return Ordered(
            stream.source,
            Mixed([stream.order], starts, alone, False, source.number),
            stream.address,
        )
    if stream.traits.endless:
        return stream
    return Repeated(stream, f"source {source.name!r}", opener.scope.shuffle)


def _open_sources(
    opener: Opener, names: Sequence[object], open_source: OpenSource, known: list[Ingredient]
) -> tuple[list[Stream], list[int]]:
    "Each source, and the place of its first step. A `known` source keeps the place that it had."
    streams = []
    firsts = []
    classes = ClassNumbers(opener.registry)
    for number, name in enumerate(names):
        places = Places(known[number].place if known else opener.places.next)
        firsts.append(places.next)
        branch = opener.within(path=(*opener.scope.path, str(name)))
        label = f"source {name!r}"
        with classes.opening(label):
            streams.append(open_source(replace(branch, places=places), number, label))
        opener.places.next = max(opener.places.next, places.next)
    return streams, firsts


def _changed_mixture(
    opener: Opener, streams: list[Stream], schedule: Schedule, changed: Recipe
) -> Mixture:
    if changed.next_place is not None:
        opener.places.next = changed.next_place
    pairs = list(zip(streams, changed.sources))
    mixture = Mixture([_passes(opener, stream, source) for stream, source in pairs], schedule)
    sources = [source._replace(data=digest(stream)) for stream, source in pairs]
    stages: dict[str, Any] = {"firsts": schedule.firsts, "shares": schedule.shares.tolist()}
    mixture.recipe = replace(changed, sources=sources, next_place=opener.places.next, **stages)
    opener.registry.recipes[opener.scope.path] = mixture.recipe
    return mixture


def open_mixture(
    opener: Opener,
    names: Sequence[object],
    open_source: OpenSource,
    schedule: Schedule,
    by_name: bool,
) -> Stream:
    "A mixture, which goes on from its restored recipe if a restore has changed it."
    path = opener.scope.path
    recipes = opener.registry.recipes
    changed = opener.scope.restored.changed.get(path)
    if changed and len(changed.sources) == len(names):
        streams, _ = _open_sources(opener, names, open_source, changed.sources)
        return _changed_mixture(opener, streams, schedule, changed)

    recipes_before = len(recipes)
    streams, places = _open_sources(opener, names, open_source, [])
    mixed = mix(opener, streams, schedule, [f"source {name!r}" for name in names])
    if by_name or len(recipes) > recipes_before:  # one inside it may change
        ordered = isinstance(mixed, Ordered)
        sources = [
            Ingredient(str(name), digest(streams[i]), i, places[i], ordered)
            for i, name in enumerate(names)
        ]
        shares = schedule.shares.tolist()
        recipes[path] = Recipe(sources, schedule.firsts, shares, len(names), opener.places.next)
    return mixed
