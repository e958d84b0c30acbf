"""`stallscope calibrate`."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from stallscope import tracer
from stallscope.core.errors import InputError

from .extras import require_extra
from .options import json_option, state_dir_option
from .probe import API_KEY_VARIABLE
from .probe_client import Client, ServerError

if TYPE_CHECKING:
    import numpy as np

    from stallscope.schedulers.calibration.protocol import Report
    from stallscope.schedulers.diloco.policy import Policy


class _Between(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        return number if number == number else self.fail("nan is not a number", param, ctx)


@click.command("calibrate", epilog=f"If the sidecar needs a key, put it in {API_KEY_VARIABLE}.")
@click.option("--arrivals", type=click.Path(path_type=Path), required=True, help="A CSV file or a recording.")
@click.option("--column", help="The CSV's column of times.  [default: by its name]")
@click.option("--time-unit", type=click.Choice(["s", "ms", "us", "ns"]), help="Of times that are plain numbers.")
@click.option("--day-first/--month-first", default=None, help="How to read dates such as 01/02/2026.")
@click.option("--sidecar", metavar="URL", help="An OpenAI-compatible server on this machine.")
@click.option("--model", help="[default: the first that the sidecar lists]")
@click.option("--max-tokens", type=click.IntRange(min=1), default=16, show_default=True, help="In each answer.")
@click.option(
    "--merge-command", metavar="CMD", help="Does a merge's work until ended.  [default: outer steps on the CPU]"
)
@click.option("--live-seconds", type=_Between(1, 86400), default=300, show_default=True, help="For playing the trace.")
@click.option("--load", type=_Between(0.01, 10), default=0.5, show_default=True, help="The sidecar's load in bursts.")
@click.option("--as-recorded", is_flag=True, help="Do not scale the rate.")
@click.option("--slo-ms", type=_Between(1, 1e7), help="[default: 5 times the latency of a lone request]")
@click.option("--merge-seconds", type=int, default=8, show_default=True, help="How long a merge takes.")
@click.option("--min-gap", type=int, default=18, show_default=True, help="H_min, in seconds of training.")
@click.option("--max-gap", type=int, default=72, show_default=True, help="H_max, in seconds of training.")
@click.option("--config", type=click.Path(path_type=Path), help="A config of `train`, for the policy's weights.")
@click.option("--seed", type=click.IntRange(min=0), default=0)
@state_dir_option
@json_option
def command(
    arrivals: Path,
    column: str | None,
    time_unit: str | None,
    day_first: bool | None,
    sidecar: str | None,
    model: str | None,
    max_tokens: int,
    merge_command: str | None,
    live_seconds: float,
    load: float,
    as_recorded: bool,
    slo_ms: float | None,
    merge_seconds: int,
    min_gap: int,
    max_gap: int,
    config: Path | None,
    seed: int,
    state_dir: Path,
    as_json: bool,
) -> None:
    """Test whether WA-DiLoCo's merges spare a server that gets these arrivals, better than random merges do.

    With --sidecar it loads that server and this machine for some minutes, and exits with 1 if the forecast policy
    may claim nothing. Without, it gives an estimate from stored measurements, which never carries a claim.
    """
    from stallscope.schedulers.calibration import protocol
    from stallscope.schedulers.calibration.arrivals import read_arrivals
    from stallscope.schedulers.calibration.live import Bench, LiveRuns
    from stallscope.schedulers.calibration.merge_load import MergeLoad
    from stallscope.schedulers.calibration.queueing import Sidecar
    from stallscope.schedulers.calibration.schedules import Corridor

    corridor, policy = Corridor(merge_seconds, min_gap, max_gap), _policy(config)
    arrivals_s = _recorded(arrivals) if arrivals.is_dir() else read_arrivals(arrivals, column, time_unit, day_first)
    wanted = protocol.Conditions(corridor, None if as_recorded else load, slo_ms and slo_ms / 1000, seed)
    # Also with a sidecar, so that a trace that is too short is refused before any load.
    replay, kept_share = protocol.prepare(arrivals_s, protocol.stored_sidecar(), wanted, stand_in=True)
    live = None
    if sidecar:
        send = _sender(sidecar, model, max_tokens)
        tracer.connect(state_dir, client=True)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the merge's command is ended too
        with MergeLoad(merge_command) as merges, contextlib.closing(Bench(send, merges.set)) as bench:
            click.echo("measuring the sidecar, with and without merges", err=True)
            fitted = Sidecar.fit(bench.measure(sidecar))
            replay, kept_share = protocol.prepare(arrivals_s, fitted, wanted)
            live = LiveRuns(0, 0, (0, 0, 0), (0, 0, 0))
            if fitted.feels_merges:
                click.echo(f"playing the arrivals to it for about {live_seconds:.0f} s", err=True)
                live = bench.check(replay, replay.by_policy(policy), live_seconds)
    report = protocol.judge(replay, kept_share, policy, live)
    click.echo(msgspec.json.encode(report).decode() if as_json else _as_text(report))
    raise SystemExit(1 if sidecar and not report.policies[0].claim else 0)


def _policy(config: Path | None) -> "Policy":
    from stallscope.core.toml_files import convert
    from stallscope.schedulers.diloco.settings import Settings
    from stallscope.schedulers.training.config import load_config

    settings = convert(load_config(config).diloco if config else {}, Settings, f"{config}: [diloco] ")
    return msgspec.structs.replace(settings, kind="forecast", gaps=())


def _recorded(path: Path) -> "np.ndarray":
    import numpy as np

    require_extra("analysis", "calibrate with a recording")
    from stallscope.analysis.explanation import explain

    # Every rank of a job may mark the same request.
    marks = [max((rank.requests["start_ns"] for rank in run.job.ranks), key=len) for run in explain([path]).runs]
    if not any(map(len, marks)):
        raise InputError(f"{path} holds no requests. They come from the gateway, the marks API or an engine's spans")
    starts_ns = np.sort(np.concatenate(marks))
    return np.asarray((starts_ns - starts_ns[0]) / 1e9)


def _sender(url: str, model: str | None, max_tokens: int) -> Callable[[], None]:
    own = threading.local()

    def send() -> None:
        if not hasattr(own, "client"):
            own.client = Client(url, os.environ.get(API_KEY_VARIABLE), model, max_tokens)
        try:
            own.client.request()
        except ServerError as error:
            raise ConnectionError(error) from error

    return send


def _as_text(report: "Report") -> str:
    lines = [
        f"{report.requests} requests in {report.windows} windows ({report.kept_share:.0%} of the arrivals' rate); "
        f"one takes {report.service_ns / 1e6:.0f} ms, and the SLO is {report.slo_ns / 1e6:.0f} ms",
        "",
        f"{'policy':10}{'merges':>7}{'added violations':>18}{'at random':>11}{'p':>9}  claim",
    ]
    lines += [
        f"{each.name:10}{each.merges:7}{each.excess_violation_rate:18.2%}{each.matched_random_rate:11.2%}"
        f"{each.p_value:9.2g}  {'yes' if each.claim else 'no'}"
        for each in report.policies
    ]
    lines += ["", *(f"{'ok' if check.passed else 'NO':4}{check.name}: {check.detail}" for check in report.checks), ""]
    if report.estimate:
        return "\n".join([*lines, "An estimate, and no claim. To test your own server, add --sidecar URL."])
    verdict = "spares this sidecar" if report.policies[0].claim else "may claim nothing here"
    return "\n".join([*lines, f"The forecast policy {verdict}."])
