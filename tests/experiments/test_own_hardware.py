"""The path for the user's own servers, against a traced server whose worker has an emulated GPU and EEE."""

import contextlib
import json
import subprocess
import threading
import time
from pathlib import Path

from stallscope.core.control.power import PowerClient
from stallscope.lab import faults
from stallscope.lab.hardware import Machine
from stallscope.lab.node import STALLSCOPE
from stallscope.lab.server.launch import Server
from stallscope.lab.workloads.spec import Workload
from support import wait_for
from support.lab import isolated_cluster

FILE = """
model = "tiny"
max_tokens = 8
changes = ["gpu-clock", "eee"]
trials = 1
seconds = 1
baseline_seconds = 0.3
health_check = "true"
restart = "false"
"""


@contextlib.contextmanager
def bouncing_adapter(node):
    """Like most, it loses its carrier whenever EEE is switched. Gives the modes that it has had."""
    path, over = f"{node.link.folder}/eee_active", threading.Event()
    modes = [node.sysfs.read(path)]

    def follow():
        while not over.wait(0.01):
            if (mode := node.sysfs.read(path)) != modes[-1]:
                with faults.link_down(node):
                    modes.append(mode)
                    time.sleep(0.4)

    (thread := threading.Thread(target=follow)).start()
    try:
        yield modes
    finally:
        over.set()
        thread.join()


def test_a_gpu_cap_and_eee_are_found_and_put_back(tmp_path):
    machines = [Machine(gpu=True), Machine(gpu=True, network="cable_with_eee")]
    with isolated_cluster(tmp_path / "cluster", machines) as cluster:
        office, garage = cluster.nodes
        cluster.start_power("holds", "experiments", nodes=[garage])
        cluster.start_agents()
        server = Server(cluster.nodes, Workload(device="gpu", token_s=0.016, pace_s=0.006))
        sockets, port = Path(f"/proc/{server.processes[0].pid}/net/tcp"), server.settings.front[1]
        wait_for(lambda: server.check() and f":{port:04X} 00000000:0000 0A" in sockets.read_text())
        (tmp_path / "e.toml").write_text(f'url = "{server.url}"{FILE}')
        command = [*STALLSCOPE, "experiment", tmp_path / "e.toml", "-o", tmp_path / "out", "--yes", "--json"]
        with PowerClient(garage.state_dir) as power, bouncing_adapter(garage) as modes:
            before = power.describe("garage").settings
            output, said = office.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE).communicate()
            assert power.describe("garage").settings == before
    assert output, said
    report = json.loads(output)
    assert modes == ["1", "0", "1", "0", "1"]  # off for all four trials, but on within its own
    found = {trial["change"]: (trial["found"]["node"], trial["found"]["cause"]) for trial in report["trials"]}
    assert found == {"gpu-clock": ("garage", "gpu_clock"), "eee": ("garage", "link_renegotiation")}, report
    # A busy machine adds stalls of its own, which may rightly spoil a trial.
    for trial in report["trials"]:
        assert trial["passed"] or trial["reason"].startswith(("the pause began", "found mostly")), trial
    assert [sham["passed"] for sham in report["shams"]] == [False, False]
