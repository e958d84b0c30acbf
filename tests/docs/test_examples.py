"""Follows the pages on one machine. Only host names, ports, lengths of time and the root folder are replaced."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support import BIN, wait_for
from support.agents import free_port, running_agent
from support.engines import toy_engine
from support.manual import PAGES, Page
from support.otlp import Receiver
from support.peers import in_sync
from support.tracing import JOBS


def shell(home, line, state="state", **variables):
    """Gives the standard output of a line, which must succeed."""
    environment = os.environ | variables | {"HOME": str(home), "STALLSCOPE_STATE_DIR": str(home / state)}
    environment |= {"PATH": f"{BIN}:{os.defpath}", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(["bash", "-c", line], cwd=home, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{line}\n{done.stderr[-4000:]}"
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """After the README's job, whose recording goes by the names that other pages give theirs."""
    home = tmp_path_factory.mktemp("home")
    (home / "script.py").symlink_to(JOBS / "pause.py")
    (line,) = Page("README.md").lines("stallscope run")
    shell(home, line.text, PET_MASTER_PORT=str(free_port()))
    (home / "recording").symlink_to("state")
    return home


def test_the_readmes_two_commands_find_a_pause(home):
    (line,) = Page("README.md").lines("stallscope explain")
    assert re.search(r"lost at .* \(rank 1\)", shell(home, line.text))
    assert "<html" in (home / "stalls.html").read_text()


def test_explain_and_export(home):
    told = [shell(home, line.text) for line in Page("verdicts.md").lines("stallscope explain")]
    (whole,) = [json.loads(text) for text in told if text.startswith("{")]
    keys = {*whole, *whole["stalls"][0], *whole["summary"][0]}
    assert keys - set(Page("reference.md").quoted()) == set()
    with Receiver() as jaeger:
        for line in Page("opentelemetry.md").lines("stallscope export"):
            shell(home, re.sub(r"http://\S+", jaeger.url, line.text))
    assert jaeger.named("stall")
    assert '"stall"' in (home / "run.jsonl").read_text()
    assert json.loads((home / "run.json").read_text())["traceEvents"]


def test_every_python_example_runs(home):
    folders = []
    for page in PAGES:
        for index, block in enumerate(page.blocks("python")):
            folder = home / f"{page}-{index}"
            (folder / "stallscope-demo").mkdir(parents=True)
            (folder / "stallscope-demo/nodes").symlink_to(home / "state")
            (folder / "example.py").write_text(block)
            ranks = re.search(r"--nproc-per-node (\d+) example.py", page.text) if "process_group" in block else None
            folders.append(f"{folder}={ranks[1] if ranks else 1}")
    assert len(folders) >= 9
    assert "torch.Size([4])" in shell(
        home, shlex.join([sys.executable, str(Path(__file__).with_name("run_forked.py")), *folders])
    )


def test_setting_up_a_cluster(tmp_path):
    for line in Page("cluster.md").lines("--key-file"):
        shell(tmp_path, re.sub(r"sudo (stallscope service install)", r"\1 --root .", line.text))
    assert tomllib.loads((tmp_path / "etc/stallscope/agent.toml").read_text())["peer"] == ["attic"]


def test_llama_cpps_steps_with_a_small_engine_in_its_place(tmp_path):
    page = Page("llama-cpp.md")
    addresses = {line.host: f"127.0.0.1:{free_port()}" for line in page.lines("stallscope agent")}
    shell(tmp_path, page.lines("stallscope init")[0].text)
    with contextlib.ExitStack() as stack:
        _, ports = stack.enter_context(toy_engine(size=len(addresses)))
        agents = []
        for host, text in page.lines("stallscope agent"):
            text = re.sub("|".join(addresses), lambda name: addresses[name[0]], text.replace(":7471", host))
            flags = ["--node", host, *text.replace("~", str(tmp_path)).split()[2:]]
            agents.append(stack.enter_context(running_agent(tmp_path / host, *flags)))
        wait_for(lambda: in_sync(*agents))
        for host, text in [line for word in ("attach", "probe", "explain") for line in page.lines(f"scope {word}")]:
            text = re.sub("8080|50052", str(ports[list(addresses).index(host)]), text)
            told = shell(tmp_path, text.replace("--seconds 60", "--seconds 2"), host)
        kept = [shell(tmp_path, line.text, "office") for line in Page("cluster.md").lines("recording/")]
    for text in (told, kept[-1]):
        assert "was followed from outside" in text
        assert "in 3 ranks on 3 nodes" in text
