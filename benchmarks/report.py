"""Tables and the chart."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks.workloads import ALL as WORKLOADS

Results = dict[str, dict[str, float]]
MANUAL = Path(__file__).parent.parent / "nbs"
BEST = "the best peer"

# workload, contender, what it is compared with, the least ratio of their rates
TARGETS = [
    ("mnist", "jdl jax", "floor", 0.9),
    ("mnist", "jdl jax, pad_batches", "floor", 0.6),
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
    ("imports", "jax_dataloader", "numpy", 0.5),
    ("mapped", "600,000 rows", "60,000 rows", 0.5),
    ("poisson", "10**9 rows", "10**6 rows", 0.5),
    ("restore", "step 10**9", "step 1", 0.5),
    ("shards", "1,024 shards", "1 shard", 0.5),
    ("transport", "shared memory", "pipe", 1),
]


def best_peer(rates: dict[str, float]) -> str:
    return max(
        (name for name in rates if not name.startswith(("jdl", "floor", "one core"))),
        key=rates.__getitem__,
    )


def short(rate: float) -> str:
    scale, unit = (1e6, "M") if rate >= 999_500 else (1e3, "k") if rate >= 999.5 else (1, "")
    return f"{rate / scale:.3g}{unit}"


def tables(results: Results) -> str:
    lines = ["| Workload | Contender | Against | Ratio | Target | |", "|---|---|---|--:|--:|---|"]
    for name, contender, other, least in TARGETS:
        if rates := results.get(name):
            against = best_peer(rates) if other == BEST else other
            ratio = rates[contender] / rates[against]
            label = f"{against} ({BEST})" if other == BEST else other
            lines.append(
                f"| {name} | {contender} | {label} | {ratio:.2f} | {least} | "
                f"{'met' if ratio >= least else 'missed'} |"
            )
    lines += ["", "| Workload | Per second |", "|---|---|"]
    for name, rates in results.items():
        lines.append(
            f"| {name} | {'; '.join(f'{who} {short(rate)}' for who, rate in rates.items())} |"
        )
    packages = (
        "numpy",
        "jax",
        "torch",
        "tensorflow",
        "datasets",
        "pyarrow",
        "grain",
        "spdl",
        "pillow",
    )
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    machine = f"{os.cpu_count()} {platform.machine()} cores, {platform.system()}, Python {platform.python_version()}"
    return "\n".join([*lines, "", f"Measured on {machine}, with {versions}."]).replace(
        "**", r"\*\*"
    )


def publish(results: Results) -> None:
    from matplotlib.figure import Figure

    page, marker = MANUAL / "benchmarks.md", "<!-- figures -->"
    before, _, after = page.read_text("utf-8").split(marker)
    page.write_text(f"{before}{marker}\n\n{tables(results)}\n\n{marker}{after}", "utf-8")
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(WORKLOADS):
        rates, peer = results[name], best_peer(results[name])
        ratio = rates["jdl jax"] / rates[peer]
        bar = axes.barh(place, ratio, color="#2a6fb0")
        axes.bar_label(
            bar, [f"{ratio:.2f}x {peer}" if ratio < 2 else f"{ratio:.1f}x {peer}"], padding=4
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(WORKLOADS)), list(WORKLOADS))
    axes.set_xlabel("Samples per second on the jax backend, relative to the fastest peer")
    axes.margins(x=0.45)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(MANUAL / "benchmark.png", dpi=110)
