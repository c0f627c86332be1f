"""Contenders take turns, epoch by epoch."""

import gc
from collections.abc import Callable, Iterable
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

CUT_AFTER = 1.5  # seconds, after which a slow contender's epoch ends


class Race(NamedTuple):
    """Each contender is a function that starts an epoch of full batches, or is `Timed`."""

    batch_size: int
    contenders: dict[str, Any]
    cut_after: float = CUT_AFTER
    lead_in: bool = False  # an untimed epoch first uses up what was prefetched between turns
    turn: float = 0.2  # seconds that short epochs repeat for, so that none is timed only when cold


class Timed(NamedTuple):
    """A contender that runs an epoch in its own way, and returns its batches per second."""

    rate: Callable[[], float]


def epoch_rate(start: Callable[[], Iterable[Any]] | Timed, cut_after: float) -> float:
    """Batches per second. An epoch that is cut short is not charged for its start, such as filling a buffer."""
    if isinstance(start, Timed):
        return start.rate()
    began = perf_counter()
    batches = iter(start())
    next(batches)
    first, count = perf_counter(), 0
    for count, _ in enumerate(batches, 1):
        if not count % 16 and perf_counter() - first > cut_after:
            return count / (perf_counter() - first)
    return (count + 1) / (perf_counter() - began)


def race(entry: Race, rounds: int) -> dict[str, list[float]]:
    """Each contender's samples per second in each round, after one round of warming up."""
    rates: dict[str, list[float]] = {name: [] for name in entry.contenders}
    for _ in range(rounds + 1):
        for name, start in entry.contenders.items():
            gc.collect()
            if entry.lead_in:
                epoch_rate(start, entry.cut_after)
            spent, turn = perf_counter(), []
            while not turn or perf_counter() - spent < entry.turn:
                turn.append(entry.batch_size * epoch_rate(start, entry.cut_after))
            rates[name].append(float(f"{median(turn):.4g}"))
    return {name: values[1:] for name, values in rates.items()}
