"""Functions and their wrappers that cloudpickle can't send, or would send as something else."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import cached_property, lru_cache, reduce
from importlib import import_module
from types import CellType, CodeType, FunctionType
from typing import Any

CachedFunction: Any = type(lru_cache(len))
_ATTRIBUTES = "__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__"


def has_a_name(value: Any) -> bool:
    "Whether its name leads to it, in a module that a worker imports."
    with suppress(AttributeError, KeyError):
        found = reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__])
        return found is value and value.__module__ != "__main__"
    return False


def _function(module: str, code: CodeType) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(import_module(module)), closure=cells)


def _fill(function: FunctionType, state: tuple[dict[str, Any], tuple[CellType, ...]]) -> None:
    attributes, cells = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for own, sent in zip(function.__closure__ or (), cells):
        with suppress(ValueError):  # it is empty
            own.cell_contents = sent.cell_contents


def _global(module: str, name: str) -> Any:
    return vars(import_module(module)).get(name, object())


class _Sentinel:
    "Is unpickled as a module's global."

    def __init__(self, module: str, name: str) -> None:
        self.place = module, name

    def __reduce__(self) -> Any:
        return _global, self.place


def _by_name(default: object, scope: dict[str, Any]) -> object:
    "A copy of `MISSING = object()` would not be `MISSING`."
    if type(default) is not object:
        return default
    names = [name for name, value in scope.items() if value is default]
    return _Sentinel(scope["__name__"], names[0]) if names else default


def reduce_in_module(function: FunctionType) -> Any:
    "A lambda or closure that will use its module's globals. cloudpickle would give it copies."
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    scope = function.__globals__
    if defaults := function.__defaults__:
        attributes["__defaults__"] = tuple(_by_name(each, scope) for each in defaults)
    if named := function.__kwdefaults__:
        attributes["__kwdefaults__"] = {key: _by_name(each, scope) for key, each in named.items()}
    state = attributes, function.__closure__ or ()
    return (
        _function,
        (function.__globals__["__name__"], function.__code__),
        state,
        None,
        None,
        _fill,
    )


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def reduce_cached_function(cached: Any) -> Any:
    "It arrives with an empty cache."
    if has_a_name(cached):
        return cached.__qualname__
    state = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _cached, (cached.__wrapped__, cached.cache_parameters()), state


def reduce_cached_property(cached: cached_property[Any]) -> Any:
    "Without the lock that it has in Python 3.11."
    return cached_property, (cached.func,), {"attrname": cached.attrname}
