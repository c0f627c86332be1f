"""An exception as a value, on its way from a worker to the user's thread."""

from __future__ import annotations

import errno
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn


def _revive(kind: type[BaseException], args: Any, attributes: dict[str, Any]) -> BaseException:
    grouped = issubclass(kind, BaseExceptionGroup)
    error = BaseExceptionGroup.__new__(kind, *args) if grouped else kind.__new__(kind)  # type: ignore[type-var]
    object.__setattr__(error, "args", args)  # the class may be a frozen dataclass
    vars(error).update(attributes)
    return error


def _travels(value: object) -> bool:
    import cloudpickle

    try:
        return type(pickle.loads(cloudpickle.dumps(value))) is type(value)
    except Exception:
        return False


class _Parts:
    "An exception whose own pickling fails or garbles it, as most with a custom `__init__` do."

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[object, ...]:
        args = tuple(arg if _travels(arg) else repr(arg) for arg in self.error.args)
        if isinstance(self.error, BaseExceptionGroup):
            args = self.error.message, list(map(portable, self.error.exceptions))
        return _revive, (
            type(self.error),
            args,
            {k: v for k, v in vars(self.error).items() if _travels(v)},
        )


def portable(error: BaseException) -> object:
    "What unpickles as the error."
    plain = isinstance(error, OSError) or not hasattr(type(error).__init__, "__code__")
    whole = plain and not isinstance(error, BaseExceptionGroup) and _travels(error)
    return error if whole else _Parts(error)


def add_note(error: BaseException, note: str) -> None:
    "As `error.add_note`, which a frozen dataclass refuses."
    vars(error).setdefault("__notes__", []).append(note)


def annotate(error: Exception, note: str) -> Exception:
    "The error to raise: the user's own, unless a loop would take it for the end of the epoch."
    if isinstance(error, StopIteration):
        message = "Your code raised StopIteration, which would cut the epoch short."
        cause = error
        error = RuntimeError(message)
        error.__cause__ = cause
    add_note(error, note)
    return error


class Unskippable(Exception):
    "An error that is not the fault of some rows, so that leaving rows out is no answer to it."


class Outage(OSError, Unskippable):
    "A store or a disk did not give what was asked for."


class Changed(ValueError, Unskippable):
    "A file is no longer the one whose rows were counted."


class Misuse(ValueError, Unskippable):
    "The arguments don't fit the data."


_NO_DAMAGE = (Unskippable, MemoryError, ImportError, NameError)
# Each client has types of its own, so they are told by their names.
_OF_THE_MACHINE = re.compile(
    "Connect|Timeout|IncompleteRead|ClientPayload|gaierror|URLError|Credentials|OutOfMemory"
    "|^FileNotFoundError|^PermissionError"
)


def http_status(error: BaseException) -> int | None:
    "The HTTP status, wherever the error's client has put it."
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
    found = [
        getattr(e, name, None) for e in (error, response) for name in ("status", "status_code")
    ]
    found.append(vars(error).get("code"))
    return next((each for each in found if isinstance(each, int) and 100 <= each < 600), None)


def _is_own(error: BaseException) -> bool:
    "Whether the user's own code raised it, and no library, which may have wrapped an outage."
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return False
    package = str(frames[-1].f_globals.get("__name__")).partition(".")[0]
    installed = re.search(r"[/\\](site|dist)-packages[/\\]", frames[-1].f_code.co_filename)
    return not (installed or package == "jax_dataloader" or package in sys.stdlib_module_names)


def is_damage(error: BaseException) -> bool:
    """Whether an error tells of the content of a row or a file. Only such an error may be skipped.
    One of the store, the network, the machine or the installation would recur on sound rows."""
    if not isinstance(error, Exception) or isinstance(error, _NO_DAMAGE):
        return False
    # Decoders raise OSError too, but with no number, or EINVAL for a seek to a damaged offset.
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        return False
    if any(_OF_THE_MACHINE.search(kind.__name__) for kind in type(error).__mro__):
        return False
    if (http_status(error) or 0) >= 400:
        return False
    cause = error.__cause__
    if isinstance(error, ValueError) and not isinstance(cause, Unskippable) and _is_own(error):
        return True  # the user has said so, whatever led to it
    return cause is None or is_damage(cause)


class Failure:
    "An exception in its place among the batches."

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def throw(self) -> NoReturn:
        "Raise it, and let go of it: its traceback would otherwise keep the loader alive."
        raise vars(self).pop("error")

    def __reduce__(self) -> tuple[object, ...]:
        error = self.error
        frames = "".join(traceback.format_exception(error))
        add_note(error, f"In worker process {os.getpid()}:\n{frames}")
        return Failure, (portable(error),)


def attempt(fn: Callable[[Any], object], value: object) -> Any:
    "`fn(value)` or its `Failure`. A `Failure` passes through."
    if type(value) is Failure:
        return value
    try:
        return fn(value)
    except BaseException as error:
        return Failure(error)


def unwrap(value: object) -> Any:
    "The value, or its exception raised."
    if type(value) is Failure:
        value.throw()
    return value
