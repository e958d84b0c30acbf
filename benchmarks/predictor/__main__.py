"""python -m benchmarks.predictor record [--device cuda] FILE, or: python -m benchmarks.predictor score FILE..."""

import argparse
import itertools
import json
from pathlib import Path

from .score import table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "score"])
    parser.add_argument("files", type=Path, nargs="+", help="each recording takes the next seed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--tolerance", type=float, nargs="+", default=[0.15], help="the Scheduler's, in turn; inf lets any batches meet"
    )
    options = parser.parse_args()
    for seed, file, tolerance in zip(itertools.count(options.seed), options.files, itertools.cycle(options.tolerance)):
        if options.action == "record":
            from .record import record

            file.write_text(json.dumps(record(options.device, options.seconds, seed, tolerance)))
        else:
            print(table(json.loads(file.read_text())))


main()
