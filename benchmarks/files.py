"""Workloads that read files, which are in the page cache."""

import atexit
import io
import json
import sysconfig
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jax_dataloader as jdl
from benchmarks import peers
from benchmarks.timing import CUT_AFTER, Race, Timed, epoch_rate
from benchmarks.workloads import Photographs, ours, pad, rng, token_table

BUFFER = 20_000
CONVERTING = ["litdata", "litdata, 2 processes", "litdata, 2 threads"]
CONVERTING += ["MosaicML", "MosaicML, 2 processes"]


def write_parquet(folder: Path, column: Any) -> list[str]:
    files, size = [str(folder / f"{i}.parquet") for i in range(8)], len(column) // 8
    for i, file in enumerate(files):
        pq.write_table(
            pa.table({"x": column[i * size : (i + 1) * size]}), file, 2500, use_dictionary=False
        )
    return files


def float_rows() -> Any:
    return pa.FixedSizeListArray.from_arrays(rng.random(160_000 * 256, np.float32), 256)


def decode_only(files: list[str], batch_size: int) -> Iterator[None]:
    def decode(file: str) -> int:
        return sum(map(len, pq.ParquetFile(file).iter_batches(2500, use_threads=False)))

    with ThreadPoolExecutor(2) as pool:
        return repeat(None, sum(pool.map(decode, files)) // batch_size)


def parquet(column: Any, batch_size: int, padded: bool, folder: Path) -> Race:
    import datasets
    import grain

    files, stack = write_parquet(folder, column()), pad if padded else np.stack
    stream = (
        datasets.IterableDataset.from_parquet(files)
        .with_format("numpy")
        .shuffle(buffer_size=BUFFER)
    )
    parts = grain.MapDataset.source(files).shuffle(0).map(grain.experimental.ParquetIterDataset)
    rows = grain.experimental.InterleaveIterDataset(parts, cycle_length=2)
    rows = grain.experimental.WindowShuffleIterDataset(rows, window_size=BUFFER, seed=0)
    options = {"shuffle_buffer": BUFFER, "collate_fn": jdl.PadCollate() if padded else None}
    contenders = {
        "floor": partial(decode_only, files, batch_size),
        **ours(jdl.FileDataset(files), batch_size, **options),
        "jdl jax, select_columns": jdl.DataLoader(
            jdl.FileDataset(files).select_columns(y="x"), "jax", batch_size, True, True, **options
        ).__iter__,
        "Hugging Face streaming": lambda: (
            pad(b["x"]) if padded else b["x"] for b in stream.iter(batch_size, True)
        ),
        "Grain": rows.batch(
            batch_size, batch_fn=lambda some: stack([row["x"] for row in some])
        ).__iter__,
        **{name: peers.converting(folder, batch_size, *name.split(", ")) for name in CONVERTING},
    }
    return Race(batch_size, contenders, turn=CUT_AFTER)


def hdf5(folder: Path) -> Race:
    import h5py

    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset(
            "x", data=rng.random((100_000, 256), np.float32), chunks=(500, 256), compression="gzip"
        )
    data = h5py.File(folder / "x.h5")["x"]
    contenders = {
        "floor": lambda: repeat(
            None, sum(len(data[i : i + 500]) for i in range(0, 100_000, 500)) // 128
        ),
        **ours(data, 128, shuffle_buffer=BUFFER),
        "torch": peers.torch_loader(data, 128),
    }
    return Race(128, contenders, turn=CUT_AFTER)


def standard_library() -> list[str]:
    """Real text: the standard library's sources, cut at every sixtieth line."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files = [path.read_text("utf-8").splitlines(True) for path in paths]
    return ["".join(lines[i : i + 60]) for lines in files for i in range(0, len(lines), 60)]


def packed(documents: Any) -> Iterator[np.ndarray]:
    """What the peers' users write: join the documents, and cut batches of 8 rows of 1,024."""
    tokens: list[int] = []
    for ids in documents:
        tokens += [*ids, 50256]
        while len(tokens) >= 8192:
            yield np.array(tokens[:8192]).reshape(8, 1024)
            del tokens[:8192]


def write_documents(folder: Path) -> list[str]:
    import fsspec

    texts = standard_library()
    files = [str(folder / f"{i:02}.jsonl.zst") for i in range(32)]
    for i, path in enumerate(files):
        with fsspec.open(path, "wt", compression="zstd") as file:
            file.writelines(json.dumps({"text": each}) + "\n" for each in texts[i::32])
    return files


def tokenized(folder: Path) -> tuple[Any, list[str], Any, Any]:
    """The documents that are long enough, as tokens; their files; and the chain's two functions."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    files = write_documents(folder)

    def tokenize(batch: dict[str, Any]) -> dict[str, Any]:
        return {
            "input_ids": tokenizer(batch["text"], return_attention_mask=False, verbose=False)[
                "input_ids"
            ]
        }

    def long_enough(row: dict[str, Any]) -> bool:
        return len(row["input_ids"]) >= 8

    chain = jdl.FileDataset(files).map(tokenize, batched=True).filter(long_enough)
    return chain, files, tokenize, long_enough


def text(folder: Path) -> Race:
    """Tokens per second."""
    import datasets
    import fsspec
    import grain

    (documents, files, tokenize, long_enough), texts = tokenized(folder), standard_library()

    def alone() -> Iterator[None]:
        batches = (tokenize({"text": texts[i : i + 512]}) for i in range(0, len(texts), 512))
        return repeat(
            None, sum(len(ids) for batch in batches for ids in batch["input_ids"]) // 8192
        )

    def lines(path: str) -> Any:
        with fsspec.open(path, "rt", compression="zstd") as file:
            return (
                grain.MapDataset.source(list(file))
                .map(json.loads)
                .to_iter_dataset(grain.ReadOptions(0, 0))
            )

    chain = documents.pack(1024, 50256, split=True)
    stream = datasets.IterableDataset.from_json(files).shuffle(buffer_size=BUFFER)
    stream = stream.map(tokenize, batched=True, batch_size=512, remove_columns="text").filter(
        long_enough
    )
    rows = grain.experimental.InterleaveIterDataset(
        grain.MapDataset.source(files).shuffle(0).map(lines), cycle_length=2
    )
    rows = grain.experimental.WindowShuffleIterDataset(rows, window_size=BUFFER, seed=0)
    tokens = rows.batch(512, batch_fn=lambda some: {"text": [row["text"] for row in some]}).map(
        tokenize
    )
    contenders = {
        "floor": alone,
        **ours(chain, 8, shuffle_buffer=BUFFER),
        "Hugging Face streaming": lambda: packed(row["input_ids"] for row in stream),
        "Grain": lambda: packed(
            ids for batch in tokens for ids in batch["input_ids"] if len(ids) >= 8
        ),
    }
    return Race(8192, contenders, cut_after=10)


def decode_photograph(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    from PIL import Image

    return np.array(Image.open(io.BytesIO(sample["jpg"])).resize((224, 224))), int(sample["cls"])


def tar_jpeg(folder: Path) -> Race:
    import webdataset

    jpeg, files = Photographs().jpeg, [str(folder / f"{i}.tar") for i in range(8)]
    for i, path in enumerate(files):
        with tarfile.open(path, "w") as archive:
            for row in range(128 * i, 128 * (i + 1)):
                for suffix, data in (("cls", b"%d" % row), ("jpg", jpeg)):
                    member = tarfile.TarInfo(f"{row}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    theirs = webdataset.WebDataset(files, shardshuffle=8).shuffle(BUFFER).map(decode_photograph)
    contenders = {
        **ours(
            jdl.FileDataset(files).map(decode_photograph), 32, shuffle_buffer=BUFFER, num_workers=2
        ),
        "WebDataset": peers.torch_loader(theirs, 32, num_workers=2, persistent_workers=True),
    }
    return Race(32, contenders, cut_after=10, lead_in=True)


def restore_files(folder: Path) -> Race:
    """Restores per second, each with its first batch."""

    def restoring(count: int) -> Timed:
        (folder / str(count)).mkdir()
        for i in range(count):
            pq.write_table(pa.table({"x": rng.random(1000)}), folder / f"{count}/{i:04}.parquet")
        loader = jdl.DataLoader(jdl.FileDataset(folder / str(count)), batch_size=128, shuffle=True)
        loader.set_step(len(loader) * 9 // 10)
        state = loader.state_dict()

        def rate() -> float:
            start = perf_counter()
            loader.load_state_dict(state)
            next(batches := iter(loader))
            seconds = perf_counter() - start
            batches.close()
            return 1 / seconds

        return Timed(rate)

    return Race(1, {"256 files": restoring(256), "2,560 files": restoring(2560)})


def s3(folder: Path) -> Race:
    import s3fs

    from tests.stores.object_store import Proxy, options_for, s3_server

    servers, files = ExitStack(), write_parquet(folder, float_rows())
    atexit.register(servers.close)
    (folder / "server").mkdir()
    port = servers.enter_context(s3_server(folder / "server"))
    s3fs.S3FileSystem(**options_for(port)).put(files, "data/tables/")

    def epoch(at: int, **options: Any) -> peers.Epoch:
        return loader(
            jdl.FileDataset("s3://data/tables", storage_options=options_for(at), **options)
        )

    def loader(dataset: jdl.FileDataset) -> peers.Epoch:
        return jdl.DataLoader(dataset, "jax", 128, True, True, shuffle_buffer=BUFFER).__iter__

    def fill() -> float:
        for path in (folder / "cold").glob("*/*"):
            path.unlink()
        return epoch_rate(cold, 30)

    direct, cold = Proxy(port).port, epoch(Proxy(port).port, cache=folder / "cold")
    contenders = {
        "no delay": epoch(direct),
        "30 ms delay": epoch(Proxy(port, 0.03).port),
        "filling the cache": Timed(fill),
        "warm cache": epoch(direct, cache=folder / "warm"),
        "local files": loader(jdl.FileDataset(files)),
    }
    return Race(128, contenders, cut_after=30, turn=CUT_AFTER)


ALL = {
    "parquet-table": partial(parquet, float_rows, 128, False),
    "parquet-tokens": partial(parquet, lambda: token_table(200_000).data.column(0), 64, True),
    "hdf5": hdf5,
    "text": text,
    "tar-jpeg": tar_jpeg,
    "restore-files": restore_files,
    "s3": s3,
}
