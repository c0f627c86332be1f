"""The visits of reads that no loader makes."""

from __future__ import annotations

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader.random import fresh_seed, get_config


def first_visit(rows: Array) -> Visit:
    "For measuring rows outside a loader, which must give the same result on every host."
    return Visit(get_config().global_seed, 0, rows, rows)


def fresh_visit(rows: Array) -> Visit:
    "For the user's own reads outside a loader, each of which draws anew."
    return Visit(fresh_seed(), 0, rows, rows)
