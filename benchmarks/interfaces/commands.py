"""The commands, as whole processes."""

import contextlib
import random
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from stallscope.cli.main import COMMANDS
from stallscope.lab.cluster import Cluster, free_port
from stallscope.lab.engines.serving import toy_program
from stallscope.tracer.channel import agent_listens

from .timing import STALLSCOPE, command, show, until_s

_LOAD = "import sys, stallscope.analysis as a; t = a.load(sys.argv[1]); t.stalls"
_OPENAI = """
import sys, openai
client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none")
for _ in range(5):
    messages = [{"role": "user", "content": "Hello"}]
    for _ in client.chat.completions.create(model="toy", messages=messages, max_tokens=int(sys.argv[2]), stream=True):
        pass
"""


def quick_ones(scratch: Path) -> None:
    state, key = scratch / "state", scratch / "key"
    command("python -c pass", "-c", "pass", program=sys.executable)
    command("--help", "--help")
    for name in COMMANDS:
        command(f"{name} --help", name, "--help")
    command("init", "init", "--key-file", key, before=lambda: key.unlink(missing_ok=True))
    command("doctor", "doctor")
    command("service install --root", "service", "install", "--root", _empty(scratch / "root"), "--key-file", key)
    with _running(STALLSCOPE, "agent", "--state-dir", state):
        show("agent, until it listens", until_s(lambda: agent_listens(str(state))))
        command("status", "status", "--state-dir", state)
        command("run -- python -c pass", "run", "--state-dir", state, "--", sys.executable, "-c", "pass")
        _beside_an_engine(state)


def _beside_an_engine(state: Path) -> None:
    port, gateway_port = free_port(), free_port()
    url = f"http://127.0.0.1:{port}"
    with _running(*toy_program("--compute-ms", 0)(0, [("127.0.0.1", port)])):
        until_s(lambda: _listens(port))
        command("attach --port", "attach", "--port", port, "--state-dir", state)
        for tokens in (10, 2000):
            command(f"probe, 5 x {tokens} tokens", "probe", url, "--max-tokens", tokens, "--state-dir", state)
            command("  the openai client", "-c", _OPENAI, url, tokens, program=sys.executable)
        flags = "--replica", url, "--listen", gateway_port, "--state-dir", state, "--memory", state / "memory.json"
        with _running(STALLSCOPE, "gateway", *flags):
            show("gateway, until it listens", until_s(lambda: _listens(gateway_port)))


def on_a_run(run: Path, scratch: Path) -> None:
    """Three agents start on a copy of the run's spools."""
    out, page = scratch / "recording", scratch / "page.html"
    since = f"{time.time() - (run / 'logs').stat().st_mtime + 60:.0f}s"
    shutil.copytree(run / "nodes", _empty(scratch / "cluster") / "nodes", ignore=shutil.ignore_patterns("*.sock"))
    with Cluster(scratch / "cluster", 3) as cluster:
        cluster.start_agents()
        live = "--since", since, "--state-dir", cluster.nodes[0].state_dir
        command("collect", "collect", *live, "-o", out, before=lambda: _empty(out))
        command("explain, collecting first", "explain", *live)
    command("explain", "explain", out)
    command("explain --json", "explain", "--json", out)
    command("explain --html", "explain", "--html", page, out)
    command("policy show", "policy", "show", out)
    command("export", "export", out, "-o", "/dev/null")
    command("export --all-operations", "export", out, "--all-operations", "-o", "/dev/null")
    command("export --format perfetto", "export", out, "--format", "perfetto", "-o", "/dev/null")
    command("load().stalls", "-c", _LOAD, out, program=sys.executable)
    command(
        "load(), with .operations and .signals", "-c", f"{_LOAD}, t.operations, t.signals", out, program=sys.executable
    )
    sizes = subprocess.check_output([sys.executable, "-c", f"{_LOAD}; print(t.ranks.ops.sum(), len(t.stalls))", out])
    operations, stalls = map(int, sizes.split())
    recording_mb, page_mb = sum(file.stat().st_size for file in out.rglob("*.seg")) / 1e6, page.stat().st_size / 1e6
    print(f"{operations:,} operations and {stalls} stalls, in {recording_mb:.1f} MB; a page of {page_mb:.1f} MB")


def schedulers(scratch: Path) -> None:
    chance, arrivals, config = random.Random(0), scratch / "arrivals.csv", scratch / "job.toml"
    for count in (5000, 50_000, 500_000):
        times_s = sorted(chance.gauss(burst_s, 5) for burst_s in range(60, count, 100) for _ in range(100))
        arrivals.write_text("timestamp\n" + "".join(f"{1.7e9 + time_s:.3f}\n" for time_s in times_s))
        command(f"calibrate, an estimate from {count:,} arrivals", "calibrate", "--arrivals", arrivals)
    command("python -c 'import torch'", "-c", "import torch", program=sys.executable)
    config.write_text('data = "input.txt"\nsteps = 1\n')
    for megabytes in (1, 100):
        (scratch / "input.txt").write_text(chance.randbytes(500_000).hex() * megabytes)
        command(f"train, one step, {megabytes} MB of text", "train", config, before=lambda: _empty(scratch / "job-run"))


@contextlib.contextmanager
def _running(*words: object) -> Iterator[None]:
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _empty(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder
