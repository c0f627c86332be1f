"""Run the benchmark and print samples per second, and ratios against their targets."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import report, scaling, workloads
from benchmarks.peers import install_previous_package
from benchmarks.timing import race

SUITES = workloads.ALL | scaling.ALL


def run_apart(name: str, rounds: int) -> dict[str, float]:
    """A workload's rates, from a process of its own, so that none inherits another's heap."""
    print(f"Running {name}", file=sys.stderr)
    with tempfile.NamedTemporaryFile() as file:
        options = [f"--rounds={rounds}", f"--into={file.name}"]
        command = [sys.executable, "-m", "benchmarks", name, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return json.load(file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    parser.add_argument(
        "--publish", action="store_true", help="rewrite the manual's figures and the chart"
    )
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(SUITES):
        parser.error(f"no such workload: {sorted(unknown)}")
    if args.publish and args.names:
        parser.error("--publish needs a run of all workloads")
    if args.into:
        with tempfile.TemporaryDirectory() as scratch:
            args.into.write_text(
                json.dumps(race(SUITES[args.names[0]](Path(scratch)), args.rounds))
            )
        return

    install_previous_package()
    results = {name: run_apart(name, args.rounds) for name in args.names or SUITES}
    print(report.tables(results))
    if args.publish:
        report.publish(results)


if __name__ == "__main__":
    main()
