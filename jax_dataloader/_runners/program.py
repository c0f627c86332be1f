"""What a program has set in its own modules and classes, for its worker processes.

A worker imports those modules afresh, and so would miss `data.SIZE = 224`. The search starts at
the functions and classes that are pickled with the dataset, and follows the names in their code.
A global that the code names is sent whatever it holds. Other globals of the same modules are sent
if they are small and plain, so that a model which happens to lie there stays behind.

A worker keeps its own value where that equals the one sent, since code may rely on its identity.
It also keeps the closures that importing makes.
"""

from __future__ import annotations

import dis
import enum
import inspect
import io
import os
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, reduce
from importlib import import_module
from importlib.util import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from jax_dataloader._base.failures import add_note
from jax_dataloader._runners.closures import decorates, making_of
from jax_dataloader._runners.functions import has_a_name
from jax_dataloader._runners.generators import Seeding
from jax_dataloader._runners.transport import Found, dumps, loads

_MOST_PLAIN = 1000  # values within a global that no code names
_SCALARS = (bool, int, float, complex, str, type(None), enum.Enum, os.PathLike, range)
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_WRAPPED = ("__func__", "__wrapped__", "fget", "func")  # where descriptors keep their functions


class Place(NamedTuple):
    "An attribute of a module, or of a class or function in it."

    module: str
    owner: str  # its qualified name; empty for the module itself
    name: str

    def find_owner(self) -> Any:
        return reduce(getattr, filter(None, self.owner.split(".")), import_module(self.module))

    def was_deleted(self) -> bool:
        with suppress(AttributeError):
            if self.module in sys.modules:
                owner = self.find_owner()
                return not (self.name in _DEFAULTS or self.name in vars(owner))
        return True


class Setting(NamedTuple):
    "One value, and the places that hold it."

    places: tuple[Place, ...]
    checksum: int
    parts: Any  # of its pickle, or where they lie
    making: int | None = None  # of a closure


_adopted: set[Place] = set()  # in a worker, those that no longer hold what importing made


@cache
def _installed() -> tuple[str, ...]:
    "The folders of the standard library, of installed packages, and of this package."
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    paths += [*site.getsitepackages(), os.path.dirname(os.path.dirname(__file__))]
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


@cache
def _is_own_file(path: str) -> bool:
    real = os.path.realpath(path)
    among_packages = not {"site-packages", "dist-packages"}.isdisjoint(real.split(os.sep))
    return path.endswith(".py") and not among_packages and not real.startswith(_installed())


def _is_own(name: object) -> bool:
    "Whether a module is the program's own, and one that a worker imports."
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    if module is None:
        return False
    file = vars(module).get("__file__")
    if file is None:  # a folder with no `__init__.py`, or a built-in module
        return any(_is_own_file(f"{folder}/.py") for folder in vars(module).get("__path__", ()))
    return _is_own_file(file)


@lru_cache(4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    "The globals and attributes that some code names, and the modules that it imports."
    names = set(code.co_names)
    imports = set()
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:]):
            if step.opname == "IMPORT_NAME":
                imports.add("." * level.argval + step.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names |= _names(inner)[0]
            imports |= _names(inner)[1]
    return frozenset(names), frozenset(imports)


def _is_plain(value: object) -> bool:
    "Whether it holds only a few numbers and strings, as a configuration does."
    waiting: list[Any] = [value]
    for _ in range(_MOST_PLAIN):
        if not waiting:
            return True
        value = waiting.pop()
        kind = type(value)
        if issubclass(kind, dict | list | tuple | set | frozenset):
            if len(value) > _MOST_PLAIN:
                return False
            waiting += value.items() if isinstance(value, dict) else value
        elif kind.__name__.endswith("Namespace") or hasattr(kind, "__dataclass_fields__"):
            waiting += getattr(value, "__dict__", {}).values()
        elif not issubclass(kind, _SCALARS):
            return False
    return False


def _checksum(parts: list[Any]) -> int:
    return reduce(lambda checksum, part: zlib.crc32(part, checksum), parts, 0)


def _is_code(value: object) -> bool:
    return issubclass(type(value), FunctionType | type | ModuleType)


def _is_defined_at(value: Any, place: Place) -> bool:
    "Whether a `def`, a `class` or an `import` will put the same there in a worker."
    if isinstance(value, ModuleType):
        return value.__name__.rpartition(".")[2] == place.name
    if isinstance(value, FunctionType) and _is_from_script(value):
        return False
    if getattr(value, "__module__", None) != place.module:
        return False
    if isinstance(value, type):  # a copy of a factory's class would not be its subclasses' base
        return value.__name__ == place.name or "<" in value.__qualname__
    qualname = ".".join(filter(None, place[1:]))
    return getattr(value, "__qualname__", None) == qualname or decorates(value, qualname)


def _is_from_script(function: FunctionType) -> bool:
    "Even if `functools.wraps` has given it another function's module and name."
    return function.__globals__.get("__name__") == "__main__"


def _may_be_set(descriptor: Any, place: Place) -> bool:
    "Whether the program may have put it there, as it may a jitted function or a static method."
    if isinstance(descriptor, staticmethod | classmethod):
        return not _is_defined_at(descriptor.__func__, place)
    if isinstance(descriptor, property):
        return not _is_defined_at(descriptor.fget, place)
    is_field = place.owner and not callable(descriptor)  # such as a slot
    return not is_field and not _is_defined_at(descriptor, place)


def _stays_in_module(function: FunctionType) -> bool:
    "Whether it is a lambda or closure of one of the program's own modules."
    home = function.__globals__.get("__name__", "")
    in_module = _is_own(home) and vars(sys.modules[home]) is function.__globals__
    return in_module and not has_a_name(function)


class _Named(Place):
    "Is unpickled as its owner."

    def __reduce__(self) -> Any:
        return Place.find_owner, (Place(*self),)


class _Reading(NamedTuple):
    "Stands for a file that is open for reading, of which a worker must open its own."

    name: str


def _to_send(value: Any) -> Any:
    "What travels in place of a setting."
    if isinstance(value, FunctionType):
        if _is_from_script(value) and has_a_name(value):  # by that name, a worker has the original
            parts = value.__code__, value.__globals__, None, value.__defaults__, value.__closure__
            copy = FunctionType(*parts)
            copy.__kwdefaults__ = value.__kwdefaults__
            vars(copy).update(vars(value))
            return copy
    elif hasattr(type(value), "__get__") and has_a_name(value):
        return _Named(value.__module__, value.__qualname__, "")
    elif isinstance(value, io.IOBase) and getattr(value, "mode", None) in ("r", "rt", "rb"):
        name = getattr(value, "name", None)
        return _Reading(name) if isinstance(name, str) and not value.closed else value
    return value


def _dumps(value: object, found: Found) -> list[Any]:
    return dumps(_to_send(value), outward=True, found=found, in_module=_stays_in_module)


class _Search:
    def __init__(self) -> None:
        self.followed: set[int] = set()
        self.places: set[Place] = set()
        self.settings: dict[int, Setting | None] = {}  # by the value's id
        self.waiting: list[Any] = []
        self.pickled: set[int] = set()  # the code that is sent, by its name or else whole

    def _add_pickled(self, found: Found) -> None:
        self.waiting += found.in_modules
        for each in found.code:
            self.waiting.append(each)
            self.pickled.add(id(each))

    def run(self, found: Found) -> list[Setting]:
        self._add_pickled(found)
        while self.waiting:
            value = self.waiting.pop()
            if id(value) not in self.followed:
                self.followed.add(id(value))
                self._follow(value)
        return [setting for setting in self.settings.values() if setting]

    def _follow(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            self._module(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, FunctionType):
            self._function(value)

    def _take(self, place: Place, value: Any) -> None:
        if place in self.places:
            return
        self.places.add(place)
        if _is_code(value):
            self.waiting.append(value)
            if _is_defined_at(value, place):
                return
        elif hasattr(type(value), "__get__"):
            self.waiting += [getattr(value, name, None) for name in _WRAPPED]
            if not _may_be_set(value, place):
                return
        elif place.name.startswith("__") and place.name not in _DEFAULTS:
            return
        if id(value) not in self.settings:
            self.settings[id(value)] = self._pickled(value)
        if setting := self.settings[id(value)]:
            self.settings[id(value)] = setting._replace(places=(*setting.places, place))

    def _pickled(self, value: object) -> Setting | None:
        found = Found()
        try:
            parts = _dumps(value, found)
        except Exception:  # such as a lock or a connection, of which a worker makes its own
            return None
        finally:
            self._add_pickled(found)
        return Setting((), _checksum(parts), parts, making_of(value))

    def _module(self, module: ModuleType) -> None:
        if _is_own(module.__name__):
            for name, value in list(vars(module).items()):
                if _is_plain(value):
                    self._take(Place(module.__name__, "", name), value)

    def _class(self, kind: type) -> None:
        self.waiting += kind.__bases__
        if not _is_importable(kind) or issubclass(kind, enum.Enum):
            return
        self.waiting.append(sys.modules[kind.__module__])
        for name, value in list(vars(kind).items()):
            self._take(Place(kind.__module__, kind.__qualname__, name), value)

    def _function(self, function: FunctionType) -> None:
        self.waiting.append(vars(function).get("__wrapped__"))
        home = function.__globals__.get("__name__")
        if home != "__main__" and not _is_own(home):
            return
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                self.waiting.append(cell.cell_contents)
        if _is_importable(function):  # a default may be a global that was changed in place
            defaults = {name: getattr(function, name) for name in _DEFAULTS}
            for name, value in (defaults | vars(function)).items():
                if name != "__wrapped__" and (value or name not in _DEFAULTS):
                    self._take(Place(function.__module__, function.__qualname__, name), value)
        names, imports = _names(function.__code__)
        seen: set[int] = set()
        scope = function.__globals__
        if id(function) in self.pickled and not _is_importable(function):
            scope = scope | {"__name__": None}  # its globals go with it, and no worker imports them
        for each in (scope, *_imported(imports, function.__globals__)):
            self._look_up(sorted(names), each, seen)

    def _look_up(self, names: list[str], scope: dict[str, Any], seen: set[int]) -> None:
        "Take the names from a module's globals, and from those of the modules among them."
        if id(scope) in seen:
            return
        seen.add(id(scope))
        home = scope.get("__name__")
        own = _is_own(home)
        if own:
            self.waiting.append(sys.modules[scope["__name__"]])
        for name in filter(scope.__contains__, names):
            value = scope[name]
            if own:
                self._take(Place(scope["__name__"], "", name), value)
            if issubclass(type(value), ModuleType) and _is_own(value.__name__):
                self._look_up(names, vars(value), seen)


def _is_importable(code: Any) -> bool:
    "Whether a class or function is the program's own, and a worker finds it by its name."
    if not _is_own(code.__module__):
        return False
    with suppress(AttributeError):
        return Place(code.__module__, code.__qualname__, "").find_owner() is code
    return False


def _imported(imports: Iterable[str], scope: dict[str, Any]) -> Iterator[dict[str, Any]]:
    "The globals of the program's own modules that a function imports when it runs."
    for given in sorted(imports):
        with suppress(ImportError):
            if _is_own(name := resolve_name(given, scope.get("__package__"))):
                yield vars(sys.modules[name])


def settings_of(found: Found) -> list[Setting]:
    "In the loader's process: those that the code in a pickle may depend on."
    return _Search().run(found)


def checksums_of(settings: list[Setting]) -> dict[Place, int]:
    return {place: setting.checksum for setting in settings for place in setting.places}


def changed_since(settings: list[Setting], sent: dict[Place, int]) -> list[Setting]:
    "Those whose checksums weren't `sent`. A worker may have put its own values in other places."
    changed = []
    for setting in settings:
        if places := tuple(at for at in setting.places if sent.get(at) != setting.checksum):
            changed.append(setting._replace(places=places))
    return changed


def _held(owner: object, name: str) -> Any:
    return getattr(owner, name) if name in _DEFAULTS else inspect.getattr_static(owner, name)


def _check_file(own: object, wanted: _Reading) -> None:
    "Where importing opens no file, the code opens it on first use, or fails."
    if isinstance(own, _Reading) and own != wanted:
        raise TypeError(
            f"Cannot pickle the open file {wanted.name!r}; importing opens {own.name!r}."
        )


def _has_already(owner: object, place: Place, setting: Setting, seeding: Seeding) -> bool:
    found = Found()
    same = False
    with suppress(Exception):
        own = _held(owner, place.name)
        if setting.making is not None and place not in _adopted:
            same = making_of(own) == setting.making
        same |= _checksum(_dumps(own, found)) == setting.checksum
    if same:
        seeding.add(found.generators, ".".join(min(setting.places)))
    return same


def adopt(setting: Setting, seeding: Seeding) -> None:
    "In a worker process."
    lacking = []
    for place in setting.places:
        with suppress(ImportError, AttributeError):  # the program loaded or made it by hand
            owner = place.find_owner()
            if not _has_already(owner, place, setting, seeding):
                lacking.append((owner, place))
    if not lacking:
        return
    found = Found()
    try:
        value = loads(setting.parts, found)
        for owner, place in lacking:
            if isinstance(value, _Reading):
                _check_file(_to_send(vars(owner).get(place.name)), value)
            else:
                setattr(owner, place.name, value)
                _adopted.add(place)
    except Exception as error:
        name = ".".join(filter(None, lacking[0][1]))
        add_note(error, f"Worker processes must be given {name}. Or pass worker_type='thread'.")
        raise
    seeding.add(found.generators, ".".join(min(setting.places)))
