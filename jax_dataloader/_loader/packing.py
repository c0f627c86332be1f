"""Check the arguments of `pack` and `pack_fields`, and open their streams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_dataloader._base.checks import check_flag, check_int, check_names, check_optional_int
from jax_dataloader._codecs.text.shifting import PACKED_FIELDS, Shift
from jax_dataloader._loader.opener import Opener
from jax_dataloader._steps.packing.fields import FieldPacker
from jax_dataloader._steps.packing.take_fields import TakeFields
from jax_dataloader._steps.packing.tokens import ShiftDocuments, TokenPacker
from jax_dataloader._steps.packing.windows import Packed
from jax_dataloader._streams.groups import for_packing

_PASSES_APART = 5  # the format of states that came with it


class Pack:
    def __init__(
        self,
        shift: Shift,
        length: int,
        split: bool,
        truncate: bool,
        keep: Sequence[str] | None,
        max_segments: int | None,
    ) -> None:
        self.shift = shift
        self.length = check_int("length", length)
        self.split = check_flag("split", split)
        self.truncate = check_flag("truncate", truncate)
        self.keep = list(dict.fromkeys(check_names("keep", keep or None) or ()))
        self.max_segments = check_optional_int("max_segments", max_segments)
        if split and truncate:
            raise ValueError(
                "With split=True no document is too long, so truncate has no effect. Omit one."
            )
        if taken := set(PACKED_FIELDS).intersection(self.keep):
            raise ValueError(
                f"keep has {taken.pop()!r}, which is a field of packed rows. Rename it."
            )

    def __call__(self, opener: Opener, dataset: object) -> Packed:
        limit = None if self.split else self.length
        work = ShiftDocuments(self.shift, limit, self.truncate, self.keep)
        documents = opener.processed(for_packing(opener.stream(dataset)), work, "pack", False)
        if "__row__" in self.keep and not documents.traits.indexed:
            raise ValueError(
                "keep has '__row__', but the documents come from a stream. Keep a field of theirs."
            )
        mixed = documents.traits.mixed
        packer = TokenPacker(
            self.shift, self.length, self.split, self.max_segments, self.keep, mixed
        )
        return Packed(documents, packer, opener.scope.shuffle, opener.takes_order_of(_PASSES_APART))


def _checked_lengths(lengths: object) -> dict[str, int]:
    if not (isinstance(lengths, Mapping) and lengths):
        raise TypeError(
            "pack_fields takes a dict from fields to their lengths, such as "
            f"{{'source': 256, 'target': 256}}, but got {lengths!r:.60}."
        )
    checked = {str(name): check_int(f"lengths[{name!r}]", n) for name, n in lengths.items()}
    added = {f"{name}_{kind}" for name in checked for kind in ("segment_ids", "positions")}
    if taken := added.intersection(checked):
        raise ValueError(
            f"pack_fields makes the field {min(taken)!r} itself. Rename yours, with select_columns."
        )
    return checked


def _checked_padding(pad_value: Any, names: list[str]) -> dict[str, Any]:
    given = dict.fromkeys(names, pad_value)
    if isinstance(pad_value, Mapping):
        given = {str(name): value for name, value in pad_value.items()}
    if unknown := given.keys() - set(names):
        raise ValueError(f"pad_value has {min(unknown)!r}, but the fields to pack are {names}.")
    if not all(isinstance(v, int | float | np.number | np.bool_) for v in given.values()):
        raise TypeError(f"pad_value must be a number or a dict of numbers, but got {pad_value!r}.")
    return dict.fromkeys(names, 0) | given


class PackFields:
    def __init__(
        self, lengths: Mapping[Any, int], pad_value: Any, max_segments: int | None, truncate: bool
    ) -> None:
        self.lengths = _checked_lengths(lengths)
        self.padding = _checked_padding(pad_value, list(self.lengths))
        self.max_segments = check_optional_int("max_segments", max_segments)
        self.truncate = check_flag("truncate", truncate)

    def __call__(self, opener: Opener, dataset: object) -> Packed:
        iterables = len(opener.registry.passes)
        work = TakeFields(self.lengths, self.truncate)
        documents = opener.processed(
            for_packing(opener.stream(dataset)), work, "pack_fields", False
        )
        addresses = opener.registry.addresses
        can_sample = len(opener.registry.passes) == iterables
        packer = FieldPacker(self.lengths, self.padding, self.max_segments, addresses, can_sample)
        return Packed(documents, packer, opener.scope.shuffle, passes_apart=True)
