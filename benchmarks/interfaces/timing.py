"""One line for each thing that is timed."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

STALLSCOPE = Path(sys.executable).with_name("stallscope")
_ENOUGH_S = 1.5
_MOST_REPEATS = 9
# A child's peak memory starts at its parent's, so a small process stands between.
_WAITER = """
import os, sys, time
began_s = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
print(time.perf_counter() - began_s, usage.ru_maxrss / 1024, file=open(sys.argv[1], "w"))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def command(label: str, *arguments: object, program: object = STALLSCOPE, before: Callable = lambda: None) -> None:
    """Median wall time and peak memory, with `before` called ahead of each run. A failure ends the benchmark."""
    runs: list[list[float]] = []
    with tempfile.NamedTemporaryFile("r") as report:
        while len(runs) < _MOST_REPEATS and sum(wall_s for wall_s, _ in runs) < _ENOUGH_S:
            before()
            words = [sys.executable, "-S", "-c", _WAITER, report.name, *map(str, (program, *arguments))]
            done = subprocess.run(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
            if done.returncode:
                raise SystemExit(f"{label} failed:\n{done.stderr}")
            runs.append([float(word) for word in Path(report.name).read_text().split()])
    walls_s, peaks_mib = zip(*runs, strict=True)
    show(label, statistics.median(walls_s), f"{max(peaks_mib):.0f} MiB")


def call_s(function: Callable[[], object]) -> float:
    """The median over five batches, each of about 50 ms."""
    number = max(int(0.05 / timeit.timeit(function, number=1)), 1)
    return statistics.median(timeit.repeat(function, number=number, repeat=5)) / number


def until_s(condition: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    while not condition():
        time.sleep(0.002)
    return time.perf_counter() - began_s


def show(label: str, seconds: float, remark: str = "") -> None:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms") if seconds < 1 else (seconds, "s")
    print(f"{label:58}{value:8.3g} {unit:2}  {remark}", flush=True)
