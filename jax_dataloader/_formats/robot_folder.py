"""Refuse the root of a LeRobot folder, whose `meta/` has tables that are no frames."""

from __future__ import annotations

from jax_dataloader._storage.listing import Listing


def refuse_robot_folder(listing: Listing, format: str | None) -> None:
    "`format` is the user's. Before LeRobot 3.0, `'parquet'` picks just the frames."
    if listing.of != "folder":
        return
    tasks = ("/meta/tasks.parquet",) if format else ("/meta/tasks.parquet", "/meta/tasks.jsonl")
    for file in listing.files:
        if file.path.endswith(tasks) and "meta/" in file.relative:
            info = f"{file.path.rpartition('/')[0]}/info.json"
            if any(other.path == info for other in listing.files):
                root = file.url.rpartition("/meta/")[0]
                raise ValueError(
                    f"{root} is a LeRobot folder. Open it with jdl.LeRobotDataset, or for its tables "
                    f"without the videos, pass {root}/data."
                )
