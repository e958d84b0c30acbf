"""The main job on one machine: a model on three nodes, three faults, and their explanation."""

import contextlib
import json
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click

from stallscope.core.errors import InputError

from . import faults
from .cluster import Cluster
from .errors import LabError
from .job import Job, model_folder
from .node import STALLSCOPE
from .workloads.spec import REAL_MODEL, TINY_MODEL, Order, Workload

_PROMPTS = (
    "Write a long story about three old computers that share a house.",
    "Explain in detail why a laptop gets slower when it is hot.",
)
_TOKENS = 120
_OWN_FOLDER = ".stallscope-demo"


class _Fault(NamedTuple):
    token: int  # that it follows
    rank: int
    cause: str
    what: str
    strike: Callable[[Cluster, Job, int], None]


def _clock_down(cluster: Cluster, job: Job, rank: int) -> None:
    machine = cluster.nodes[rank].hardware.machine
    with faults.clock_drop(cluster.nodes[rank], machine.cpu_max_hz / machine.cpu_min_hz, by_limit=True):
        job.wait_steps(6)


def _suspend(cluster: Cluster, job: Job, rank: int) -> None:
    with faults.suspend(cluster.nodes[rank]):
        time.sleep(2)


def _collect_garbage(cluster: Cluster, job: Job, rank: int) -> None:
    job.order(rank, Order("collect_once", 1.5))


_FAULTS = (
    _Fault(35, 2, "cpu_frequency", "clocks down from 3.9 to 0.8 GHz", _clock_down),
    _Fault(65, 1, "suspend", "sleeps for 2 s", _suspend),
    _Fault(95, 0, "gc", "collects garbage for 1.5 s", _collect_garbage),
)


def run_demo(out: Path, tiny: bool) -> bool:
    """True if the explanation names every fault."""
    _claim(out)
    _say("Making a tiny random model" if tiny else f"Fetching {REAL_MODEL} (270 MB, the first time only)")
    try:
        model = model_folder(TINY_MODEL if tiny else REAL_MODEL)
    except LabError as error:
        raise LabError(f"{error}\n`stallscope demo --tiny` needs no download.") from error
    workload = Workload(
        model=model,
        micro_batches=len(_PROMPTS),
        batches=1,
        prompts=_PROMPTS,
        new_tokens=(_TOKENS, _TOKENS),
        # The real model's last stage also picks the token, which costs as much as eight layers.
        shares=() if tiny else (13, 13, 4),
        token_s=0.05 if tiny else 0,
    )
    with Cluster(out) as cluster:
        _say(f"Starting an agent on each of {', '.join(node.name for node in cluster.nodes)}")
        cluster.start_agents()
        _say(f"Loading the model as a pipeline of three stages, with {len(_PROMPTS)} requests in flight")
        job = Job(cluster, workload)
        job.wait_until(lambda: job.ready)
        _say(f"\n> {_PROMPTS[0]}")
        windows_unix_ns = _disturb(cluster, job)
    _say("\n\nExplaining, from the recording alone\n")
    page = out / "stalls.html"
    click.echo(_explain(cluster.recording, "--html", page))
    named = _compare(cluster, windows_unix_ns)
    click.echo(f"\n{_what_was_emulated(cluster)}\n")
    click.echo(f"The timeline:   {page.absolute()}\nThe recording:  {cluster.recording}")
    return named


def _claim(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()) and not (out / _OWN_FOLDER).exists():
            raise InputError(f"{out} holds other files: give --out a new or empty folder")
        (out / _OWN_FOLDER).touch()
        for earlier in (out / "nodes", out / "logs"):
            shutil.rmtree(earlier, ignore_errors=True)
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}") from error


def _disturb(cluster: Cluster, job: Job) -> list[range]:
    """Returns when each fault was in force."""
    windows_unix_ns = []
    with _showing_tokens(job):
        for fault in _FAULTS:
            job.wait_steps(max(0, fault.token - len(job.steps)))
            click.secho(f" [{cluster.nodes[fault.rank].name} {fault.what}]", fg="yellow", nl=False)
            start_unix_ns = time.time_ns()
            fault.strike(cluster, job, fault.rank)
            windows_unix_ns.append(range(start_unix_ns, time.time_ns()))
        job.finish()
    return windows_unix_ns


@contextlib.contextmanager
def _showing_tokens(job: Job) -> Iterator[None]:
    def show() -> None:
        shown, last_look = 0, False
        while not last_look:
            last_look = over.wait(0.03)
            for step in job.steps[shown:]:
                click.echo(step.texts[0] if step.texts else ".", nl=False)
                shown += 1

    over, thread = threading.Event(), threading.Thread(target=show, name="tokens", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _explain(recording: Path, *flags: str | Path) -> str:
    done = subprocess.run([*STALLSCOPE, "explain", recording, *flags], capture_output=True, text=True, check=False)
    if done.returncode:
        raise LabError(f"explain failed: {done.stderr.strip()}")
    return done.stdout


def _compare(cluster: Cluster, windows_unix_ns: list[range]) -> bool:
    stalls, right = json.loads(_explain(cluster.recording, "--json"))["stalls"], []
    _say(f"{'What was done':42}What was found")
    for fault, window in zip(_FAULTS, windows_unix_ns, strict=True):
        node = cluster.nodes[fault.rank].name
        meanwhile = [
            each for each in stalls if window.start - each["duration_ns"] < each["start_unix_ns"] < window.stop
        ]
        # A busy machine adds stalls of its own.
        named = [each for each in meanwhile if (each["node"], each["cause"]) == (node, fault.cause)]
        stall = max(named or meanwhile, key=lambda each: each["lost_ns"], default=None)
        right.append(bool(named))
        found = f"{stall['cause']} on {stall['node']}, {stall['lost_ns'] / 1e9:.2f} s lost" if stall else "nothing"
        click.echo(f"{f'{node} {fault.what}':42}{found}{'' if named else ': WRONG'}")
    if not all(right) and any(each["cause"] == "cpu_contention" for each in stalls):
        click.echo("Other work kept the ranks from this machine's CPUs, which can hide a fault. Try it on a quiet one.")
    return all(right)


def _what_was_emulated(cluster: Cluster) -> str:
    if cluster.not_isolated:
        nodes = (
            f"Namespaces are not allowed here ({cluster.not_isolated}), so the nodes shared loopback and one clock. "
            "Left out: separate links, the link's drop during the sleep, and clock offsets."
        )
    else:
        nodes = "Each node had its own network namespace, link and clock offset; the link really dropped in the sleep."
    return click.wrap_text(
        "Emulated: the frequency drop (compute stretched by spinning, and shown in a stand-in /sys) and the suspend "
        "(every process of the node stopped). Real: the model, the agents, the traffic and the garbage collection. "
        + nodes,
        width=100,
    )


def _say(text: str) -> None:
    click.secho(text, bold=True)
