"""How many workers this machine has room for, and how each keeps to one core."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jax_dataloader._base import threads

SYSTEM = Path("/")  # under which `proc` and `sys` lie

# Arrow follows OpenMP's variable, and tokenizers run on Rayon.
_POOLS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA", "RAYON")
ONE_CORE = {f"{library}_NUM_THREADS": "1" for library in _POOLS} | {
    "VECLIB_MAXIMUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "POLARS_MAX_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def keep_to_one_core() -> None:
    "In a worker process, before it loads the user's code."
    os.environ.update(ONE_CORE)
    threads.most_cores = 1


def limit_loaded_libraries() -> None:
    "Those that were loaded before the variables were set, or that don't read them."
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(1)
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.set_cpu_count(1)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(text: str, name: str) -> int | None:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


def _groups(controller: str) -> Iterator[Path]:
    "The folders of this process's control groups, of either version, and of those above them."
    for line in _read(SYSTEM / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = SYSTEM / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def _quota() -> float:
    "In cores. loky's `cpu_count` sees only the topmost group, and is slow to import."
    least = math.inf
    for group in _groups("cpu"):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        found = " ".join(_read(group / name) for name in files).split()
        if len(found) == 2 and found[0].isdigit():
            least = min(least, int(found[0]) / int(found[1]))
    return least


def _jax_processes() -> int:
    "Of this host, if this is one of several under `jax.distributed`."
    jax = sys.modules.get("jax")
    if not (jax and jax.distributed.is_initialized()):
        return 1
    count = 0
    for folder in SYSTEM.glob("proc/[0-9]*"):
        with suppress(OSError):
            is_worker = b"loky" in (folder / "cmdline").read_bytes()
            count += not is_worker and b"/jaxlib/" in (folder / "maps").read_bytes()
    return max(count, 1)


def usable_cores() -> int:
    "This process's affinity, within its share of the quota and of the host."
    shared = min(_quota(), max(os.cpu_count() or 1, threads.count_cores()))
    return max(1, min(threads.count_cores(), math.ceil(shared / _jax_processes())))


def free_memory() -> float:
    "This process's share of the bytes that the host, and its container, have left."
    available = _number(_read(SYSTEM / "proc/meminfo"), "MemAvailable")
    free = math.inf if available is None else available * 1024
    names = (
        ("max", "current", "inactive_file"),
        ("limit_in_bytes", "usage_in_bytes", "total_inactive_file"),
    )
    for group in _groups("memory"):
        for limit, used, cached in names:
            found = [_read(group / f"memory.{name}").strip() for name in (limit, used)]
            if all(map(str.isdigit, found)):
                reclaimable = _number(_read(group / "memory.stat"), cached) or 0
                free = min(free, int(found[0]) - int(found[1]) + reclaimable)
    return free / _jax_processes()


def own_memory(pid: int) -> int:
    "The bytes that a process shares with no other, or 0 where that isn't known."
    return 1024 * (_number(_read(Path(f"/proc/{pid}/status")), "RssAnon") or 0)
