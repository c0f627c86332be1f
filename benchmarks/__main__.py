"""Run the benchmark and print samples per second, and ratios against their targets."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    ceilings,
    corpora,
    episodes,
    files,
    images,
    media,
    pairs,
    prepared,
    report,
    scaling,
    workloads,
)
from benchmarks.targets import scorecard
from benchmarks.timing import race

MODULES = workloads, files, corpora, pairs, images, media, prepared, episodes, scaling, ceilings
SUITES = {name: make for module in MODULES for name, make in module.ALL.items()}

HF_HOME = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))


def run_apart(name: str, rounds: int) -> dict[str, list[float]]:
    """A workload's rates, from a process of its own, so that none inherits another's heap."""
    print(f"Running {name}", file=sys.stderr)
    with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryDirectory() as folder:
        options = [f"--rounds={rounds}", f"--into={file.name}"]
        command = [sys.executable, "-m", "benchmarks", name, *options]
        # Keeps the row counts of these temporary files out of the user's cache.
        cache = {"XDG_CACHE_HOME": folder, "HF_HOME": HF_HOME}
        # Only with oneDNN's allocator does tf.data reuse large buffers. It is on by default on few CPUs.
        env = {**os.environ, **cache, "TF_ENABLE_ONEDNN_OPTS": "1"}
        done = subprocess.run(command, capture_output=True, text=True, env=env)
        if done.returncode:
            sys.exit(done.stderr)
        return json.load(file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    parser.add_argument(
        "--publish", action="store_true", help="renew these workloads' figures in the manual"
    )
    parser.add_argument(
        "--stored", action="store_true", help="run nothing, and print the published figures"
    )
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(SUITES):
        parser.error(f"no such workload: {sorted(unknown)}")

    if args.stored:
        published = report.stored_rates()
        print(scorecard({name: published[name] for name in args.names or SUITES}))
        return

    if args.into:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            args.into.write_text(
                json.dumps(race(SUITES[args.names[0]](Path(scratch)), args.rounds))
            )
        return

    results = {}
    for name in args.names or SUITES:
        results[name] = run_apart(name, args.rounds)
        if args.publish:
            report.store(name, results[name])
    print(scorecard(results))
    if args.publish:
        report.write_manual()


if __name__ == "__main__":
    main()
