"""Tables and the chart."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np

Rates = dict[str, list[float]]  # for each contender, its rate in each round
MANUAL, FIGURES = Path(__file__).parent.parent / "nbs", Path(__file__).with_name("figures.json")
BEST = "the best peer"
PACKAGES = [
    "numpy",
    "jax",
    "torch",
    "tensorflow",
    "datasets",
    "pyarrow",
    "grain",
    "spdl",
    "h5py",
    "webdataset",
    "opencv-python-headless",
    "pillow",
    "turboloader",
    "tensorflow-datasets",
]
CHARTED = ["mnist", "tabular", "images", "hf-table", "hf-tokens", "hf-stream", "mixture"]
CHARTED += ["parquet-table", "parquet-tokens", "hdf5", "text", "tar-jpeg", "jpeg", "python"]
CHARTED += ["imagenet", "photos", "imagenet-saved", "cifar", "tfds", "tokens"]

# workload, contender, what it is compared with, the least ratio of their rates
TARGETS = [
    ("mnist", "jdl jax", "floor", 0.9),
    ("mnist", "jdl jax, pad_batches", "floor", 0.6),
    ("mnist", "jdl jax, batched map", "jdl jax", 0.8),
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
    ("parquet-tokens", "jdl jax", BEST, 3),
    ("hdf5", "jdl jax", "floor", 0.8),
    ("text", "jdl jax", "floor", 0.8),
    ("tar-jpeg", "jdl jax", "WebDataset", 1),
    ("s3", "30 ms delay", "no delay", 0.5),
    ("s3", "warm cache", "local files", 0.9),
    ("s3", "filling the cache", "no delay", 0.85),
    ("imagenet", "jdl jax", "Pillow", 2.3),
    ("imagenet", "jdl jax", BEST, 1.2),
    ("imagenet", "jdl jax", "one core", 1.8),
    ("photos", "jdl jax", "Pillow", 2.3),
    ("photos", "jdl jax", BEST, 1),
    ("segments", "jdl jax", "Albumentations", 1),
    ("clips", "jdl jax", "torchcodec", 1.3),
    ("speech", "jdl jax", BEST, 1.5),
    ("robot", "jdl jax", "torchcodec", 1),
    ("robot", "jdl jax, from a save", "torchcodec", 20),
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
    ("transport", "shared memory", "pipe", 1),
]


def best_peer(rates: Rates) -> str:
    peers = [name for name in rates if not name.startswith(("jdl", "floor", "one core"))]
    return max(peers, key=lambda name: median(rates[name]))


def quartiles(rates: Rates, contender: str, other: str) -> list[float]:
    """Of the ratio within each round."""
    return np.quantile(np.divide(rates[contender], rates[other]), [0.25, 0.5, 0.75]).tolist()


def verdict(low: float, high: float, least: float) -> str:
    if least == 1 and low < 1.05 and high > 0.95:
        return "a tie"
    return "met" if low >= least else "missed" if high < least else "too close to call"


def short(rate: float) -> str:
    scale, unit = (1e6, "M") if rate >= 999_500 else (1e3, "k") if rate >= 999.5 else (1, "")
    return f"{rate / scale:.3g}{unit}"


def tables(results: dict[str, Rates]) -> str:
    lines = [
        "| Workload | Contender | Against | Ratio | Spread | Target | |",
        "|---|---|---|--:|--:|--:|---|",
    ]
    for name, contender, other, least in TARGETS:
        if rates := results.get(name):
            against = best_peer(rates) if other == BEST else other
            low, ratio, high = quartiles(rates, contender, against)
            label = f"{against} ({BEST})" if other == BEST else other
            figures = (
                f"{ratio:.2f} | {low:.2f} to {high:.2f} | {least} | {verdict(low, high, least)}"
            )
            lines.append(f"| {name} | {contender} | {label} | {figures} |")
    lines += ["", "| Workload | Per second |", "|---|---|"]
    for name, rates in results.items():
        lines.append(
            f"| {name} | {'; '.join(f'{who} {short(median(each))}' for who, each in rates.items())} |"
        )
    return "\n".join(lines).replace("**", r"\*\*")


def machine() -> str:
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    system = f"{os.cpu_count()} {platform.machine()} cores, {platform.system()}"
    return f"{system}, Python {platform.python_version()}, with {versions}"


def draw_chart(results: dict[str, Rates]) -> None:
    from matplotlib.figure import Figure

    names = [name for name in CHARTED if name in results]
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(names):
        peer = best_peer(results[name])
        low, ratio, high = quartiles(results[name], "jdl jax", peer)
        bar = axes.barh(
            place, ratio - 1, left=1, xerr=[[ratio - low], [high - ratio]], color="#2a6fb0"
        )
        label = "a tie with" if verdict(low, high, 1) == "a tie" else f"{ratio:.1f}x"
        axes.bar_label(bar, [f"{label} {peer}"], padding=6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlim=(0.7, 4000),
        xlabel="Speed on the jax backend, relative to the fastest peer",
    )
    axes.set_xticks([1, 10, 100, 1000], ["1x", "10x", "100x", "1,000x"])
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(MANUAL / "benchmark.png", dpi=110)


def publish(name: str, rates: Rates, order: list[str]) -> None:
    """Renew one workload's figures, and keep the others'."""
    saved = json.loads(FIGURES.read_text("utf-8")) if FIGURES.exists() else {}
    saved[name] = {"machine": machine(), "rates": rates}
    saved = {each: saved[each] for each in order if each in saved}
    lines = [f"  {json.dumps(each)}: {json.dumps(entry)}" for each, entry in saved.items()]
    FIGURES.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    results, machines = {each: entry["rates"] for each, entry in saved.items()}, {}
    for each, entry in saved.items():
        machines.setdefault(entry["machine"], []).append(each)
    where = [
        f"{', '.join(names) + ': ' if len(machines) > 1 else ''}Measured on {m}."
        for m, names in machines.items()
    ]
    page, marker = MANUAL / "benchmarks.md", "<!-- figures -->"
    before, _, after = page.read_text("utf-8").split(marker)
    page.write_text(
        "\n\n".join([before + marker, tables(results), *where, marker + after]), "utf-8"
    )
    draw_chart(results)
