"""Tell a closure that importing makes from one that the program has put in its place.

A worker keeps the first kind, since a copy would bring this process's state, such as a memo of
file descriptors, and copies of sentinels. Of two closures with one code, only constants tell:

    scale(2) and scale(3)                          differ
    counter() before and after it has counted      don't
"""

from __future__ import annotations

import dis
import linecache
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType

import numpy as np

_CONSTANTS = (int, float, complex, str, bytes, type(None), np.generic, os.PathLike, range)


def _rebound(code: CodeType) -> set[str]:
    "The variables that it assigns with `nonlocal`."
    steps = dis.get_instructions(code)
    names = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    return names.union(*(_rebound(inner) for inner in code.co_consts if type(inner) is CodeType))


def _contents(value: object, seen: set[int]) -> Iterator[object]:
    "The value, and what it holds for good if it is a function, its code or a tuple."
    yield value
    inner: list[object] = []
    if isinstance(value, tuple):
        inner += value
    elif isinstance(value, CodeType):
        inner += value.co_code, value.co_names, value.co_consts
    elif isinstance(value, FunctionType) and id(value) not in seen:
        seen.add(id(value))
        code = value.__code__
        inner += value.__globals__.get("__name__"), code, value.__defaults__
        inner += (value.__kwdefaults__ or {}).values()
        rebound = _rebound(code) if value.__closure__ else set()
        for name, cell in zip(code.co_freevars, value.__closure__ or ()):
            with suppress(ValueError):  # it is empty
                inner += [] if name in rebound else [cell.cell_contents]
    for each in inner:
        yield from _contents(each, seen)


def decorates(function: object, qualname: str) -> bool:
    "Whether it is a closure around the `def` of that name, and that has a decorator."
    if not (isinstance(function, FunctionType) and function.__closure__):
        return False
    for inner in _contents(function, set()):
        if isinstance(inner, CodeType) and inner.co_qualname == qualname:
            return linecache.getline(inner.co_filename, inner.co_firstlineno).lstrip()[:1] == "@"
    return False


def making_of(value: object) -> int | None:
    "For a closure or lambda, a checksum of its code and constants, which calling it won't change."
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    elif isinstance(value, property):
        value = value.fget
    if not (isinstance(value, FunctionType) and "<" in value.__code__.co_qualname):
        return None
    checksum = 0
    for each in _contents(value, set()):
        if isinstance(each, np.ndarray) and not each.dtype.hasobject:
            checksum = zlib.crc32(each.tobytes(), checksum)
        else:
            shown = each if isinstance(each, (*_CONSTANTS, type)) else type(each)
            checksum = zlib.crc32(ascii(shown).encode(), checksum)
    return checksum
