"""litdata and MosaicML streaming, which read a copy of the data in a format of their own.

They pin other packages, so this runs in an environment of its own. It converts a folder of Parquet
files, and then times one epoch for each line that it is sent.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.timing import CUT_AFTER, epoch_rate


def rows_of(path: Path) -> Any:
    return iter(pq.read_table(path).column(0).to_numpy(zero_copy_only=False))


def stack(rows: list[Any]) -> np.ndarray:
    rows = [row["x"] for row in rows] if isinstance(rows[0], dict) else rows
    if len(set(map(len, rows))) == 1:
        return np.stack(rows)
    out = np.zeros((len(rows), max(map(len, rows))), rows[0].dtype)
    for line, row in zip(out, rows):
        line[: len(row)] = row
    return out


def litdata_loader(files: list[Path], folder: str, **options: Any) -> Any:
    import litdata
    from litdata.streaming import Cache

    cache = Cache(folder, chunk_bytes="64MB")
    for i, row in enumerate(row for file in files for row in rows_of(file)):
        cache[i] = row
    cache.done()
    cache.merge()
    # With workers, the default of decoding 256 rows together is ten times slower on these rows.
    dataset = litdata.StreamingDataset(folder, shuffle=True, drop_last=True, batch_decode=0)
    return litdata.StreamingDataLoader(dataset, **options)


def mosaic_loader(files: list[Path], folder: str, **options: Any) -> Any:
    import streaming

    streaming.base.util.clean_stale_shared_memory()
    with streaming.MDSWriter(
        out=folder, columns={"x": f"ndarray:{next(rows_of(files[0])).dtype}"}
    ) as writer:
        for file in files:
            for row in rows_of(file):
                writer.write({"x": row})
    dataset = streaming.StreamingDataset(
        local=folder, shuffle=True, shuffle_block_size=20_000, batch_size=options["batch_size"]
    )
    return streaming.StreamingDataLoader(dataset, **options)


def main() -> None:
    name, source, target, batch_size, workers = sys.argv[1:]
    count, _, kind = workers.partition(" ")
    replies, sys.stdout = sys.stdout, sys.stderr
    options = {"batch_size": int(batch_size), "num_workers": int(count or 0), "collate_fn": stack}
    options |= {"threads": {"backend": "thread"}, "processes": {"persistent_workers": True}}.get(
        kind, {}
    )
    make = {"litdata": litdata_loader, "MosaicML": mosaic_loader}[name]
    loader = make(sorted(Path(source).glob("*.parquet")), target, **options)
    print("ready", file=replies, flush=True)
    for _ in sys.stdin:
        print(epoch_rate(loader.__iter__, CUT_AFTER), file=replies, flush=True)


if __name__ == "__main__":
    main()
