"""How datasets and batches cross to a worker and back.

Each side pickles for itself: a queue that does the pickling hangs on what it can't pickle. The
buffers of arrays stay beside the pickle, so that they can lie in shared memory.
"""

from __future__ import annotations

import io
import operator
import pickle
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, reduce
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array, is_a
from jax_dataloader._base.tasks import Shared
from jax_dataloader._columns.gather import mapped_file
from jax_dataloader._runners.files import file_of, reduce_hdf5, reduce_text_file
from jax_dataloader._runners.functions import (
    CachedFunction,
    has_a_name,
    reduce_cached_function,
    reduce_cached_property,
    reduce_in_module,
)
from jax_dataloader._runners.generators import global_generator, global_generators, is_generator

# Classes of a notebook or script travel by value. They return by number: unpickling the worker's
# copy would replace the original's methods with ones that have other globals.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: dict[type, int] = {}


def _by_value(kind: type) -> bool:
    "Whether a class is pickled whole, since a worker can't import it."
    return kind.__module__ == "__main__" or "<locals>" in kind.__qualname__


def _sent_class(number: int) -> type:
    return _sent_classes[number]


received_shared: list[Shared] = []  # in a worker: what came with the dataset


def _shared(number: int) -> Shared:
    return received_shared[number]


def _view(memory: Any, offset: int, shape: Any, dtype: Any, strides: Any) -> Array:
    if isinstance(memory, tuple):
        file, mode = memory
        memory = np.memmap(file.checked_path(), np.uint8, mode)
    return np.ndarray(shape, dtype, memory, offset, strides)


def _reduce_array(array: Array) -> Any:
    """A view of a mapped file travels as the file's path. Any other strided view travels as one
    buffer, which the workers can share, and overlapping windows are not expanded."""
    layout = (array.shape, array.dtype, array.strides)
    root = mapped_file(array)
    if root is not None and root.mode != "c" and (source := file_of(root)):
        file = source, "r" if root.mode == "r" else "r+"
        return _view, (file, root.offset + array.ctypes.data - root.ctypes.data, *layout)
    if array.flags.forc or array.dtype.hasobject or array.dtype.kind == "T":
        return None
    span = array.itemsize + sum((n - 1) * step for n, step in zip(array.shape, array.strides))
    if min(array.strides) < 0 or span >= array.nbytes:
        return np.asarray, (np.ascontiguousarray(array),)
    first = array[(slice(1),) * array.ndim].reshape(1).view(np.uint8)
    return _view, (np.lib.stride_tricks.as_strided(first, (span,), (1,)), 0, *layout)


def _tensor(memory: Array, dtype: Any, *layout: object) -> Any:
    import torch

    return torch.empty(0, dtype=dtype).set_(torch.from_numpy(memory).untyped_storage(), *layout)


def _reduce_tensor(tensor: Any, storages: dict[tuple[int, int], Array]) -> Any:
    "torch would put the values inside the pickle, of which each worker makes its own copy."
    import torch

    special = tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_nested
    if type(tensor) is not torch.Tensor or special or tensor.layout != torch.strided:
        return None
    if not tensor.is_cpu or not tensor.numel():
        return None
    storage = tensor.untyped_storage()
    raw = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    memory = storages.setdefault((storage.data_ptr(), storage.nbytes()), raw)
    return _tensor, (memory, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


@dataclass
class Found:
    "What a pickle holds, at any depth."

    shared: list[Shared] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)  # of random numbers
    code: list[Any] = field(default_factory=list)  # functions, classes and modules
    in_modules: list[Any] = field(default_factory=list)  # functions that go without their globals


@lru_cache(1024)
def _is_ordinary(kind: Any) -> bool:
    "Whether its values are left to `pickle`."
    special = type, FunctionType, CachedFunction, ModuleType, Shared, np.ndarray
    if issubclass(kind, special) or is_generator(kind):
        return False
    return {"torch", "h5py"}.isdisjoint(base.__module__.partition(".")[0] for base in kind.__mro__)


@cache
def _pickler_class() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        outward: bool
        classes: dict[type, int]
        storages: dict[tuple[int, int], Array]  # by address and size
        known: Mapping[int, int]  # the numbers of the shared objects that the worker has, by id
        found: Found | None
        in_module: Callable[[FunctionType], bool] | None

        def __init__(self, *arguments: Any) -> None:
            tables = reversed(cloudpickle.Pickler.dispatch_table.maps)  # a ChainMap is slow
            self.dispatch_table: dict[type, Any] = reduce(operator.or_, tables, {})
            self.dispatch_table[io.TextIOWrapper] = reduce_text_file
            self.dispatch_table[CachedFunction] = reduce_cached_function
            self.dispatch_table[cached_property] = reduce_cached_property
            super().__init__(*arguments)

        def reducer_override(self, value: Any) -> Any:
            kind: Any = type(value)
            if _is_ordinary(kind):
                return NotImplemented
            if self.found and (reduced := self._note(value, self.found)):
                return reduced
            if isinstance(value, type):
                if value in _received_classes:
                    return _sent_class, (_received_classes[value],)
                if self.outward and _by_value(value):
                    _sent_classes[id(value)] = value
                    self.classes[value] = id(value)
            elif isinstance(value, Shared):
                if id(value) in self.known:
                    return _shared, (self.known[id(value)],)
                if self.known and (reduced := value.for_task()):
                    return reduced
            elif self.outward and (reduced := self._reduce_data(value)):
                return reduced
            return super().reducer_override(value)

        def _note(self, value: Any, found: Found) -> Any:
            "A global generator travels by its name, as a function of it does."
            if isinstance(value, Shared):
                found.shared.append(value)
            elif type(value) is CachedFunction and has_a_name(value):
                found.in_modules.append(value.__wrapped__)
            elif isinstance(value, FunctionType) and self.in_module and self.in_module(value):
                found.in_modules.append(value)
                return reduce_in_module(value)
            elif isinstance(value, FunctionType | type | ModuleType):
                found.code.append(value)
            elif is_generator(type(value)):  # type: ignore[arg-type]
                for name, generator in global_generators().items():
                    if generator is value:
                        return global_generator, (name,)
                found.generators.append(value)
            return None

        def _reduce_data(self, value: Any) -> Any:
            if type(value) in (np.ndarray, np.memmap):
                return _reduce_array(value)
            if is_a(value, "torch", "Tensor"):
                return _reduce_tensor(value, self.storages)
            stored = is_a(value, "h5py", "Dataset") or is_a(value, "h5py", "Group")
            return reduce_hdf5(value) if stored else None

    return Pickler


def dumps(
    value: object,
    outward: bool,  # From the parent to a worker
    known: Mapping[int, int] | None = None,  # The numbers of the shared objects that it has, by id
    found: Found | None = None,  # Gets what `value` holds
    in_module: Callable[[FunctionType], bool] | None = None,  # Which functions leave their globals
) -> list[Any]:
    "A pickle, then the buffers of its arrays."
    file = io.BytesIO()
    buffers = list[pickle.PickleBuffer]()
    pickler = _pickler_class()(file, 5, buffers.append)
    pickler.outward = outward
    pickler.classes = {}
    pickler.storages = {}
    pickler.known = known or {}
    pickler.found = found
    pickler.in_module = in_module
    pickler.dump(value)
    pickler.found = None
    held = (found.shared, found.generators) if found else None
    pickler.dump((dict(pickler.classes), held))
    return [file.getbuffer(), *(buffer.raw() for buffer in buffers)]


def loads(parts: list[Any], found: Found | None = None) -> Any:
    "The value that `dumps` was given. If that had a `found`, this one gets all but the code."
    unpickler = pickle.Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
    value = unpickler.load()
    classes, held = unpickler.load()
    _received_classes.update(classes)
    _sent_classes.update(
        {number: kind for kind, number in classes.items()}
    )  # for other workers' results
    if found:
        found.shared, found.generators = held
    return value
