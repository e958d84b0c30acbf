"""Two real agents, of which attic has opted in. Requests go through office's agent."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import grpc
import pytest
from click.testing import CliRunner

from stallscope.cli.policy import command
from stallscope.core.control import control_pb2 as api
from stallscope.core.control.advice import Advisor
from stallscope.core.control.connect import local_control, remote_channel
from stallscope.core.control.control_pb2_grpc import ControlStub
from stallscope.core.control.credentials import create_key_file
from stallscope.core.control.power import Change, NodePolicy, Operation, PowerClient, Refused
from stallscope.core.control.states import PASS_NAME
from stallscope.core.signals import Signal
from support import stallscope, wait_for
from support.peers import LoopbackCluster, states
from support.power import AWAKE, CEILING, EEE, FLOOR, GPU_LEVEL, WIFI, Power, StandInMachine
from support.simulation import Cluster, during

CAP = Change(Operation.CPU_CAP, 0.5)
FULL_SPEED = {FLOOR, GPU_LEVEL, WIFI, AWAKE}
_JOB = """
import sys, time
from stallscope import tracer
tracer.connect(sys.argv[1])
with tracer.request("open for good, as a server that waits in a receive"):
    for _ in sys.stdin:
        with tracer.step(1):
            pass
"""
_SCHEDULER = """
import sys, time
from stallscope.core.control.advice import Advisor
with Advisor(sys.argv[1]).hold("attic", "a merge"):
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("holds")
    with pytest.MonkeyPatch.context() as patch, LoopbackCluster(folder) as cluster:
        patch.setenv("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/nonexistent")
        machine, other = StandInMachine(folder / "attic-sys"), StandInMachine(folder / "office-sys")

        def start_attic():
            pair.attic = cluster.start("attic", "office", flags=["--sysfs", machine.root])
            wait_for(lambda: states(pair.attic).get("office") == states(pair.office).get("attic") == "ready")

        pair = SimpleNamespace(cluster=cluster, machine=machine, other=other, start_attic=start_attic)
        pair.office = cluster.start("office", flags=["--sysfs", other.root])
        pair.power = cluster.enter_context(Power(folder / "attic", machine.root, "holds", "experiments"))
        start_attic()
        pair.client = cluster.enter_context(PowerClient(pair.office.state_dir))
        yield pair


@pytest.fixture
def machine(pair):
    yield pair.machine
    pair.client.apply("attic", None)
    wait_for(lambda: not pair.machine.changed())


def becomes(machine, names):
    wait_for(lambda: machine.changed().keys() == set(names))


def test_a_timed_change_on_a_peer_ends_by_itself_and_is_dated_in_cluster_time(pair, machine):
    report = pair.client.describe("attic")
    assert (report.abilities[Operation.CPU_CAP].devices, report.memory_bytes["card0"]) == (("policy0",), 8 << 30)
    before_ns = time.time_ns()
    lease = pair.client.wait(pair.client.begin("attic", CAP, 0.1), 60)
    assert before_ns - 1e8 < lease.began_ns <= lease.applied_ns < lease.ended_ns < time.time_ns() + 1e8
    lease = pair.client.begin("attic", CAP, 600)
    assert machine.changed() == {CEILING: "2000000"}
    assert (pair.client.end(lease).state, pair.client.describe("attic").settings) == ("ended", report.settings)


def test_a_node_that_has_not_opted_in_changes_nothing(pair):
    assert all("not opted in" in each.refusal for each in pair.client.describe("office").abilities.values())
    with pytest.raises(Refused, match="not opted in"):
        pair.client.begin("office", CAP, 600)
    with pytest.raises(Refused, match="not opted in"):
        pair.client.apply("office", NodePolicy((Change(Operation.CPU_FLOOR),)))
    with Advisor(pair.office.state_dir) as advisor, advisor.hold(None, "a merge") as hold:
        assert not hold.wait(60)
        assert not advisor.wake("attic")
    assert pair.other.changed() == {}


def test_a_caller_without_the_key_changes_nothing(pair, machine, tmp_path):
    # What another user sees of the state folder: the socket, and not the pass.
    assert (pair.office.state_dir / PASS_NAME).stat().st_mode & 0o777 == 0o600
    (tmp_path / "control.sock").symlink_to(pair.office.state_dir / "control.sock")
    wrong = create_key_file(tmp_path / "wrong.key")
    for key_file in (None, tmp_path / "wrong.key"):
        with PowerClient(tmp_path, key_file) as client:
            assert client.describe("attic").node == "attic"
            for change in (lambda: client.begin("attic", CAP, 600), lambda: client.apply("attic", None)):
                with pytest.raises(Refused, match="key file"):
                    change()
    with Advisor(tmp_path) as advisor, advisor.hold("attic", "a merge") as hold:
        assert (hold.wait(60), "key file" in hold.refusals()["attic"]) == (False, True)
    request = api.PowerRequest(json=b'{"type": "Begin", "change": {"operation": "cpu_cap"}, "duration_s": 600}')
    with remote_channel(f"127.0.0.1:{pair.cluster.port('attic')}", wrong) as channel, pytest.raises(grpc.RpcError):
        ControlStub(channel).Power(request, timeout=60)
    assert machine.changed() == {}
    with PowerClient(tmp_path, pair.cluster.key_file) as client:
        assert client.end(client.begin("attic", CAP, 600)).state == "ended"


@pytest.mark.parametrize(
    "text",
    [
        b"nonsense",
        b'{"type": "Begin", "change": {"operation": "reboot"}, "duration_s": 1}',
        b'{"type": "Begin", "change": {"operation": "cpu_cap"}, "duration_s": 86400}',
        b'{"type": "Begin", "change": {"operation": "cpu_cap", "value": 7}, "duration_s": 1}',
        b'{"type": "Begin", "change": {"operation": "cpu_cap", "device": "../policy0"}, "duration_s": 1}',
        b'{"type": "Hold", "holder": "", "reason": "", "changes": [{"operation": "suspend"}], "ttl_s": 1}',
        b'{"type": "Apply", "policy": {"changes": [{"operation": "network_cut"}]}}',
    ],
)
def test_a_bad_request_is_refused(pair, text):
    metadata = (("stallscope-pass", pair.cluster.credentials.local_pass),)
    with local_control(pair.attic.state_dir) as agent, pytest.raises(grpc.RpcError) as refusal:
        agent.Power(api.PowerRequest(json=text), metadata=metadata)
    assert (refusal.value.code(), pair.machine.changed()) == (grpc.StatusCode.FAILED_PRECONDITION, {})


def test_a_policy_is_held_only_while_a_job_works(pair, machine):
    changes = tuple(map(Change, (Operation.CPU_FLOOR, Operation.EEE_OFF, Operation.STAY_AWAKE, Operation.WAKE_ON_LAN)))
    assert pair.client.apply("attic", NodePolicy(changes, linger_s=1)).policy.changes == changes[:3]
    assert machine.changed().keys() == {EEE}
    with subprocess.Popen([sys.executable, "-c", _JOB, pair.attic.state_dir], stdin=subprocess.PIPE, bufsize=0) as job:
        wait_for(lambda: job.stdin.write(b"\n") and machine.changed().keys() == {EEE, FLOOR, AWAKE})
        becomes(machine, {EEE, AWAKE})
        assert pair.attic.status()["active"]
        becomes(machine, {EEE})


def test_the_commands_add_to_a_policy_and_release_it(pair, machine, tmp_path):
    def policy(*arguments):
        result = CliRunner().invoke(
            command, [*map(str, arguments), "--state-dir", str(pair.office.state_dir), "--json"]
        )
        return result.exit_code, {node["name"]: node for node in json.loads(result.stdout)["nodes"]}

    status, nodes = policy("apply", "--hold", "EEE-off", "--hold", "stay_awake", "--linger", "2m")
    assert (status, nodes["office"]["ok"], nodes["attic"]["linger_s"]) == (1, False, 120)
    # What bounces a link is changed only once the node is idle.
    wait_for(lambda: machine[EEE] == "0")
    recorded = Cluster()
    recorded[2].slowdowns.append((2, 3, 4))
    recorded[2].signals[Signal.CPU_FREQUENCY, "policy0"] = during(2, 3, 1e9, 3.9e9)
    status, nodes = policy("apply", recorded.run(5).write(tmp_path))
    assert (status, nodes["attic"]["policy"], nodes["office"]["policy"]) == (
        0,
        ["eee_off", "stay_awake", "cpu_floor"],
        [],
    )
    assert policy("show", tmp_path)[1]["attic"]["applied"] == nodes["attic"]["policy"]
    assert (policy("release")[0], machine.changed()) == (0, {})


def test_holds_add_up_and_end_with_the_last_even_if_that_is_killed(pair, machine):
    with subprocess.Popen([sys.executable, "-c", _SCHEDULER, pair.office.state_dir]) as scheduler:
        try:
            becomes(machine, FULL_SPEED)
            governor = [Change(Operation.CPU_GOVERNOR), Change(Operation.CPU_FLOOR)]
            with (
                Advisor(pair.attic.state_dir) as advisor,
                advisor.hold(["attic", "shed"], "a request", governor) as hold,
            ):
                wait_for(lambda: len(machine.changed()) == 5 and "not a peer" in hold.refusals()["shed"])
            becomes(machine, FULL_SPEED)
        finally:
            scheduler.kill()
    becomes(machine, ())


def test_a_killed_agents_holds_and_changes_lapse_and_its_policy_returns_with_it(pair, machine):
    pair.client.apply("attic", NodePolicy((Change(Operation.CPU_GOVERNOR),)))
    with Advisor(pair.office.state_dir) as advisor, advisor.hold("attic", "a merge"):
        wait_for(lambda: len(machine.changed()) == 5)
        pair.client.begin("attic", CAP, 2)
        pair.attic.process.kill()
        becomes(machine, ())
        pair.start_attic()
        wait_for(lambda: len(machine.changed()) == 5)


@pytest.mark.parametrize("way_back", ["its guard", "ExecStopPost", "a restart", "SIGTERM"])
def test_everything_returns_when_the_privileged_part_ends(pair, machine, way_back):
    leases = [
        pair.client.begin("attic", change, 600)
        for change in (CAP, Change(Operation.CPU_CAP), Change(Operation.GPU_CAP))
    ]
    assert machine.changed() == {CEILING: "800000", GPU_LEVEL: "low"}
    if way_back == "SIGTERM":
        assert (pair.power.stop(), machine.changed()) == (0, {})
    else:
        pair.power.kill(guard_too=way_back != "its guard")
    if way_back == "ExecStopPost":
        assert machine.changed()
        stallscope("power", "--restore", "--power-dir", pair.power.folder).check_returncode()
    if way_back != "a restart":
        becomes(machine, ())
    pair.power.start()
    assert (machine.changed(), pair.client.wait(leases[0], 60).state) == ({}, "failed")


def test_without_an_agent_a_hold_does_nothing_and_loads_no_grpc(tmp_path):
    script = f"""
import sys
from stallscope.core.control.advice import Advisor
with Advisor({str(tmp_path)!r}) as advisor, advisor.hold(["attic"], "a merge") as hold:
    print(hold.wait(60), hold.refusals(), advisor.wake("attic"), "grpc" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said == "False {'attic': 'no agent runs here'} False False\n"
