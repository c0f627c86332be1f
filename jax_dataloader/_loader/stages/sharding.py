"""What a `device=` argument means for each array, and for this host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

from jax_dataloader._base.tasks import Shard
from jax_dataloader._columns.tree import Path, dotted, field_name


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
            "device must be a jax.Device, a Sharding or a platform name, or a dict or tuple of those, "
            f"but got {device!r}."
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


def _by_field(device: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    "Each sharding, with the path of the part of a batch that it is for."
    import jax

    is_sequence = isinstance(device, tuple) and not isinstance(device, jax.sharding.PartitionSpec)
    if isinstance(device, Mapping) and device:
        for key, inner in device.items():
            yield from _by_field(inner, (*path, str(key)))
    elif is_sequence and device:
        for place, inner in enumerate(cast(Any, device)):
            yield from _by_field(inner, (*path, str(place)))
    else:
        yield path, _resolve(device)


def devices_in_order(sharding: Any) -> list[object]:
    "One jitted call takes only arrays whose devices are in one order."
    mesh = getattr(sharding, "mesh", None)
    return list(sharding.device_set if mesh is None else mesh.devices.flat)


def _row_pieces(sharding: Any) -> dict[Any, int]:
    "Where each device's piece of the rows starts, if there is a row for each device."
    layout = for_rank(sharding, 1, 0).devices_indices_map((sharding.num_devices,))
    return {device: rows.start or 0 for device, (rows,) in layout.items()}


def _check_alike(fields: Mapping[Path, Any]) -> None:
    (first, sharding), *others = fields.items()
    for path, other in others:
        same_devices = devices_in_order(other) == devices_in_order(sharding)
        if not same_devices or _row_pieces(other) != _row_pieces(sharding):
            raise ValueError(
                f"device= splits the rows of {dotted(first)!r} and of {dotted(path)!r} in different "
                "ways. Give all fields one mesh, and the same first entry in their PartitionSpec."
            )


def _within_data(paths: Sequence[Path]) -> list[Path | None]:
    "The paths of a `Batch`'s arrays as they were before it was made, or `None` for its own."
    was_pair = any(path[0] == "label" for path in paths)
    places: dict[object, Path] = {"data": (0,) if was_pair else (), "label": (1,)}
    return [places[path[0]] + path[1:] if path[0] in places else None for path in paths]


class Target:
    "Where batches go."

    def __init__(self, device: Any) -> None:
        import jax

        self.fields = dict(_by_field(device))
        _check_alike(self.fields)
        self.sharding = self.fields.get(()) or for_rank(next(iter(self.fields.values())), 1, 0)
        self.is_global = not self.sharding.is_fully_addressable
        # Which pieces of the row axis each process holds. Processes with the same pieces are one shard.
        held: dict[int, set[int]] = {}
        for each, start in _row_pieces(self.sharding).items():
            held.setdefault(each.process_index, set()).add(start)
        shards = sorted({tuple(sorted(pieces)) for pieces in held.values()})
        mine = tuple(sorted(held[jax.process_index()]))
        self.pieces = len(mine)
        self.shard = Shard(shards.index(mine), len(shards))

    def shardings(self, paths: Sequence[Path], described: bool) -> list[Any]:
        "For the arrays of a batch. If it is `described`, it lies in a `Batch`."
        if () in self.fields:
            return [self.sharding] * len(paths)
        inner = _within_data(paths) if described else paths
        keys = [None if path is None else self._key(path) for path in inner]
        if unused := [dotted(key) for key in self.fields if key not in keys]:
            raise ValueError(
                f"device= has a sharding for {unused}, but the batch has no such arrays. Its arrays "
                f"are {[dotted(path) for path in inner if path]}."
            )
        return [self.sharding if key is None else self.fields[key] for key in keys]

    def _key(self, path: Path) -> Path:
        names = tuple(map(str, path))
        for length in range(1, len(names) + 1):
            if names[:length] in self.fields:
                return names[:length]
        raise ValueError(
            f"device= has no sharding for {field_name(path)}, but only for "
            f"{list(map(dotted, self.fields))}. Give every array one, or leave it out with "
            "select_columns."
        )

    def check_rows(self, count: int, what: str) -> None:
        "Refuse a number of rows that the devices can't share."
        if count % self.pieces:
            raise ValueError(
                f"device= splits rows over {self.pieces} devices, but {what} has {count} rows. Use "
                f"a batch size that is a multiple of {self.pieces}, with pad_batches=True or "
                "drop_last=True."
            )
