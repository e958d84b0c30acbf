"""`stallscope probe`."""

import contextlib
import json
import os
import signal
import statistics
import time
from pathlib import Path

import click

from stallscope import tracer
from stallscope.core.errors import InputError

from .options import json_option, state_dir_option
from .probe_client import Client, ServerError

API_KEY_VARIABLE = "STALLSCOPE_API_KEY"
_RETRY_S = 1.0


@click.command("probe", epilog=f"If the server needs a key, put it in {API_KEY_VARIABLE}.")
@click.argument("url")
@click.option("--requests", type=click.IntRange(min=1), metavar="N", help="How many.  [default: 5, without --seconds]")
@click.option("--seconds", type=click.FloatRange(min=0, min_open=True), metavar="S", help="Go on for this long.")
@click.option(
    "--max-tokens", type=click.IntRange(min=1), default=128, metavar="N", show_default=True, help="In each answer."
)
@click.option("--pause", type=click.FloatRange(0, 86400), default=0.0, metavar="S", help="Rest between requests.")
@click.option("--model", metavar="NAME", help="To ask for.  [default: the first that the server lists]")
@state_dir_option
@json_option
def command(
    url: str,
    requests: int | None,
    seconds: float | None,
    max_tokens: int,
    pause: float,
    model: str | None,
    state_dir: Path,
    as_json: bool,
) -> None:
    """Send fixed streaming requests to an OpenAI-compatible server, and record when each token arrives.

    URL is the server's, such as http://127.0.0.1:8080. Exits with 1 if a request failed.
    """
    client = Client(url, os.environ.get(API_KEY_VARIABLE), model, max_tokens)
    recorded = tracer.connect(state_dir, client=True)
    most = requests or (float("inf") if seconds else 5)
    deadline_s = time.monotonic() + (seconds or float("inf"))
    answers: list[list[int]] = []
    failed = 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        while len(answers) + failed < most and time.monotonic() < deadline_s:
            time.sleep(pause if answers else 0)
            try:
                answers.append(client.request())
            except ServerError as error:
                if not client.has_answered:
                    raise InputError(f"{url}: {error}") from error
                failed += 1
                click.echo(f"stallscope: a request failed: {error}", err=True)
                time.sleep(_RETRY_S)
            else:
                if not as_json:
                    click.echo(_line(_summary(answers[-1:])))
    summary = _summary(answers)
    if as_json:
        click.echo(json.dumps({"requests": len(answers), "failed": failed, "recorded": recorded, **summary}))
    elif len(answers) > 1:
        click.echo(f"in all: {_line(summary)}")
    if not recorded:
        click.echo(f"stallscope: warning: no agent answers in {state_dir}, so nothing was recorded", err=True)
    raise SystemExit(1 if failed else 0)


def _summary(answers: list[list[int]]) -> dict[str, int | None]:
    firsts_ns = [waits_ns[0] for waits_ns in answers]
    gaps_ns = [wait_ns for waits_ns in answers for wait_ns in waits_ns[1:]]
    return {
        "tokens": len(firsts_ns) + len(gaps_ns),
        "first_token_ns": statistics.median_low(firsts_ns) if firsts_ns else None,
        "median_gap_ns": statistics.median_low(gaps_ns) if gaps_ns else None,
        "longest_gap_ns": max(gaps_ns, default=None),
    }


def _line(summary: dict[str, int | None]) -> str:
    tokens, *times_ns = summary.values()
    first, median, longest = ("-" if time_ns is None else f"{time_ns / 1e6:.0f} ms" for time_ns in times_ns)
    return f"{tokens} tokens, the first after {first}, then {median} each; longest gap {longest}"
