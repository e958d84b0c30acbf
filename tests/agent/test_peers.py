"""Real agents that find each other, keep one time, and tell their own silence from a peer's."""

import os
import select
import socket
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.agent.heartbeat import Condition, Heartbeat, Refused, Seal, Standing, TimeClaim
from stallscope.agent.peers_addresses import format_address, parse_address
from stallscope.core.clockmap import RawClock, build_clock_maps
from stallscope.core.control.credentials import create_key_file
from stallscope.core.errors import InputError
from stallscope.core.records import EXCHANGE, WALL, Incident
from support import stallscope, wait_for
from support.agents import running_agent
from support.peers import LoopbackCluster, frozen, in_sync, states, true_ns

SKEWS = {
    "a": {"boot_offset_s": 500, "wall_offset_s": 3600, "drift": 100e-6},
    "b": {"boot_offset_s": 9000, "wall_offset_s": -86400, "drift": -50e-6},
    "c": {"boot_offset_s": 0, "wall_offset_s": 0},
}
MILLISECOND_NS = 1_000_000


@pytest.fixture
def cluster(tmp_path):
    with LoopbackCluster(tmp_path) as cluster:
        yield cluster


def cluster_minus_true_ns(cluster, name, agent):
    clock, now_ns = agent.status()["clock"], true_ns()
    return clock["cluster_unix_ns"] + cluster.clocks[name].boot_at(now_ns) - clock["boot_ns"] - now_ns


def problems(agent):
    return "\n".join(agent.status()["problems"])


def test_a_chain_of_names_becomes_one_cluster_whose_time_outlives_its_reference(cluster):
    a = cluster.start("a", "a", skew=SKEWS["a"])
    b = cluster.start("b", f"localhost:{cluster.port('a')}", skew=SKEWS["b"])
    wait_for(lambda: in_sync(a, b))
    before_ns = cluster_minus_true_ns(cluster, "a", a)
    c = cluster.start("c", "b", skew=SKEWS["c"])
    wait_for(lambda: in_sync(a, b, c))
    agents = {"a": a, "b": b, "c": c}
    assert not problems(a)
    for name, agent in agents.items():  # the newcomer took their time, though its own wall clock is hours off
        assert cluster_minus_true_ns(cluster, name, agent) == pytest.approx(before_ns, abs=20 * MILLISECOND_NS)

    [reference] = [name for name, agent in agents.items() if agent.status()["clock"]["follows"] is None]
    agents.pop(reference).process.kill()
    wait_for(lambda: in_sync(*agents.values()))
    for name, agent in agents.items():
        assert states(agent)[reference] == "lost"
        assert cluster_minus_true_ns(cluster, name, agent) == pytest.approx(before_ns, abs=20 * MILLISECOND_NS)


def test_a_paused_reference_learns_of_its_pause_and_the_recording_puts_it_back(cluster):
    agents = {"a": cluster.start("a", skew=SKEWS["a"]), "b": cluster.start("b", "a", skew=SKEWS["b"])}
    wait_for(lambda: in_sync(*agents.values()))
    paused, other = sorted(agents, key=lambda name: agents[name].status()["clock"]["follows"] is not None)
    before_ns, started_ns = cluster_minus_true_ns(cluster, other, agents[other]), true_ns()
    with frozen(agents[paused]):
        time.sleep(0.05)
        paused_ns = true_ns()
        wait_for(lambda: states(agents[other])[paused] == "lost")
        cluster.clocks[paused].lose_time(paused_ns, lost_ns := true_ns() - paused_ns)
    [pause] = wait_for(lambda: agents[paused].incidents(Incident.VM_PAUSE))
    assert pause["value"] == pytest.approx(lost_ns, abs=MILLISECOND_NS)
    wait_for(lambda: in_sync(*agents.values()))
    for name, agent in agents.items():
        assert cluster_minus_true_ns(cluster, name, agent) == pytest.approx(before_ns, abs=20 * MILLISECOND_NS)
    ended_ns = true_ns()

    clocks = {}
    for name, agent in agents.items():
        agent.stop()
        rows = [[tuple(row.values()) for row in agent.rows(layout)] for layout in (EXCHANGE, WALL)]
        clocks[name, cluster.clocks[name].boot_id] = RawClock(*rows)
    assert not agents[other].incidents(Incident.VM_PAUSE)
    maps = build_clock_maps(clocks)
    for at_ns in (started_ns, ended_ns):
        first_ns, second_ns = (maps[key].to_cluster_ns(cluster.clocks[key[0]].boot_at(at_ns)) for key in maps)
        assert abs(first_ns - second_ns) < MILLISECOND_NS
        assert first_ns - at_ns == pytest.approx(before_ns, abs=20 * MILLISECOND_NS)


def test_a_step_of_the_wall_clock_moves_nothing(cluster):
    agents = {"a": cluster.start("a", skew=SKEWS["a"]), "b": cluster.start("b", "a", skew=SKEWS["b"])}
    wait_for(lambda: in_sync(*agents.values()))
    before_ns = cluster_minus_true_ns(cluster, "a", agents["a"])
    cluster.clocks["a"].step_wall(-30)
    cluster.clocks["b"].step_wall(7)
    wait_for(lambda: all(agent.incidents(Incident.WALL_STEP) for agent in agents.values()))
    wait_for(lambda: in_sync(*agents.values()))
    for name, agent in agents.items():
        assert cluster_minus_true_ns(cluster, name, agent) == pytest.approx(before_ns, abs=20 * MILLISECOND_NS)
        assert not agent.incidents(Incident.VM_PAUSE)


def test_only_the_node_that_ran_reports_a_silence(cluster):
    a, b = cluster.start("a"), cluster.start("b", "a")
    wait_for(lambda: in_sync(a, b))
    with frozen(b):
        since_ns = true_ns()
        wait_for(lambda: states(a)["b"] == "lost")
        time.sleep(0.5)
        until_ns = true_ns()

    def gaps(agent):
        middle_ns = (since_ns + until_ns) // 2
        return [gap for gap in agent.incidents(Incident.PEER_GAP) if gap["boot_ns"] < middle_ns < gap["end_boot_ns"]]

    [gap] = wait_for(lambda: gaps(a))
    assert (gap["subject"], gap["value"]) == ("b", 0)  # nothing was sent, so nothing was lost
    assert gap["end_boot_ns"] >= until_ns
    assert gap["boot_ns"] in [silent["boot_ns"] for silent in a.incidents(Incident.PEER_SILENT)]
    b.stop()
    assert not gaps(b)
    assert [leaving["subject"] for leaving in wait_for(lambda: a.incidents(Incident.PEER_LEAVING))] == ["b"]


def test_a_restarted_agent_is_let_in_again_by_a_peer_that_never_named_it(cluster):
    a, b = cluster.start("a"), cluster.start("b", "a")
    wait_for(lambda: in_sync(a, b))
    a.process.kill()
    a.process.wait()
    a = cluster.start("a")
    wait_for(lambda: in_sync(a, b))
    assert not problems(a) + problems(b)


def test_ipv6_and_a_name_that_does_not_resolve(cluster):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    # The C library refuses this name without asking a server.
    a = cluster.start("a", "bad!name:7471", host="[::]")
    b = cluster.start("b", "a", host="[::1]")
    c = cluster.start("c", "a")
    wait_for(lambda: {"b": "ready", "c": "ready"}.items() <= states(a).items())
    assert states(b)["a"] == states(c)["a"] == "ready"
    wait_for(lambda: "bad!name:7471 has not been heard: its name does not resolve" in problems(a))
    assert (
        "Collected"
        in (collected := stallscope("collect", "--state-dir", a.state_dir, "-o", cluster.folder / "out")).stdout
    )
    assert "from a, b, c into" in collected.stdout
    assert "bad!name:7471 was not collected" in collected.stderr


def test_two_nodes_with_one_name_are_a_problem_on_all_three(cluster):
    a, b = cluster.start("a"), cluster.start("b", "a")
    wait_for(lambda: in_sync(a, b))
    twin = cluster.start("twin", "a", "b", node="b")
    for agent in (a, b, twin):
        wait_for(lambda agent=agent: "two nodes have the name 'b'" in problems(agent))


def test_a_wrong_key_is_named_and_lets_nobody_in(cluster):
    create_key_file(other_key := cluster.folder / "other.key")
    a, b = cluster.start("a"), cluster.start("b", "a", key_file=other_key)
    wait_for(lambda: "from 127.0.0.1 that was not made with this key" in problems(a))
    wait_for(lambda: "has not been heard" in problems(b))
    assert a.status()["peers"] == []
    collected = stallscope("collect", "--state-dir", b.state_dir, "-o", cluster.folder / "out")
    assert collected.returncode == 0
    assert "does it have the same key file?" in collected.stderr


class Tap(threading.Thread):
    """A UDP relay in front of an agent, which keeps what it passed on to it."""

    def __init__(self, port):
        super().__init__(daemon=True)
        self.socket, self.target, self.passed, self.running = socket.socket(type=socket.SOCK_DGRAM), port, [], True
        self.socket.bind(("127.0.0.1", 0))
        self.start()

    def run(self):
        client = None
        while self.running:
            if select.select([self.socket], [], [], 0.1)[0]:
                datagram, source = self.socket.recvfrom(2000)
                if source[1] != self.target:
                    client = source
                    self.send(datagram)
                    self.passed.append(datagram)
                elif client:
                    self.socket.sendto(datagram, client)

    def send(self, datagram):
        self.socket.sendto(datagram, ("127.0.0.1", self.target))


def test_replayed_and_malformed_datagrams_are_counted_and_revive_nobody(cluster):
    a, tap = cluster.start("a"), Tap(cluster.port("a"))
    b = cluster.start("b", format_address(tap.socket.getsockname()))
    wait_for(lambda: in_sync(a, b))
    b.process.kill()
    wait_for(lambda: states(a) == {"b": "lost"})
    tap.running = False
    tap.join()

    before = a.status()["refused_datagrams"]
    last = tap.passed[-1]
    for datagram in (*tap.passed, b"", os.urandom(1500), last[:10], last[:-1], last[:20] + b"\xff" + last[21:]):
        tap.send(datagram)
    added = {"replayed": len(tap.passed), "malformed": 3, "wrong_key": 2, "other_version": 0}
    wait_for(lambda: a.status()["refused_datagrams"] == {reason: before[reason] + added[reason] for reason in added})
    assert states(a) == {"b": "lost"}
    assert "replayed" in problems(a)
    assert "malformed" in problems(a)

    a.stop()
    a = cluster.start("a")  # which has seen none of them
    for datagram in tap.passed * 2:
        tap.send(datagram)
    wait_for(lambda: a.status()["refused_datagrams"]["replayed"] == len(tap.passed))
    assert states(a) == {}


def test_an_agent_without_a_key_opens_no_port_and_keeps_time(tmp_path):
    import psutil

    with running_agent(tmp_path / "state") as agent:
        assert psutil.Process(agent.process.pid).net_connections("inet") == []
    walls = agent.rows(WALL)
    assert len(walls) >= 2
    assert all(abs(row["cluster_unix_ns"] - row["wall_unix_ns"]) < 2 * MILLISECOND_NS for row in walls)


def test_a_port_in_use_is_one_clear_message(cluster):
    cluster.start("a")
    address = f"127.0.0.1:{cluster.port('a')}"
    refused = stallscope(
        "agent", "--state-dir", cluster.folder / "b", "--key-file", cluster.key_file, "--listen", address
    )
    assert (refused.returncode, refused.stderr) == (
        2,
        f"stallscope: cannot listen on {address}: Address already in use\n",
    )


@given(st.text(), st.data())
def test_a_heartbeat_comes_through_whole_or_not_at_all(name, data):
    seal, time_claim = Seal(b"k" * 32), TimeClaim(Standing(0, 1, 2), 0, 3, 4, 5, 0.0)
    heartbeat = Heartbeat(node=name, boot_id="b", session=1, id=2, condition=Condition(), time=time_claim)
    datagram = bytearray(seal.close(heartbeat))
    assert seal.open(bytes(datagram)) == heartbeat
    datagram[data.draw(st.integers(0, len(datagram) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(Refused):
        seal.open(bytes(datagram))


@given(st.ip_addresses().map(str) | st.sampled_from(["attic", "attic.local"]), st.integers(1, 65535))
def test_addresses_read_back(host, port):
    assert parse_address(format_address((host, port)), "--peer") == (host, port)


@pytest.mark.parametrize("text", ["attic", "attic:0", "attic:99999", "attic:x", "::1:80", "http://attic:80", "a..b:1"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(InputError, match="is not HOST:PORT"):
        parse_address(text, "--listen")
