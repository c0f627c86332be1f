"""The stored figures, and the manual's tables and chart that are made from them."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.ratios import Rates, best_peer, is_tie, quartiles, short

MANUAL = Path(__file__).parent.parent / "nbs"
FIGURES = Path(__file__).with_name("figures.json")
PACKAGES = (
    "numpy jax torch tensorflow datasets pyarrow grain spdl h5py webdataset pillow turboloader "
    "opencv-python-headless tensorflow-datasets albumentations torchcodec av soundfile"
)

# The workloads that have peers, and what each is to a user.
COMPARED = {
    "mnist": "small images in memory",
    "tabular": "a table in memory",
    "images": "large images in memory",
    "mixture": "a mixture of three arrays",
    "hf-table": "a Hugging Face table",
    "hf-tokens": "Hugging Face tokens, padded",
    "hf-stream": "a Hugging Face stream",
    "parquet-table": "a table in Parquet",
    "parquet-tokens": "tokens in Parquet, padded",
    "csv": "a table in CSV",
    "clicks": "click logs, hashed",
    "hdf5": "compressed HDF5",
    "text": "tokenizing and packing",
    "pairs": "packing sentence pairs",
    "tokens": "token files",
    "cifar": "cropping small images",
    "imagenet": "cropping JPEGs",
    "augment": "the same, with RandAugment",
    "imagenet-saved": "JPEGs, resized and saved once",
    "photos": "cropping large JPEGs",
    "segments": "cropping JPEGs with masks",
    "tfds": "PNGs from TFDS",
    "speech": "crops of MP3 files",
    "clips": "clips of H.264 files",
    "long-audio": "segments of long recordings",
    "long-video": "clips of long H.264 files",
    "robot": "LeRobot, two cameras",
    "jpeg": "your own decoding",
    "tar-jpeg": "the same, from tar files",
    "python": "your own Python",
}

# What an option costs or gains: the words for it, the workload, and the two contenders.
OPTIONS = [
    ("`pad_batches=True`, against none", "mnist", "jdl jax, pad_batches", "jdl jax"),
    ("`select_columns`, against none", "mnist", "jdl jax, select_columns", "jdl jax"),
    ("the pytorch backend, against jax", "mnist", "jdl pytorch", "jdl jax"),
    ("the tensorflow backend, against jax", "mnist", "jdl tensorflow", "jdl jax"),
    ("`device=` on the CPU, against none", "small-steps", "jdl jax, device=", "NumPy batches"),
    ("`microbatches=64`, against none", "small-steps", "jdl jax, microbatches", "NumPy batches"),
    ("this loader's crops, against Pillow's under torch", "imagenet", "jdl jax", "Pillow"),
    ("two worker threads, against one", "imagenet", "jdl jax", "one core"),
    ("frames from a `save`, against videos", "robot", "jdl jax, from a save", "jdl jax"),
    ("`count=False`, against counted files", "uncounted", "count=False", "counted"),
    ("counting a wide CSV file, against pandas' read", "open-csv", "jdl, wide", "pandas, wide"),
    ("counting long CSV files, likewise", "open-csv", "jdl, long", "pandas, long"),
    ("30 ms of delay to S3, against none", "s3", "30 ms delay", "no delay"),
    ("a warm cache, against local files", "s3", "warm cache", "local files"),
    ("`by=` and `pad=`, against bare slices", "windows", "jdl, by= and pad=", "floor"),
    ("restoring step 10⁹, against step 1", "restore", "step 10**9", "step 1"),
    ("1,024 shards, against one", "shards", "1,024 shards", "1 shard"),
    ("1,000 sources, against three", "sources", "1,000 sources", "3 sources"),
]

CEILINGS = {
    "folders": "JPEGs in class folders",
    "tar": "JPEGs in tar files",
    "filter": "the same, under a filter",
    "parquet": "JPEGs in Parquet",
    "tfrecord": "JPEGs in TFRecord",
    "save": "a save of 256 x 256",
    "text": "text, tokenized and packed to 2,048",
    "speech": "speech",
    "clips": "clips",
    "robot": "robot",
}


def ratio_cells(rates: Rates, contender: str, other: str) -> str:
    low, ratio, high = quartiles(rates, contender, other)
    decimals = 2 if ratio < 3 else 1 if ratio < 100 else 0
    return f"{ratio:.{decimals}f} | {low:.{decimals}f}–{high:.{decimals}f}"


def comparison(results: dict[str, Rates]) -> str:
    lines = [
        "| Workload | | Per second | Best peer | Ratio | Spread | Share of limit |",
        "|---|---|--:|---|--:|--:|--:|",
    ]
    for name, words in COMPARED.items():
        rates = results[name]
        peer = best_peer(rates)
        share = f"{quartiles(rates, 'jdl jax', 'floor')[1]:.0%}" if "floor" in rates else ""
        rate = short(median(rates["jdl jax"]))
        ratio = ratio_cells(rates, "jdl jax", peer)
        lines.append(f"| {name} | {words} | {rate} | {peer} | {ratio} | {share} |")
    return "\n".join(lines)


def options(results: dict[str, Rates]) -> str:
    lines = ["| Speed with | Workload | Ratio | Spread |", "|---|---|--:|--:|"]
    for words, name, contender, other in OPTIONS:
        lines.append(f"| {words} | {name} | {ratio_cells(results[name], contender, other)} |")

    start = results["first-batch"]
    fetched = quartiles(start, "bytes fetched", "bytes stored")[1]
    real = {name: f"{median(shares):.0%}" for name, shares in results["buckets"].items()}
    lines += [
        "",
        f"With `count=False`, a host fetches {fetched:.2%} of the bytes of 30,000 files for its first batch.",
        f"With buckets on 16 lanes, {real['lanes']} of a batch's cells hold data. With the lengths known ahead",
        f"it is {real['known lengths']}, and with one width {real['one width']}.",
    ]
    return "\n".join(lines)


def large_host(results: dict[str, Rates]) -> str:
    lines = [
        "| Pipeline | Busiest thread | The loader's process | With the workers | Ceiling, in cores |",
        "|---|--:|--:|--:|--:|",
    ]
    for name, words in CEILINGS.items():
        rates = results[f"ceiling-{name}"]
        spent = [1e6 / median(rates[who]) for who in ("busiest thread", "loader's process", "all")]
        cores = quartiles(rates, "busiest thread", "all")[1]
        lines.append(f"| {words} | {' | '.join(f'{each:,.0f}' for each in spent)} | {cores:.0f} |")

    found = {name: median(values) for name, values in results["scheduling"].items()}
    lines += [
        "",
        "Rows that sleep for 2 ms let 32 threads run side by side. With batches of 1,024, the first takes "
        f"{found['first']:.1f} times its ideal of 64 ms.",
        f"While the loop is busy, {found['held']:.0f} batches are held. With steps of 192 ms and epochs of 16, "
        f"it waits {found['waiting']:.1%} of the time.",
    ]
    return "\n".join(lines)


def this_machine() -> str:
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES.split())
    system = f"{os.cpu_count()} {platform.machine()} cores, {platform.system()}"
    return f"{system}, Python {platform.python_version()}, with {versions}"


def machines(entries: dict[str, Any]) -> str:
    workloads: dict[str, list[str]] = {}
    for name, entry in entries.items():
        workloads.setdefault(entry["machine"], []).append(name)
    if len(workloads) == 1:
        return f"Measured on {next(iter(workloads))}."
    return "\n\n".join(
        f"{', '.join(names)}: measured on {machine}." for machine, names in workloads.items()
    )


def draw_chart(results: dict[str, Rates]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.8 + 0.24 * len(COMPARED)), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(COMPARED):
        peer = best_peer(results[name])
        low, ratio, high = quartiles(results[name], "jdl jax", peer)
        spread = [[ratio - low], [high - ratio]]
        axes.barh(place, ratio - 1, left=1, xerr=spread, color="#2a6fb0")
        label = "a tie with" if is_tie(low, high) else f"{ratio:.1f}x"
        axes.text(1.1 * max(high, 1), place, f"{label} {peer}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.7, 4000), xlabel="Speed relative to the fastest peer")
    axes.set_xticks([1, 10, 100, 1000], ["1x", "10x", "100x", "1,000x"])
    axes.set_yticks(range(len(COMPARED)), list(COMPARED.values()))
    axes.set_ylim(len(COMPARED) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(MANUAL / "benchmark.png", dpi=110)


def stored() -> dict[str, Any]:
    return json.loads(FIGURES.read_text("utf-8"))


def stored_rates() -> dict[str, Rates]:
    return {name: entry["rates"] for name, entry in stored().items()}


def store(name: str, rates: Rates) -> None:
    """Renew one workload's figures, and keep the others'."""
    entries = stored() | {name: {"machine": this_machine(), "rates": rates}}
    lines = [f"  {json.dumps(each)}: {json.dumps(entry)}" for each, entry in entries.items()]
    FIGURES.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def write_manual() -> None:
    """Each part replaces what stands between two comments with its name."""
    results = stored_rates()
    parts = {
        "comparison": comparison(results),
        "options": options(results),
        "large host": large_host(results),
        "machine": machines(stored()),
    }
    page = MANUAL / "benchmarks.md"
    text = page.read_text("utf-8")
    for name, part in parts.items():
        marker = f"<!-- {name} -->"
        before, _, after = text.split(marker)
        text = "\n\n".join([before + marker, part, marker + after])
    page.write_text(text, "utf-8")
    draw_chart(results)
