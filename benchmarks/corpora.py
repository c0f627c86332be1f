"""Workloads of large corpora: CSV, files that aren't counted, and buckets on lanes."""

import atexit
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice, repeat
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

import jax_dataloader as jdl
from benchmarks.files import BUFFER, standard_library, write_documents
from benchmarks.timing import CUT_AFTER, Race, Timed
from benchmarks.workloads import ours, rng
from jax_dataloader.tables import Categories

BOUNDARIES = [32, 64, 96, 128, 192, 288, 512]
LANES = 16
COUNTS, CODES = [f"i{i}" for i in range(13)], [f"c{i}" for i in range(26)]
HASHES = 2**22


def write_tables(folder: Path) -> list[str]:
    files = [str(folder / f"{i}.csv") for i in range(8)]
    for path in files:
        floats = {f"f{i}": rng.random(250_000).round(4) for i in range(13)}
        integers = {f"i{i}": rng.integers(0, 100_000, 250_000) for i in range(26)}
        pyarrow.csv.write_csv(pa.table(floats | integers), path)
    return files


def open_csv(folder: Path) -> Race:
    """Rows per second, of files that have no index yet."""
    import pandas as pd

    pixels = rng.integers(0, 256, (1000, 785)) * (rng.random((1000, 785)) < 0.2)
    wide = str(folder / "wide.csv")
    pd.DataFrame(pixels).add_prefix("pixel").to_csv(wide, index=False)
    index = folder / "index.json"

    def counted(files: list[str]) -> int:
        index.unlink(missing_ok=True)
        return len(jdl.FileDataset(files, index=index))

    def by_pandas(files: list[str]) -> int:
        return sum(len(pd.read_csv(path)) for path in files)

    def rate(count: Callable[[list[str]], int], files: list[str]) -> float:
        start = perf_counter()
        return count(files) / (perf_counter() - start)

    ways = {"jdl": counted, "pandas": by_pandas}
    shapes = {"wide": [wide], "long": write_tables(folder)}
    contenders = {
        f"{name}, {shape}": Timed(partial(rate, count, files))
        for shape, files in shapes.items()
        for name, count in ways.items()
    }
    return Race(1, contenders)


def csv(folder: Path) -> Race:
    import datasets

    files = write_tables(folder)

    def parse_only() -> Iterator[None]:
        rows = sum(len(block) for path in files for block in pyarrow.csv.open_csv(path))
        return repeat(None, rows // 1024)

    stream = datasets.IterableDataset.from_csv(files).with_format("numpy")
    stream = stream.shuffle(buffer_size=BUFFER)
    contenders = {
        "floor": parse_only,
        **ours(jdl.FileDataset(files), 1024, shuffle_buffer=BUFFER),
        "Hugging Face streaming": partial(stream.iter, 1024, True),
    }
    return Race(1024, contenders, cut_after=4)


def write_clicks(folder: Path) -> list[str]:
    """Criteo's layout: no header, a label, 13 counts and 26 codes. Some cells are empty."""
    files, size = [str(folder / f"day_{i:02}.tsv") for i in range(20)], 40_000
    codes = pa.array([f"{code:08x}" for code in rng.integers(0, 2**32, 100_000)])
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")

    def with_gaps(values: np.ndarray, share: float) -> Any:
        return pa.array(values, mask=rng.random(size) < share)

    for path in files:
        counts = [with_gaps(rng.geometric(0.01, size), 0.2) for _ in COUNTS]
        picks = [with_gaps(rng.zipf(1.2, size) % len(codes), 0.1) for _ in CODES]
        columns = [rng.integers(0, 2, size), *counts, *map(codes.take, picks)]
        pyarrow.csv.write_csv(pa.table(columns, ["label", *COUNTS, *CODES]), path, options)
    return files


def clicks_in_tf_data(files: list[str]) -> Any:
    import tensorflow as tf

    def decode(lines: Any) -> Any:
        defaults = [0] + [np.nan] * len(COUNTS) + [""] * len(CODES)
        label, *cells = tf.io.decode_csv(lines, defaults, "\t", use_quote_delim=False)
        codes = [tf.strings.to_hash_bucket_fast(each, HASHES) for each in cells[len(COUNTS) :]]
        return label, *cells[: len(COUNTS)], *codes

    paths = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files))
    lines = paths.interleave(tf.data.TextLineDataset, len(files), block_length=1024)
    batches = lines.shuffle(BUFFER).batch(8192, drop_remainder=True)
    return batches.map(decode, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def clicks(folder: Path) -> Race:
    files = write_clicks(folder)
    log = jdl.FileDataset(files, csv={"names": ["label", *COUNTS, *CODES]}, count=False)
    hashed = log.map(Categories(dict.fromkeys(CODES, HASHES)))
    contenders = {
        **ours(hashed, 8192, shuffle_buffer=BUFFER, num_workers=2),
        "tf.data": clicks_in_tf_data(files).as_numpy_iterator,
    }
    return Race(8192, contenders, cut_after=15)


def uncounted(folder: Path) -> Race:
    files = write_documents(folder)

    def epoch(count: bool) -> Any:
        dataset = jdl.FileDataset(files, count=count)
        return jdl.DataLoader(dataset, "jax", 64, True, True, shuffle_buffer=BUFFER).__iter__

    return Race(64, {"counted": epoch(True), "count=False": epoch(False)}, turn=CUT_AFTER)


def first_batch(folder: Path) -> Race:
    """Not rates: the bytes in the store, and those that one host fetches, with the listing."""
    import s3fs

    from tests.stores.object_store import Proxy, options_for, s3_server

    servers = ExitStack()
    atexit.register(servers.close)
    port = servers.enter_context(s3_server(folder))
    lines = "".join(json.dumps({"text": each}) + "\n" for each in standard_library()[:200])
    content = pa.compress(lines.encode(), "zstd", asbytes=True)
    files = {f"data/web/{i:05}.jsonl.zst": content for i in range(30_000)}
    s3fs.S3FileSystem(**options_for(port)).pipe(files, batch_size=16)

    @cache
    def fetched() -> float:
        proxy = Proxy(port)
        options = options_for(proxy.port)
        web = jdl.FileDataset("s3://data/web", count=False, storage_options=options)
        shard = {"num_shards": 64, "shard_index": 0}
        with jdl.DataLoader(web.repeat(), batch_size=8, shuffle=True, **shard) as loader:
            next(loader)
        return proxy.sent

    total = len(files) * len(content)
    return Race(1, {"bytes stored": Timed(lambda: total), "bytes fetched": Timed(fetched)}, turn=0)


def buckets(_: Path) -> Race:
    """Not rates: the share of the batches' cells that hold tokens."""
    sources = [
        rng.lognormal(np.log(median), 0.7, 50_000).clip(1, 512).astype(int) for median in (80, 140)
    ]
    lengths = np.concatenate(sources)

    def rows(lengths: np.ndarray) -> Any:
        return jdl.as_dataset([{"tokens": np.ones(length, np.int8)} for length in lengths])

    def real_share(dataset: Any, by: Any, boundaries: list[int], **options: Any) -> Timed:
        sampler = jdl.BucketBatchSampler(by, max_tokens=LANES * 4096, boundaries=boundaries)
        pad = jdl.PadCollate(buckets=boundaries)
        loader = jdl.DataLoader(
            dataset, batch_sampler=sampler, collate_fn=pad, pad_batches=True, **options
        )

        @cache
        def share() -> float:
            batches = list(islice(loader, 1000))
            real = sum(int(batch.data["tokens"][batch.mask].sum()) for batch in batches)
            return real / sum(batch.data["tokens"].size for batch in batches)

        return Timed(share)

    mixture = jdl.MixedDataset([rows(each) for each in sources], [1, 1])
    contenders = {
        "lanes": real_share(mixture, "tokens", BOUNDARIES, num_lanes=LANES),
        "known lengths": real_share(rows(lengths), lengths, BOUNDARIES),
        "one width": real_share(rows(lengths), lengths, BOUNDARIES[-1:]),
    }
    return Race(1, contenders, turn=0)


ALL = {
    "csv": csv,
    "open-csv": open_csv,
    "clicks": clicks,
    "uncounted": uncounted,
    "first-batch": first_batch,
    "buckets": buckets,
}
