"""Give workers JAX's settings, and seed their global generators."""

from __future__ import annotations

import os
import pickle
import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

# These say where JAX runs and what it writes. A worker stays on the CPU.
_OWN_SETTINGS = "platform|device|backend|cache|dump|distributed|mock|cuda|rocm|gpu|tpu|cpu|log|xla"


def jax_settings() -> dict[str, Any]:
    "JAX's settings as this thread sees them, if it has been imported."
    values = sys.modules["jax"].config.values if "jax" in sys.modules else {}
    plain = {name: value for name, value in values.items() if type(value) in (bool, int, str)}
    return {name: value for name, value in plain.items() if not re.search(_OWN_SETTINGS, name)}


def adopt_jax_settings(settings: dict[str, Any]) -> None:
    "In a worker process. One that has not imported JAX needn't: it gets them if it ever does."
    settings = {**settings, "jax_platforms": "cpu"}  # the accelerator is the parent's
    os.environ.update({name.upper(): str(value) for name, value in settings.items()})
    if jax := sys.modules.get("jax"):
        current = jax.config.values
        for name, value in settings.items():
            if current.get(name, value) != value:
                jax.config.update(name, value)


def keeping_precision() -> Callable[[Callable[[Any], Any], Any], Any]:
    "A function that calls `fn(value)`, in any thread, with this thread's `jax_enable_x64`."
    if (jax := sys.modules.get("jax")) is None:
        return lambda fn, value: fn(value)
    wanted = jax.config.jax_enable_x64

    def call(fn: Callable[[Any], Any], value: Any) -> Any:
        if jax.config.jax_enable_x64 == wanted:
            return fn(value)
        home = jax if hasattr(jax, "enable_x64") else import_module("jax.experimental")
        with home.enable_x64(wanted):
            return fn(value)

    return call


def global_generators() -> dict[str, tuple[Callable[[int], Any], Callable[[], bytes]]]:
    "How to seed, and to look at, each global generator that a dataset might draw from."
    import random

    found: dict[str, Any] = {
        "random": (random.seed, lambda: pickle.dumps(random.getstate())),
        "NumPy": (
            lambda seed: np.random.seed(divmod(seed, 2**32)),
            lambda: pickle.dumps(np.random.get_state()),
        ),
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = (
            torch.default_generator.manual_seed,
            lambda: bytes(torch.get_rng_state().numpy()),
        )
    return found


def seeded_by(fn: Callable[[], object]) -> list[str]:
    "Call `fn`, and name the global generators that it changed."
    before = {name: state() for name, (_, state) in global_generators().items()}
    fn()
    return [name for name, old in before.items() if global_generators()[name][1]() != old]
