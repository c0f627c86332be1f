"""Open files, for a worker to open again.

The path that a file was opened by may since have come to mean another file, or none. Linux says
where the file is now.
"""

from __future__ import annotations

import mmap
import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jax_dataloader._base.checks import is_a


class OpenFile(NamedTuple):
    path: str
    inode: int

    def checked_path(self) -> str:
        "A worker may start long after the dataset was pickled."
        if os.stat(self.path).st_ino != self.inode:
            raise OSError(
                f"{self.path} was replaced while the dataset had it open, so a worker process "
                "can't read it. Open it again, or pass worker_type='thread'."
            )
        return self.path


def _target(link: str) -> str:
    "Empty on a system that has no such link."
    with suppress(OSError):
        return os.readlink(link)
    return ""


def file_of(mapped: np.memmap[Any, Any]) -> OpenFile | None:
    "`None` if no path leads to it any more."
    if not mapped.filename:
        return None
    start = mapped.ctypes.data - mapped.offset % mmap.ALLOCATIONGRANULARITY
    end = mapped.ctypes.data + mapped.nbytes
    now = _target(f"/proc/self/map_files/{start:x}-{end + -end % mmap.PAGESIZE:x}")
    if now.endswith(" (deleted)"):
        return None
    for path in (now, str(mapped.filename)):
        with suppress(OSError):
            return OpenFile(path, os.stat(path).st_ino)
    return None


def _hdf5(source: OpenFile, name: str | None) -> Any:
    import h5py

    # The parent may have it open for writing.
    file = h5py.File(source.checked_path(), "r", locking=False)
    return file if name is None else file[name]


def reduce_hdf5(node: Any) -> Any:
    file = node.file
    if type(node).__module__.partition(".")[0] != "h5py" or file.driver != "sec2":
        return None
    if file.mode != "r":
        file.flush()
    descriptor = file.id.get_vfd_handle()
    opened = os.fstat(descriptor)
    name = None if is_a(node, "h5py", "File") else node.name
    for path in (_target(f"/proc/self/fd/{descriptor}"), os.path.abspath(file.filename)):
        if os.path.exists(path) and os.path.samestat(opened, os.stat(path)):
            return _hdf5, (OpenFile(path, opened.st_ino), name)
    raise TypeError(
        f"Cannot pickle the HDF5 file {file.filename!r}, as that path no longer leads to it. "
        "Open it again."
    )


def reduce_text_file(file: Any) -> Any:
    """cloudpickle would send a `StringIO`, which seeks by character and not by byte. Nor can the
    file be opened again as it was, since it doesn't tell its `newline`."""
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    raise TypeError(
        f"Cannot pickle the open text file {getattr(file, 'name', file)!r}, which the dataset "
        "holds or its code names. Open it in each call that uses it. Threads would share its "
        "position, so with those pass num_workers=1."
    )
