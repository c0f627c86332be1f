"""What a `device=` argument means for each array, and for this host."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from jax_dataloader._base.tasks import Shard


def _resolve(device: object) -> Any:
    import jax

    if isinstance(device, str):
        try:
            device = jax.local_devices(backend=device)[0]
        except RuntimeError as error:
            raise ValueError(
                f"device={device!r} is not a platform that JAX has here; "
                f"its default is {jax.default_backend()!r}."
            ) from error
    if isinstance(device, jax.Device):
        make = getattr(jax.sharding, "make_single_device_sharding", None)  # newer JAX has this
        return (make or jax.sharding.SingleDeviceSharding)(device)
    if not isinstance(device, jax.sharding.Sharding):
        raise TypeError(
            f"device must be a jax.Device, a Sharding or a platform name, but got {device!r}."
        )
    return device


@lru_cache(256)
def for_rank(sharding: object, rank: int, row_axis: int) -> Any:
    "The sharding of an array whose rows lie on `row_axis`. One spec serves any number of axes."
    from jax.sharding import NamedSharding, PartitionSpec

    if not isinstance(sharding, NamedSharding) or (len(sharding.spec) <= rank and not row_axis):
        return sharding
    spec = PartitionSpec(*(*[None] * row_axis, *sharding.spec)[:rank])
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


class Target:
    "Where batches go."

    def __init__(self, device: Any) -> None:
        import jax

        self.sharding = _resolve(device)
        self.is_global = not self.sharding.is_fully_addressable
        # Which pieces of the row axis each process holds. Processes with the same pieces are one shard.
        held: dict[int, set[int]] = {}
        layout = for_rank(self.sharding, 1, 0).devices_indices_map((self.sharding.num_devices,))
        for each, (rows,) in layout.items():
            held.setdefault(each.process_index, set()).add(rows.start or 0)
        shards = sorted({tuple(sorted(pieces)) for pieces in held.values()})
        mine = tuple(sorted(held[jax.process_index()]))
        self.pieces = len(mine)
        self.shard = Shard(shards.index(mine), len(shards))

    def check_rows(self, count: int, what: str) -> None:
        "Refuse a number of rows that the devices can't share."
        if count % self.pieces:
            raise ValueError(
                f"device= splits rows over {self.pieces} devices, but {what} has {count} rows. Use "
                f"a batch size that is a multiple of {self.pieces}, with pad_batches=True or "
                "drop_last=True."
            )
