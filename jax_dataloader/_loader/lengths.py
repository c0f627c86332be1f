"""Restore a state whose packed rows had another length.

A position in packed data is a window and a count of its rows, and that count means nothing at
another length. So each packing goes back to the start of its open window, and so does each step
between it and the loader. The documents of the rows that were handed over since then come again.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from jax_dataloader._base.marks import Mark
from jax_dataloader._base.tasks import Lane
from jax_dataloader._loader.mixtures import digest
from jax_dataloader._plans.base import Plan
from jax_dataloader._plans.changes import saved_row
from jax_dataloader._plans.streamed import StreamPlan
from jax_dataloader._steps.filter import Processed
from jax_dataloader._steps.mix.dealing import Dealer
from jax_dataloader._steps.mix.mixture import Mixture
from jax_dataloader._steps.packing.windows import Packed, WindowCheckpoint, describe_lengths
from jax_dataloader._steps.repeat import Repeated, SomePasses
from jax_dataloader._steps.take import RestOfEndless
from jax_dataloader._streams.base import Stream, StreamStep, without_maps

Lengths = tuple[int, ...]
_DESCRIBED = re.compile(r"rows of (\d+(?: and \d+)*), (?:split=|fields )")


def _streams(stream: Stream) -> Iterator[Stream]:
    "It and all that it reads."
    yield stream
    if isinstance(stream, Mixture):
        for source in stream.sources:
            yield from _streams(source)
    elif isinstance(stream, StreamStep):
        yield from _streams(stream.inner)


def _packings(stream: Stream) -> list[Packed]:
    return [each for each in _streams(stream) if isinstance(each, Packed)]


def _lengths_in_marks(node: object) -> Iterator[Lengths]:
    if isinstance(node, Mapping):
        if "documents" in node and "lengths" in node:
            yield tuple(node["lengths"])
        for value in node.values():
            yield from _lengths_in_marks(value)


def _saved_lengths(state: Mapping[str, Any]) -> set[Lengths]:
    "A large mixture's description is only a digest, but its marks have the lengths too."
    described = _DESCRIBED.findall(str(state["plan"]["order"]))
    found = {tuple(map(int, each.split(" and "))) for each in described}
    return found or set(_lengths_in_marks(state["mark"]))


def _labels(stream: Stream, lengths: Lengths) -> list[str]:
    "What a state would say of each part of the stream, if its rows had these lengths."
    packers = [each.packer for each in _packings(stream)]
    own = packers[0].lengths
    try:
        for packer in packers:
            packer.lengths = lengths
        return [label for each in _streams(stream) for label in (each.describe(), digest(each))]
    finally:
        for packer in packers:
            packer.lengths = own


@dataclass
class _Rewind:
    "One lane's way down the streams."

    epoch: int
    lane: Lane
    again: int = 0  # documents
    is_exact: bool = True

    def mark(self, stream: Stream, mark: Mark, count: int) -> Mark:
        "At the start of its block, from where the rows are counted on from `count`."
        if not mark.get("token"):
            return Mark(count=count)
        # A mixture marks its sources at the start of its block, and has drawn more since.
        taken = (mark["skip"] or 0) + count - mark["count"]
        checkpoint = self._checkpoint(stream, mark["token"], taken, count)
        return Mark(count=count, token=checkpoint, rows=0, skip=0, check=None)

    def _checkpoint(self, stream: Stream, checkpoint: Any, taken: int, count: int) -> Any:
        stream = without_maps(stream)
        if isinstance(stream, Packed) and len(_packings(stream)) == 1:
            return self._window(stream, checkpoint, taken)
        if isinstance(stream, Repeated | SomePasses):
            inner = self._checkpoint(stream.inner, checkpoint["inner"], taken, count)
            return {key: checkpoint[key] for key in checkpoint if key != "late"} | {"inner": inner}
        self.is_exact = False
        if isinstance(stream, Mixture):
            return self._mixture(stream, checkpoint, count)
        if isinstance(stream, Processed | RestOfEndless):
            mark = checkpoint["inner"]
            return checkpoint | {"inner": self.mark(stream.inner, mark, mark["count"])}
        raise ValueError(
            "The length of packed rows can't change under a take, a skip, a flat_map or another "
            "packing, which count those rows. Start a new run with the new length."
        )

    def _window(self, stream: Packed, checkpoint: WindowCheckpoint, taken: int) -> WindowCheckpoint:
        self.is_exact &= "new" in checkpoint
        self.again += sum(checkpoint.get("new", [1] * taken)[:taken])
        documents = checkpoint["documents"]
        if stream.drops_long_documents:  # so their block may have other rows now
            self.again += documents["skip"] or 0
            self.is_exact = False
            documents = documents.copy()
            documents.update({"rows": 0, "skip": 0, "check": None})
        return WindowCheckpoint(
            documents=documents,
            offset=checkpoint["offset"],
            count=checkpoint["count"],
            lengths=list(stream.packer.lengths),
            new=[],
            types=checkpoint.get("types", {}),
        )

    def _mixture(self, mixture: Mixture, checkpoint: Any, draws: int) -> Any:
        "It goes on from the draw that it had reached."
        counts = Dealer(mixture.schedule, self.lane).counts(draws)
        if mixture.recipe:
            by_name = mixture.recipe.counts(self.epoch, self.lane, draws)
            counts = [by_name.get(name, 0) for name in mixture.recipe.names]
        marks = dict(checkpoint["sources"])
        for number, mark in checkpoint["sources"].items():
            source = mixture.sources[int(number)]
            if _packings(source):
                marks[number] = self.mark(source, mark, counts[int(number)])
        return {"count": draws, "sources": marks}


@dataclass
class LengthChange:
    old: Lengths
    new: Lengths
    message: str = ""  # once it is made

    def relabelled(self, state: dict[str, Any], plan: Plan) -> dict[str, Any]:
        "The state, with what it says of the data as it would have been at the new length."
        stream = cast(StreamPlan, plan).stream
        labels = dict(zip(_labels(stream, self.old), _labels(stream, self.new)))

        def relabel(recipe: dict[str, Any]) -> dict[str, Any]:
            sources = [
                [name, labels.get(data, data), *rest] for name, data, *rest in recipe["sources"]
            ]
            return recipe | {"sources": sources}

        order = state["plan"]["order"]
        replaced = order.replace(describe_lengths(self.old), describe_lengths(self.new))
        described = state["plan"] | {"order": labels.get(order, replaced)}
        mixtures = [[path, relabel(recipe)] for path, recipe in state["mixtures"]]
        return state | {"plan": described, "mixtures": mixtures}

    def rewound(self, state: dict[str, Any], plan: Plan, remixes: bool) -> dict[str, Any]:
        "The state at the start of each open window."
        stream = cast(StreamPlan, plan).stream
        if remixes and any(isinstance(s, Mixture) and _packings(s) for s in _streams(stream)):
            raise ValueError(
                "A mixture of packed rows and their length can't both change at one restore. Change "
                "the length, take a step, save the state, and then change the mixture."
            )
        row = saved_row(state)
        if row != (state["mark"]["row"] if state["mark"] else 0):
            raise ValueError(
                "The state was saved after set_step. To change the length, save one after a batch."
            )
        marks = {}
        ways = []
        for number, mark in (state["mark"]["lanes"] if state["mark"] else {}).items():
            lane = Lane(int(number), state["plan"].get("num_lanes", 1))
            ways.append(_Rewind(state["epoch"], lane))
            marks[number] = ways[-1].mark(stream, mark, mark["count"])
        at_least = "" if all(way.is_exact for way in ways) else "at least "
        lanes = " on this state's lanes" if len(marks) < state["plan"].get("num_lanes", 0) else ""
        self.message = (
            f"The length of packed rows changes from {_shown(self.old)} to {_shown(self.new)} at "
            f"step {state['step']}: {at_least}{sum(way.again for way in ways)} documents come "
            f"again{lanes}, and none is lost."
        )
        return state | {"mark": {"row": row, "lanes": marks, "since": row} if marks else None}


def _shown(lengths: Lengths) -> str:
    return " and ".join(map(str, lengths))


def find_length_change(state: Mapping[str, Any], plan: Plan, strict: bool) -> LengthChange | None:
    stream = getattr(plan, "stream", None)
    new = {each.packer.lengths for each in _packings(stream)} if stream else set()
    old = _saved_lengths(state) if new else new
    if not old or old == new:
        return None
    is_simple = isinstance(plan, StreamPlan) and not plan.traits.whole_batches
    is_simple &= len(old) == len(new) == 1 and len(min(old)) == len(min(new))
    if is_simple and not strict:
        return LengthChange(min(old), min(new))
    here, there = ("; ".join(map(_shown, sorted(each))) for each in (new, old))
    raise ValueError(
        f"The state is for another loader: the length of packed rows is {here} here but {there} in "
        "the state. Build the loader as it was when the state was saved"
        + (", or pass strict=False to change the length." if is_simple else ".")
    )
