"""Turn documents into inputs and targets, and lay those out in rows."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from typing import Any, Literal, TypeAlias, cast

import numpy as np

from jax_dataloader._base.checks import Array, check_flag, check_int, check_optional_int
from jax_dataloader._base.failures import Misuse
from jax_dataloader._base.runs import ranges
from jax_dataloader._columns.columns import Ragged, find_field, split, stack
from jax_dataloader._columns.dtypes import holding
from jax_dataloader._columns.ragged import as_ragged, pad, truncate

LossMask: TypeAlias = str | Literal[False] | None
PACKED_FIELDS = ("inputs", "targets", "segment_ids", "positions")
# Fields that are there only to hide tokens from the loss, and those that may well hide none.
MASKS = ("assistant_masks", "completion_mask", "loss_mask", "prompt_length")
POSSIBLE_MASKS = {"labels": -100, "attention_mask": 0}  # with the value that hides a token


def required_token(pad_token_id: int | None) -> int:
    if pad_token_id is None:
        raise TypeError(
            "pad_token_id is required. Pass your tokenizer's padding or end token; GPT-2's is 50256."
        )
    return pad_token_id


def _flat(field: object, name: str, kinds: str) -> Ragged | None:
    ragged = as_ragged(field, (name,))
    flat = ragged is not None and isinstance(ragged.values, np.ndarray) and ragged.values.ndim == 1
    return ragged if flat and cast(Any, ragged).values.dtype.kind in kinds else None


def _last_places(lengths: Array) -> Array:
    "Where each document that isn't empty has its last token."
    places: Array = lengths.cumsum()[lengths > 0] - 1
    return places


def _of_targets(values: Array, lengths: Array) -> Array:
    "From a value for each token to one for each target. The end token gets the last token's."
    lasts = _last_places(lengths)
    shifted = np.roll(values, -1)
    shifted[lasts] = values[lasts]
    return shifted


def _latest_before(found: Array, places: Array) -> Array:
    "For each place, the last one before it at which `found` is true, or -1."
    candidates = np.append(-1, np.flatnonzero(found))
    latest: Array = candidates[candidates.searchsorted(places) - 1]
    return latest


def _prompt_targets(field: object, lengths: Array) -> Array:
    "The places of the targets that lie within the prompts."
    prompts = stack(field)
    if not isinstance(prompts, np.ndarray) or prompts.dtype.kind not in "iu" or (prompts < 0).any():
        raise ValueError(
            f"prompt_length must be a non-negative integer in every sample, but got {prompts}."
        )
    # The prompt's last token predicts the answer's first, so its target stays.
    hidden = np.clip(prompts.astype(np.int64) - 1, 0, lengths)
    return ranges(lengths.cumsum() - lengths, hidden)


class TargetCheck:
    "Refuses data whose first documents have nothing to learn."

    FIRST = 1000

    def __init__(self) -> None:
        self.documents = 0
        self.passed = False

    def see(self, documents: int, learnt: Array, is_last: Callable[[], bool]) -> None:
        "The next documents, and whether each of their targets is learnt."
        self.documents += documents
        self.passed = self.passed or bool(learnt.any())
        if not self.passed and (self.documents >= self.FIRST or is_last()):
            raise Misuse(
                f"None of the first {self.documents:,} documents has a target, so nothing would be "
                "learnt. Their mask hides every token, or the length cuts off all that it doesn't. "
                "A chat template without {% generation %} gives such a mask: tokenize chats with "
                "dataset.map(jdl.ChatTokens(tokenizer)), which needs no markers."
            )


class Shift:
    "How a document becomes inputs and targets."

    def __init__(
        self,
        pad_token_id: int | None,
        ignore_index: int,
        mask_prompt: bool,
        loss_mask: LossMask,
        eos_token_id: int | None,
        append_eos: bool,
    ) -> None:
        self.pad_token_id = check_int("pad_token_id", required_token(pad_token_id), 0)
        self.ignore_index = check_int("ignore_index", ignore_index, None)
        self.eos_token_id = check_optional_int("eos_token_id", eos_token_id, 0)
        self.mask_prompt = check_flag("mask_prompt", mask_prompt)
        self.append_eos = check_flag("append_eos", append_eos)
        self.loss_mask = loss_mask
        self.warned = False
        if not (isinstance(self.loss_mask, str | None) or self.loss_mask is False):
            raise TypeError(
                f"loss_mask must be the name of a field or False, but got {self.loss_mask!r:.60}."
            )
        if self.eos_token_id is not None and not self.append_eos:
            raise ValueError("eos_token_id has no effect with append_eos=False. Omit one.")

    @property
    def fields(self) -> frozenset[str]:
        "The fields of a sample that it looks at."
        names = {"input_ids", *MASKS, *POSSIBLE_MASKS}
        if self.loss_mask:
            names |= {self.loss_mask, self.loss_mask.partition(".")[0]}
        return frozenset(names)

    def mask_in(self, fields: Collection[Any] | None) -> str | None:
        "The name of the mask to use."
        if self.loss_mask is None and "loss_mask" in (fields or ()):
            return "loss_mask"
        return self.loss_mask or None

    def _ignores_mask(
        self, name: str, field: object, learnt: Array, lengths: Array, uses_another: bool
    ) -> bool:
        "Whether a field that the call doesn't name would have hidden tokens."
        if name in MASKS and not uses_another:
            return True
        if name == "prompt_length":
            return bool(learnt[_prompt_targets(field, lengths)].any())
        mask = _flat(field, name, "biuf")
        if mask is None:
            return False
        hidden: Array = cast(Array, mask.values) == POSSIBLE_MASKS.get(name, 0)
        if uses_another and np.array_equal(mask.lengths, lengths):
            hidden = _of_targets(hidden, lengths) & learnt
        return bool(hidden.any())

    def _refuse_unused_masks(self, columns: dict[Any, Any], targets: Array, lengths: Array) -> None:
        used = {self.mask_in(columns), "prompt_length" if self.mask_prompt else None}
        for name in *MASKS, *POSSIBLE_MASKS:
            if name in used or name not in columns:
                continue
            learnt = targets != self.ignore_index
            if self._ignores_mask(name, columns[name], learnt, lengths, any(used)):
                use = "mask_prompt=True" if name == "prompt_length" else f"loss_mask={name!r}"
                raise Misuse(
                    f"The samples have {name!r}, but it is not used, so the tokens that it hides "
                    f"would be learnt. Pass {use}, or loss_mask=False to learn every token, or "
                    "remove that field."
                )

    def _has_none_left(self, targets: Ragged) -> bool:
        "Whether some document has tokens, but none to learn."
        counted = np.append(0, np.cumsum(targets.values != self.ignore_index))
        counts = np.diff(counted[targets.lengths.cumsum()], prepend=0)
        return bool((counts[targets.lengths > 0] == 0).any())

    def _warn_of_no_targets(self, whole: Ragged, kept: Ragged) -> None:
        if self.warned or not self._has_none_left(kept):
            return
        self.warned = True
        cause = "its answer was cut off. Raise the length, or filter it out."
        if self._has_none_left(whole):
            cause = "its mask hides every token. Filter it out."
            if self.loss_mask == "assistant_masks":
                cause = (
                    "the chat template marks no assistant token in it. A template marks them with "
                    "{% generation %}; jdl.ChatTokens(tokenizer) needs no such markers."
                )
        warnings.warn(
            f"A document has no target left, so nothing is learnt from it: {cause}", stacklevel=2
        )

    def _counted(self, columns: object, name: str, tokens: Array, lengths: Array) -> Array:
        "For each token, whether the loss counts it."
        mask = _flat(find_field(columns, name), name, "biuf")
        if mask is None or (mask.lengths != lengths).any():
            raise ValueError(
                f"loss_mask={name!r} must have one number for each token of every sample."
            )
        values = cast(Array, mask.values)
        counted: Array = values != (-100 if name == "labels" else 0)
        if (values != (tokens if name == "labels" else 1))[counted].any():
            allowed = "-100 or that token, unshifted," if name == "labels" else "0 or 1"
            raise ValueError(f"loss_mask={name!r} must have {allowed} for each token.")
        return counted

    @property
    def padding(self) -> dict[str, int]:
        return {"inputs": self.pad_token_id, "targets": self.ignore_index}

    @property
    def end_token(self) -> int:
        return self.pad_token_id if self.eos_token_id is None else self.eos_token_id

    def _ended(self, tokens: Array, targets: Array, lasts: Array, masked: bool) -> Array:
        """Whether each document has its end token already: as its last token, or with a mask,
        anywhere in its last run of targets. Chat templates put a line break after it."""
        ended: Array = tokens[lasts] == self.end_token
        if masked:
            before_document = np.append(-1, lasts)[:-1]
            hidden = _latest_before(targets == self.ignore_index, lasts)
            ends = _latest_before(targets == self.end_token, lasts)
            ended |= ends > np.maximum(hidden, before_document)
        return ended

    def __call__(self, columns: Any, limit: int | None = None) -> tuple[Ragged, Ragged]:
        "Each document's inputs and targets, not yet padded."
        if (fields := split(columns)[1]) is not None:
            columns = dict(fields)
        found = _flat(
            columns if fields is None else find_field(columns, "input_ids"), "input_ids", "iu"
        )
        if found is None:
            raise TypeError(
                "Each sample must be a flat sequence of integer tokens, or a dict with one as 'input_ids'."
            )
        tokens = cast(Array, found.values)
        lengths = found.lengths
        lasts = _last_places(lengths)
        targets = np.roll(holding(tokens, self.end_token, self.ignore_index, copy=False), -1)
        targets[lasts] = self.end_token
        if mask := self.mask_in(fields):
            counted = self._counted(columns, mask, tokens, lengths)
            targets[~_of_targets(counted, lengths)] = self.ignore_index
        if self.mask_prompt:
            prompts = find_field(columns, "prompt_length")
            targets[_prompt_targets(prompts, lengths)] = self.ignore_index
        if fields is not None and self.loss_mask is not False:
            self._refuse_unused_masks(columns, targets, lengths)
        masked = bool(mask or self.mask_prompt)
        inputs = holding(tokens, self.pad_token_id)
        if self.append_eos:
            targets[lasts[self._ended(tokens, targets, lasts, masked)]] = self.ignore_index
        else:
            inputs = np.delete(inputs, lasts)
            targets = np.delete(targets, lasts)
            lengths = self.lengths(lengths)
        kept = truncate(Ragged(targets, lengths), limit)
        if masked:
            self._warn_of_no_targets(Ragged(targets, lengths), kept)
        return truncate(Ragged(inputs, lengths), limit), kept

    def along(self, columns: Any, name: str, limit: int | None) -> Ragged | None:
        """A field with a number for each token, shifted like the targets; the end token gets 0.
        `None` if the field holds no flat sequences of numbers."""
        field = _flat(find_field(columns, name), name, "biuf")
        if field is None:
            return None
        lengths = cast(Ragged, _flat(find_field(columns, "input_ids"), "input_ids", "iu")).lengths
        if (field.lengths != lengths).any():
            raise ValueError(
                f"keep has {name!r}, a sequence, which must have one number for each token of every "
                "sample."
            )
        lasts = _last_places(lengths)
        values = np.roll(cast(Array, field.values), -1)
        values[lasts] = 0
        if not self.append_eos:
            values = np.delete(values, lasts)
        return truncate(Ragged(values, self.lengths(lengths)), limit)

    def lengths(self, tokens: Array) -> Array:
        "The number of inputs of documents with so many tokens."
        return tokens if self.append_eos else np.maximum(tokens - 1, 0)

    def rows(self, inputs: Ragged, targets: Ragged, counts: Array, width: int) -> dict[str, Array]:
        "Packed rows, each of the next `counts` documents."
        lengths = inputs.lengths
        filled = np.add.reduceat(lengths, counts.cumsum() - counts)
        segments = ranges(np.ones_like(counts), counts).astype(np.int32).repeat(lengths)
        fields = {
            "inputs": (inputs.values, self.pad_token_id),
            "targets": (targets.values, self.ignore_index),
            "segment_ids": (segments, 0),
            "positions": (ranges(np.zeros_like(lengths), lengths).astype(np.int32), 0),
        }
        return {
            name: pad(Ragged(values, filled), filler, width)
            for name, (values, filler) in fields.items()
        }
