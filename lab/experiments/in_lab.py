"""The lab as a site: a server over three emulated nodes, and a replica on a fourth."""

import contextlib
import random
import time
import uuid
from collections.abc import Iterator, Sequence

from stallscope.core.errors import InputError

from .. import faults
from ..cluster import NAMES, Cluster
from ..hardware import Machine
from ..node import Node
from ..server.launch import Server
from ..server.spec import WAYS, Retried
from ..workloads.spec import Order, Workload
from .experiment import Experiment
from .load import Load, Target, boot_ns
from .runner import warm_up
from .trials import Counts, Parallelism, Series, Trial, draw

_NEEDS_LINKS = "link-power-save"
_EMULATED = (
    "The transitions were emulated: a lower clock by spinning, link power save by a relay, a sleep by stopping every "
    "process of the node, and a power cut by killing them. The model is tiny, and its compute and its reloading are "
    "padded to a larger one's. The traffic, the time-outs, the rebuilding, the agents and the analysis were real."
)
_ON_LOOPBACK = (
    "Namespaces are not allowed here ({why}), so the nodes shared loopback and one clock. "
    f"Left out: {_NEEDS_LINKS}, and the link's drop in a sleep or a power cut."
)

# The first has the front, and must outlast every trial.
_MACHINES = (Machine(), Machine(network="cable_with_eee"), Machine(network="wifi"), Machine())
_WIRED, _WIRELESS = _WORKERS = NAMES[1:3]
_STOPPED_S = 1.0  # longer than the server's deadline
_KINDS = {
    "frequency": [Trial("cpu-clock", node, 1.2) for node in _WORKERS],
    "link-power-save": [Trial("wifi", _WIRELESS, 1.2), Trial("eee", _WIRED, 4.0), Trial("renegotiation", _WIRED, 0.5)],
    **{
        transition: [Trial(change, _WORKERS[turn % 2], _STOPPED_S, WAYS[turn % 3]) for turn in range(6)]
        for transition, change in (("suspend", "sleep"), ("node-loss", "power-off"))
    },
}
_SHAMS = [
    Trial(change, _WORKERS[turn % 2], 0.6)
    for turn, change in enumerate(("nothing", "clock-and-gc", "link-and-stop") * 2)
]
# Either kind keeps under one core, so that the ranks do not slow each other.
_PACE_S = {"tensor": 0.012, "pipeline": 0.006}
_TOKEN_S = 0.016
_MAX_TOKENS = 12
_START_S, _TRIAL_S = 10, 4.5  # on two cores; a trial with its share of the shams


def run_in_lab(experiment: Experiment, transitions: Sequence[str], kinds: Sequence[Parallelism], count: int) -> None:
    order = random.Random(experiment.seed)
    experiment.notes.append(_EMULATED)
    with_replica = count >= len(WAYS) and any(trial.late_peer for each in transitions for trial in _KINDS[each])
    minutes = round(len(kinds) * (_START_S + len(transitions) * count * _TRIAL_S) / 60)
    experiment.say(f"It takes about {max(minutes, 1)} min, and less with --trials. Ctrl-C reports the trials so far.")
    for parallelism in kinds:
        with Cluster(experiment.folder(parallelism), _MACHINES[: 3 + with_replica]) as cluster:
            if cluster.not_isolated:
                transitions = [transition for transition in transitions if transition != _NEEDS_LINKS]
                experiment.notes.append(_ON_LOOPBACK.format(why=cluster.not_isolated))
                if not transitions:
                    raise InputError(f"{_NEEDS_LINKS} needs namespaces, which are not allowed: {cluster.not_isolated}")
            trials = draw([_KINDS[transition] for transition in transitions], _SHAMS, count, order)
            experiment.say(f"Starting a server with {parallelism} parallelism on {', '.join(NAMES[:3])}")
            experiment.run(Lab(cluster, parallelism), trials, cluster.out)
        if experiment.stopped:
            return


class Lab:
    """A context manager, within the cluster's."""

    baseline_s, patience_s = 0.6, 60.0

    def __init__(self, cluster: Cluster, parallelism: Parallelism) -> None:
        self._cluster, home = cluster, cluster.nodes[0]
        self.boot_offset_ns = home.boot_offset_s * 1_000_000_000
        boot_id = home.run("cat", "/proc/sys/kernel/random/boot_id").strip()
        self.series = Series(parallelism=parallelism, emulated=True, in_lab=True, home=home.name, home_boot_id=boot_id)
        self._workload = Workload(parallelism=parallelism, token_s=_TOKEN_S, pace_s=_PACE_S[parallelism], timeout_s=10)
        self._undo = contextlib.ExitStack()
        self._events_before = 0

    def __enter__(self) -> "Lab":
        cluster = self._cluster
        if (wired := self._node(_WIRED)).links:
            wired.sysfs.write(f"{wired.link.folder}/eee_active", 0)
        cluster.start_agents()
        self.server = Server(cluster.nodes[:3], self._workload, *cluster.nodes[3:])
        with contextlib.ExitStack() as stack:
            target = Target(self.server.url, _MAX_TOKENS, "tiny")
            self.load = stack.enter_context(Load(target, cluster.switch.command, cluster.switch.environment))
            self.load.wait_until(lambda: self.server.check() and self.load.tokens, 3 * self.patience_s)
            warm_up(self.load, self.patience_s)
            stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cluster.stop_agents()
        self.load.__exit__()

    @contextlib.contextmanager
    def prepared(self, trial: Trial) -> Iterator[None]:
        for node in self._cluster.nodes:
            if node.agent and node.agent.poll() is not None:
                raise node.failure("agent", "the agent ended")
        self.server.meet_late_peers(next((way for way in WAYS if way == trial.late_peer), "wait"))
        with self._undo:
            yield

    def cause(self, trial: Trial) -> int:
        self._events_before = len(self.server.events)
        with contextlib.ExitStack() as during:
            self._begin(trial, self._node(trial.node), during)
            start_ns = boot_ns()
            time.sleep(trial.seconds)
            return boot_ns() - start_ns

    def mend(self, trial: Trial) -> Counts:
        if trial.change == "power-off":
            self.server.restart(NAMES.index(trial.node))
            self._cluster.start_agents()
        if trial.late_peer:
            self.server.wait_until_whole()
        retries = [event for event in self.server.events[self._events_before :] if isinstance(event, Retried)]
        return Counts(timeouts=sum(retry.timed_out for retry in retries), retries=len(retries))

    def _begin(self, trial: Trial, node: Node, during: contextlib.ExitStack) -> None:
        machine, rank = node.hardware.machine, NAMES.index(node.name)
        match trial.change:
            case "cpu-clock":
                during.enter_context(faults.clock_drop(node, machine.cpu_max_hz / machine.cpu_min_hz, by_limit=True))
            case "wifi":
                during.enter_context(faults.link_power_save(node))
            case "eee":
                during.enter_context(node.sysfs.holding(f"{node.link.folder}/eee_active", 1))
                # Under tensor parallelism, TCP repairs a smaller loss at no cost.
                during.enter_context(faults.link_power_save(node, loss=0.3))
            case "renegotiation":
                during.enter_context(faults.renegotiation(node, 100))
                self._undo.callback(node.link.unshape)
                self._undo.callback(node.sysfs.write, f"{node.link.folder}/speed", 1000)
            case "sleep":
                during.enter_context(faults.suspend(node))
            case "power-off":
                during.enter_context(_powered_off(node))
            case "clock-and-gc":
                during.enter_context(faults.clock_drop(node, 1.05, by_limit=True))
                self.server.order(rank, Order("collect_once", trial.seconds))
            case "link-and-stop":
                if node.links:
                    mode = "wifi_power_save" if machine.network == "wifi" else "eee_active"
                    during.enter_context(node.sysfs.holding(f"{node.link.folder}/{mode}", 1))
                during.enter_context(faults.stopped([self.server.processes[rank].pid]))

    def _node(self, name: str) -> Node:
        return self._cluster.nodes[NAMES.index(name)]


@contextlib.contextmanager
def _powered_off(node: Node) -> Iterator[None]:
    if not node.links:
        # On loopback, the end of a process closes its connections, which would tell its peers at once.
        with faults.paused(node):
            yield
            node.power_off()
        return
    faults.node_lost(node)
    yield
    node.sysfs.root.with_name("boot_id").write_text(f"{uuid.uuid4()}\n")
    node.link.set_carrier(True)
