"""Seed a worker process's random generators anew for each task.

Each worker has a copy of every generator, so left alone they would all draw the same numbers. The
new seed depends on the task, and not on the worker that runs it.
"""

from __future__ import annotations

import pickle
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from jax_dataloader._base.checks import is_a
from jax_dataloader._base.permute import hash_seed

_KINDS = (
    ("random", "Random"),
    ("numpy", "Generator"),
    ("numpy", "RandomState"),
    ("numpy", "BitGenerator"),
    ("torch", "Generator"),
)


def global_generators() -> dict[str, Any]:
    "The generators behind the functions of `random`, NumPy and torch."
    import random

    found = {"random": random.seed.__self__, "NumPy": np.random.rand.__self__}  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
    return found


def global_generator(name: str) -> Any:
    if name == "torch":
        import_module("torch")
    return global_generators()[name]


@lru_cache(1024)
def is_generator(kind: Any) -> bool:
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    return not bases.isdisjoint(_KINDS) and ("random", "SystemRandom") not in bases


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _bits(generator).state
    if is_a(generator, "torch", "Generator"):
        return generator.get_state().numpy()
    return generator.getstate()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bits(generator).state = state
    elif is_a(generator, "torch", "Generator"):
        generator.set_state(sys.modules["torch"].from_numpy(state))
    else:
        generator.setstate(state)


def _seeder(generator: Any) -> Callable[[int], object]:
    "A function that seeds the generator in place."
    if isinstance(generator, np.random.RandomState):
        kind = _state(generator)["bit_generator"]
        if kind == "MT19937":
            return lambda seed: generator.seed(divmod(seed, 2**32))
        return lambda seed: generator.set_state(getattr(np.random, kind)(seed).state)
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits = _bits(generator)
        return lambda seed: _restore(bits, type(bits)(seed).state)
    return generator.manual_seed if is_a(generator, "torch", "Generator") else generator.seed  # type: ignore[no-any-return]


def _digest(generator: object) -> int:
    return zlib.crc32(pickle.dumps(_state(generator)))


def changed_by(fn: Callable[[], object], generators: Iterable[Any]) -> list[Any]:
    "Call `fn`, and give the generators that it seeded or drew from."
    before = [(generator, _digest(generator)) for generator in generators]
    fn()
    return [generator for generator, digest in before if _digest(generator) != digest]


def seeded_by(fn: Callable[[], object]) -> list[str]:
    "Call `fn`, and name the global generators that it changed."
    named = global_generators()
    changed = changed_by(fn, named.values())
    return [name for name, generator in named.items() if generator in changed]


class _Copy(NamedTuple):
    "A generator that came with the user's code."

    generator: Any
    name: str
    arrival: tuple[bool, int]  # whether it came with the dataset, and a digest of its state then


class Seeding:
    "The generators of one worker process."

    def __init__(self) -> None:
        self.seeders: list[Callable[[int], object]] = []  # of the global ones
        self.copies: dict[int, _Copy] = {}  # by id
        self.salts: list[tuple[Callable[[int], object], int]] = []  # with each copy's seeder
        self.own_states: list[tuple[Any, Any]] = []
        self.has_theirs = False  # some are the user's to manage

    def add(self, generators: Iterable[Any], place: str) -> None:
        "Those of a module's setting, or with an empty `place` those of the dataset."
        for number, generator in enumerate(generators):
            copy = _Copy(generator, f"{place} {number}", (not place, _digest(generator)))
            self.copies.setdefault(id(generator), copy)

    def settle(self) -> None:
        """Name the copies. Two that the user has seeded alike get one name, and so stay alike, as for
        an image and its mask. No seed depends on a state, which a resumed run wouldn't have."""
        names: dict[object, str] = {}
        copies = sorted(self.copies.values(), key=lambda copy: copy.name)
        self.salts = [
            (_seeder(copy.generator), hash_seed(names.setdefault(copy.arrival, copy.name)))
            for copy in copies
        ]

    def remove(self, generators: Iterable[Any]) -> None:
        for generator in generators:
            self.copies.pop(id(generator), None)

    def start(self, seed: int, init_fn: Callable[[int], object] | None, number: int) -> None:
        "A generator that `init_fn` has seeded is left alone from then on."
        self._resume()
        for i, generator in enumerate(reversed(global_generators().values())):
            _seeder(generator)(seed ^ i << 40)  # torch's is `seed`, as in torch
        theirs = []
        if init_fn:
            copies = [copy.generator for copy in self.copies.values()]
            theirs = changed_by(partial(init_fn, number), [*global_generators().values(), *copies])
        self.remove(theirs)
        self.seeders = [
            _seeder(each) for each in global_generators().values() if each not in theirs
        ]
        self.has_theirs = bool(theirs)

    def _resume(self) -> None:
        while self.own_states:
            _restore(*self.own_states.pop())

    def seed(self, entropy: int, splitting: bool) -> None:
        """For one task. A stream that is `splitting` itself among the workers may need them all to
        shuffle alike, so for it the copies go on from where it left them."""
        for i, seeder in enumerate(self.seeders):
            seeder(entropy ^ i)  # all are Mersenne Twisters, so one seed would give equal draws
        if splitting:
            self._resume()
            return
        if not self.own_states:
            self.own_states = [(c.generator, _state(c.generator)) for c in self.copies.values()]
        for seeder, salt in self.salts:
            seeder(entropy ^ salt)
