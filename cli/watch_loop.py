"""Collects, explains and tells, over and over."""

import json
import shutil
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from stallscope.analysis.arrays import SECOND
from stallscope.analysis.as_json import stall_as_json
from stallscope.analysis.as_text import stall_as_text
from stallscope.analysis.explanation import Explanation, explain
from stallscope.analysis.export import send_spans
from stallscope.analysis.live import News, Teller
from stallscope.analysis.recording import Recording
from stallscope.analysis.spans import NodeSpans, verdict_spans
from stallscope.core.control.collect import collect
from stallscope.core.errors import InputError
from stallscope.core.otel.settings import Endpoint
from stallscope.core.signals import Signal
from stallscope.core.text import printable
from stallscope.tracer.channel import ask

_PERIOD_S = 0.35
_NODE_PATIENCE_S = 0.6
_FIRST_PATIENCE_S = 20
_RENEW_S = 45  # the collected copy only grows, so it is begun anew
_MAX_UNSENT = 1000


def agent_status(state_dir: Path) -> dict[str, Any]:
    try:
        return ask(state_dir, {"request": "status"})
    except OSError as error:
        raise InputError(f"no agent answers in {state_dir}; `stallscope agent` starts one") from error


class Watcher:
    def __init__(self, state_dir: Path, endpoint: Endpoint | None, *, json_lines: bool) -> None:
        self._state_dir, self._endpoint, self._json_lines = state_dir, endpoint, json_lines
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._teller: Teller | None = None
        self._explanation: Explanation | None = None
        self._unsent: deque[NodeSpans] = deque(maxlen=_MAX_UNSENT)
        self._sending: Future[None] | None = None
        self._trouble = ""

    def run(self) -> None:
        shows_nodes = self._console.is_terminal and not self._json_lines
        live = Live(
            console=self._console if shows_nodes else Console(quiet=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        with tempfile.TemporaryDirectory(prefix="stallscope-") as scratch, ThreadPoolExecutor(1) as sender, live:
            folder, renewed_s = Path(scratch, "recording"), -float("inf")
            while True:
                began_s = time.monotonic()
                try:
                    status = agent_status(self._state_dir)
                    # A node that is away could not be collected again, and its records are the ones that matter.
                    whole = all(peer["state"] == "ready" for peer in status["peers"]) and not self._waiting
                    if renew := began_s - renewed_s > _RENEW_S * (1 if whole else 20):
                        shutil.rmtree(folder, ignore_errors=True)
                        renewed_s = began_s
                    self._round(folder, status, renew)
                    live.update(self._nodes(status), refresh=True)
                    self._complain("")
                except InputError as error:
                    self._complain(str(error))
                if self._unsent and (self._sending is None or self._sending.done()):
                    self._sending = sender.submit(self._send)
                time.sleep(max(_PERIOD_S - (time.monotonic() - began_s), _PERIOD_S / 3))

    @property
    def _waiting(self) -> bool:
        return self._teller is not None and self._teller.waiting

    def _round(self, folder: Path, status: dict[str, Any], renewed: bool) -> None:
        # An agent without peers keeps the wall clock's time.
        now_ns = status["clock"]["cluster_unix_ns"] if "clock" in status else time.time_ns()
        if self._teller is None:
            self._teller = Teller(now_ns)
            print(f"Watching the cluster from {printable(status['node'])}.", file=sys.stderr, flush=True)
        reach_ns = self._teller.reach_ns(now_ns)
        before = _job_bytes(folder)
        collect(
            self._state_dir, folder, reach_ns / SECOND, timeout_s=_FIRST_PATIENCE_S if renewed else _NODE_PATIENCE_S
        )
        # While no job runs, there is nothing to explain.
        if _job_bytes(folder) != before or self._waiting or renewed:
            self._explanation = explain([folder])
            for news in self._teller.news(self._explanation, now_ns):
                self._tell(news, self._explanation.recording)

    def _tell(self, news: News, recording: Recording) -> None:
        stall = replace(news.stall, ongoing=not news.over)
        if self._json_lines:
            print(json.dumps(stall_as_json(stall)), flush=True)
        else:
            self._console.print(stall_as_text(stall) + "\n")
        if self._endpoint:
            self._unsent.extend(verdict_spans([stall], recording))

    def _send(self) -> None:
        assert self._endpoint
        while self._unsent:
            try:
                send_spans(self._endpoint, [self._unsent[0]])
            except InputError as error:
                print(f"stallscope: {printable(str(error))}; {len(self._unsent)} verdicts wait", file=sys.stderr)
                return
            self._unsent.popleft()

    def _complain(self, trouble: str) -> None:
        if trouble and trouble != self._trouble:
            print(f"stallscope: {printable(trouble)}", file=sys.stderr, flush=True)
        self._trouble = trouble

    def _nodes(self, status: dict[str, Any]) -> Table:
        table = Table("node", "state", "ranks", "CPU", box=None, header_style="dim")
        states = {status["node"]: "here"} | {peer["name"] or peer["address"]: peer["state"] for peer in status["peers"]}
        runs = self._explanation.runs if self._explanation else []
        ranks = [rank for run in runs for rank in run.job.ranks if rank.source and rank.source.exit_ns is None]
        for name, state in states.items():
            node = self._explanation.recording.nodes.get(name) if self._explanation else None
            clocks_hz = [series.value[-1] for series in node.signal(Signal.CPU_FREQUENCY).values()] if node else []
            numbers = " ".join(str("*" if rank.number is None else rank.number) for rank in ranks if rank.node is node)
            cells = name, state, numbers, f"{max(clocks_hz) / 1e9:.1f} GHz" if clocks_hz else ""
            table.add_row(*(Text(printable(cell)) for cell in cells))
        return table


def _job_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*/job-*"))
