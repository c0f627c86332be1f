"""The ratios that the project aims for, and how a run stands against them."""

from statistics import median

from benchmarks.ratios import Rates, best_peer, is_tie, quartiles, short

BEST = "the best peer"

# workload, contender, what it is compared with, the least ratio of their rates
TARGETS = [
    ("mnist", "jdl jax", "floor", 0.9),
    ("mnist", "jdl jax, pad_batches", "floor", 0.6),
    ("mnist", "jdl jax, batched map", "jdl jax", 0.8),
    ("mnist", "jdl jax, select_columns", "jdl jax", 0.9),
    ("mnist", "jdl pytorch", "torch", 8),
    ("mnist", "jdl tensorflow", "tf.data", 1.5),
    ("tabular", "jdl jax", "floor", 0.9),
    ("images", "jdl jax", "floor", 1.5),
    ("images", "jdl jax", "tf.data, prefetch", 1.1),
    *[
        (name, f"jdl {backend}", BEST, least)
        for name in ("hf-table", "hf-tokens")
        for backend, least in (("jax", 10), ("pytorch", 2), ("tensorflow", 2))
    ],
    ("hf-stream", "jdl jax", BEST, 3),
    ("jpeg", "jdl jax", BEST, 1),
    ("jpeg", "jdl jax", "one core", 1.7),
    ("python", "jdl jax", BEST, 1),
    ("python", "jdl jax", "one core", 1.6),
    ("mixture", "jdl jax", "floor", 0.5),
    ("mixture", "jdl jax", "Grain", 20),
    ("mixture", "jdl jax, ConcatDataset", "floor", 0.5),
    ("small-steps", "jdl jax, device=", "NumPy batches", 1.2),
    ("small-steps", "jdl jax, microbatches", "NumPy batches", 2.5),
    ("parquet-table", "jdl jax", "floor", 0.5),
    ("parquet-table", "jdl jax", BEST, 5),
    ("parquet-table", "jdl jax, select_columns", "jdl jax", 0.9),
    ("parquet-tokens", "jdl jax", BEST, 3),
    ("csv", "jdl jax", "Hugging Face streaming", 5),
    ("csv", "jdl jax", "floor", 0.5),
    ("open-csv", "jdl, wide", "pandas, wide", 0.33),
    ("open-csv", "jdl, long", "pandas, long", 0.33),
    ("clicks", "jdl jax", "tf.data", 1),
    ("uncounted", "count=False", "counted", 0.9),
    ("first-batch", "bytes stored", "bytes fetched", 100),
    ("buckets", "lanes", "known lengths", 0.93),  # about six points less
    ("hdf5", "jdl jax", "floor", 0.8),
    ("text", "jdl jax", "floor", 0.8),
    ("pairs", "jdl jax", "Grain", 3),
    ("pairs-fill", "jdl jax", "Grain", 1),
    ("tar-jpeg", "jdl jax", "WebDataset", 1),
    ("s3", "30 ms delay", "no delay", 0.5),
    ("s3", "warm cache", "local files", 0.9),
    ("s3", "filling the cache", "no delay", 0.85),
    ("imagenet", "jdl jax", "Pillow", 2.3),
    ("imagenet", "jdl jax", BEST, 1.2),
    ("imagenet", "jdl jax", "one core", 1.8),
    ("photos", "jdl jax", "Pillow", 2.3),
    ("photos", "jdl jax", BEST, 1),
    ("augment", "jdl jax", "Pillow", 2),
    ("segments", "jdl jax", "Albumentations", 1),
    ("clips", "jdl jax", "torchcodec", 1.3),
    ("speech", "jdl jax", BEST, 1.5),
    ("robot", "jdl jax", "torchcodec", 1),
    ("robot", "jdl jax, from a save", "torchcodec", 20),
    ("long-audio", "jdl jax", "soundfile", 0.33),
    ("long-video", "jdl jax", "torchcodec", 1),
    ("cifar", "jdl jax", "tf.data", 10),
    ("open-folder", "jdl", "floor", 0.33),
    ("tokens", "jdl jax", "nanoGPT's loop", 2),
    ("imagenet-saved", "jdl jax", "tf.data", 5),
    ("saving", "jdl", "floor", 0.9),
    ("tfds", "jdl jax", "tf.data", 1.2),
    ("tfds", "jdl jax, processes", "tf.data", 1.2),
    ("tfds", "jdl jax, ArrayRecord", "Grain", 2.5),
    ("tfds", "jdl jax, ArrayRecord", "Grain, threads", 2.5),
    ("windows", "jdl, by= and pad=", "floor", 0.8),
    ("windows", "jdl, Subset", "floor", 0.5),
    ("windows-hdf5", "jdl, windows joined", "floor", 0.8),
    ("windows-hdf5", "jdl, by=", "floor", 0.8),
    ("imports", "jax_dataloader", "numpy", 0.5),
    ("mapped", "600,000 rows", "60,000 rows", 0.5),
    ("poisson", "10**9 rows", "10**6 rows", 0.5),
    ("restore", "step 10**9", "step 1", 0.5),
    ("restore-mixture", "step 10**9", "step 1", 0.5),
    ("restore-files", "2,560 files", "256 files", 0.5),
    ("shards", "1,024 shards", "1 shard", 0.5),
    ("sources", "1,000 sources", "3 sources", 0.1),
    ("transport", "shared memory", "pickled", 1),
    ("ceiling-folders", "busiest thread", "all", 128),
    ("ceiling-tar", "busiest thread", "all", 48),
    ("ceiling-filter", "busiest thread", "all", 32),
    ("ceiling-parquet", "busiest thread", "all", 32),
    ("ceiling-save", "busiest thread", "all", 24),
    ("ceiling-text", "busiest thread", "all", 23),
    ("scheduling", "one", "first", 1 / 3),
    ("scheduling", "one", "held", 1 / 6),
    ("scheduling", "one", "waiting", 25),
]


def verdict(low: float, high: float, least: float) -> str:
    """A target is met or missed only if the whole spread lies on one side of it."""
    if least == 1 and is_tie(low, high):
        return "a tie"
    if low >= least:
        return "met"
    return "missed" if high < least else "too close to call"


def scorecard(results: dict[str, Rates]) -> str:
    lines = [
        "| Workload | Contender | Against | Ratio | Spread | Target | |",
        "|---|---|---|--:|--:|--:|---|",
    ]
    for name, contender, other, least in TARGETS:
        if name not in results:
            continue
        against = best_peer(results[name]) if other == BEST else other
        low, ratio, high = quartiles(results[name], contender, against)
        figures = (
            f"{ratio:.2f} | {low:.2f} to {high:.2f} | {least:.3g} | {verdict(low, high, least)}"
        )
        lines.append(f"| {name} | {contender} | {against} | {figures} |")

    lines += ["", "| Workload | Per second |", "|---|---|"]
    for name, rates in results.items():
        medians = [f"{who} {short(median(each))}" for who, each in rates.items()]
        lines.append(f"| {name} | {'; '.join(medians)} |")
    return "\n".join(lines)
