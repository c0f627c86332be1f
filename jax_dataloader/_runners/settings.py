"""Give workers JAX's settings."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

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
