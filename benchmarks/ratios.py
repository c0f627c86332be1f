"""Comparing contenders round by round."""

from statistics import median

import numpy as np

Rates = dict[str, list[float]]  # for each contender, its rate in each round


def best_peer(rates: Rates) -> str:
    peers = [name for name in rates if not name.startswith(("jdl", "floor", "one core"))]
    return max(peers, key=lambda name: median(rates[name]))


def quartiles(rates: Rates, contender: str, other: str) -> list[float]:
    """Of the ratio within each round."""
    return np.quantile(np.divide(rates[contender], rates[other]), [0.25, 0.5, 0.75]).tolist()


def is_tie(low: float, high: float) -> bool:
    return low < 1.05 and high > 0.95


def short(rate: float) -> str:
    if rate >= 999_500:
        return f"{rate / 1e6:.3g}M"
    if rate >= 999.5:
        return f"{rate / 1e3:.3g}k"
    return f"{rate:.3g}"
