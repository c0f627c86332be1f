"""The one place that decides when the loader may call a user's `set_epoch`, or trust its state.

The loader tells an iterable the epoch only while the user doesn't. To tell the two apart it passes
an `Epoch`, which is an `int` of its own type. An iterable whose epoch is not 0 when the loader is
built, or later becomes a plain `int`, belongs to the user from then on. Comparing values would not
do: a user's `set_epoch(0)` may set the value that is there already, and hosts would then disagree
on the epoch.

With read-ahead, an iterable is past the batch that the user has. So its state is taken before each
block. A large state is taken less often, and a restore reads on from there.
"""

from __future__ import annotations

import json
from functools import reduce
from typing import Any, cast

import numpy as np

from jax_dataloader._adapters.base import state_methods
from jax_dataloader._base.checks import is_a
from jax_dataloader._columns.tree import Path


class Epoch(int):
    "An epoch that a loader has set. It is pickled as a plain `int`."

    def __reduce__(self) -> tuple[object, ...]:
        return int, (int(self),)

    def __deepcopy__(self, memo: object) -> Epoch:
        return self


def epochs_of(value: object, depth: int = 2) -> dict[Path, int]:
    "The attributes in which an iterable, or one that it wraps, seems to keep its epoch."
    found: dict[Path, int] = {}
    fields = {**getattr(value, "__dict__", {}), "epoch": getattr(value, "epoch", None)}
    for name, field in fields.items():
        named_so = name.strip("_").removeprefix("current_") == "epoch"
        if named_so and isinstance(field, int | np.integer):
            found[name,] = cast(int, field)
        elif depth and hasattr(type(field), "set_epoch"):
            found.update({(name, *path): n for path, n in epochs_of(field, depth - 1).items()})
    return found


def _holder(iterable: Any) -> Any:
    "What has the iterable's epoch. torch's `BatchSampler` leaves that to its sampler."
    if hasattr(iterable, "set_epoch") or not is_a(iterable, "torch.utils.data", "BatchSampler"):
        return iterable
    plain = type(iterable).__iter__.__module__.startswith("torch.")  # a subclass may draw too
    shows_epoch = epochs_of(iterable.sampler) if plain else {}  # or the user's calls wouldn't show
    return iterable.sampler if shows_epoch else iterable


class Steering:
    "Sets an iterable's epoch until the user does."

    def __init__(self, iterable: Any) -> None:
        self.of_inner = _holder(iterable) is not iterable
        iterable = _holder(iterable)
        self.knows_epoch = hasattr(iterable, "set_epoch")
        epochs = epochs_of(iterable) if self.knows_epoch else {}
        self.ours = self.knows_epoch and all(n == 0 or type(n) is Epoch for n in epochs.values())
        # So that the user's set_epoch(0) shows. Calling that method here could reshuffle.
        self.left: dict[Path, int] = {}  # the epochs as the loader left them
        if self.ours:
            for path, number in epochs.items():
                fields = getattr(reduce(getattr, path[:-1], iterable), "__dict__", {})
                if path[-1] in fields:
                    fields[path[-1]] = Epoch(number)
            self.left = epochs_of(iterable)

    def may_steer(self, iterable: object) -> bool:
        if not self.ours:
            return False
        for path, now in epochs_of(_holder(iterable)).items():
            left = self.left.get(path, now)
            if type(now) is not Epoch and (type(left) is Epoch or now != left):
                self.ours = False
        return self.ours

    def steer(self, iterable: Any, epoch: int) -> int | None:
        "Set the epoch if that is allowed. Returns the epoch that the iterable then has, if known."
        iterable = _holder(iterable)
        if not self.may_steer(iterable):
            return next(map(int, epochs_of(iterable).values()), None) if self.knows_epoch else None
        iterable.set_epoch(Epoch(epoch))
        self.left = epochs_of(iterable)
        return epoch


def _to_json(value: object) -> Any:
    if isinstance(value, bytes):
        return {"__bytes__": value.decode("latin-1")}
    if isinstance(value, np.ndarray):
        return {"__array__": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(type(value))


def _from_json(fields: dict[str, Any]) -> Any:
    if "__bytes__" in fields:
        return fields["__bytes__"].encode("latin-1")
    return np.array(fields["__array__"], fields["dtype"]) if "__array__" in fields else fields


def parse_native_state(text: str) -> Any:
    return json.loads(text, object_hook=_from_json)


class Snapshots:
    "Takes an object's own state as JSON, if it has one that JSON can hold."

    def __init__(self, value: Any, vouched: bool) -> None:
        self.methods = state_methods(value)
        self.vouched = vouched
        self.wait = 0  # blocks until the next state is taken

    def take(self, now: bool = False) -> str | None:
        self.wait -= 1
        if self.methods is None or (self.wait >= 0 and not now):
            return None
        try:
            text = json.dumps(self.methods[0](), default=_to_json)
        except Exception:  # the epoch is replayed instead
            text = None
        # A wrapper may hand on a Hugging Face stream's state, which can lack a shuffle buffer.
        if text and not self.vouched and '"examples_iterable"' in text:
            text = None
        self.wait = len(text or "") // 4096
        return text
