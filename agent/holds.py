"""The part that holds the node's policy while a job works, and passes other requests on to the privileged part.

It changes nothing itself. It asks for short leases and keeps renewing them, so they lapse if the agent dies.
"""

import threading
import time
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from stallscope.core.control.power_messages import (
    KEPT,
    Ability,
    Apply,
    Begin,
    Change,
    Describe,
    Follow,
    Hold,
    Lease,
    NodePolicy,
    Operation,
    Report,
    Request,
    not_allowed,
)
from stallscope.core.errors import InputError

from .holds_wake import Waker
from .holds_work import Work
from .jobs import Jobs
from .node import FAST_PERIOD_S, Node
from .peers import Peers
from .power.wire import Order, Reclaim, send_order
from .probes.files import Files

_Answer = TypeVar("_Answer")
_POLICY_FILE, _FORMAT = "policy.json", 1
# A standing lease outlasts a restart of the agent, which therefore bounces no link.
_TTLS_S = {"job": 3.0, "standing": 9.0}
_WORKING_PERIOD_S, _IDLE_PERIOD_S = 0.25, 3.0
_DRAIN_S = 3.5  # of the 5 s that logind waits
_MAX_HOLDERS = 256


class _Saved(msgspec.Struct):
    format: int
    policy: NodePolicy


class Holds:
    def __init__(self, node: Node, jobs: Jobs, peers: Peers) -> None:
        self._node, self._work, self._waker = node, Work(node, jobs), Waker(node, peers)
        self._jobs, self._path = jobs, node.config.state_dir / _POLICY_FILE
        self._policy = self._load()
        self._holders: dict[str, tuple[Hold, int]] = {}  # and until when
        self._leases: dict[str, tuple[Order, Lease, int]] = {}  # what was asked, the answer, and when
        self._worked_ns: int | None = None
        self._trouble: str | None = None
        self._stopping = False
        self._lock = threading.Lock()
        node.before_sleep.append(self._let_drain)

    def start(self) -> None:
        threading.Thread(target=self._run, name="holds", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._lease("job", ())

    def status(self) -> dict[str, Any]:
        policy, leases = self._policy, [lease for _, lease, _ in self._leases.copy().values()]
        if not (policy or leases):
            return {}
        held = [operation for lease in leases for operation in lease.in_force]
        summary = [f"policy: {', '.join(map(str, policy.changes))}"] if policy else []
        summary += [f"holds {', '.join(held) or 'nothing'} now"]
        summary += dict.fromkeys(f"left out: {problem}" for lease in leases for problem in lease.problems)
        return {
            "power": {"policy": msgspec.to_builtins(policy), "held": held, "summary": summary},
            "problems": [f"the policy is not held: {self._trouble}"] if policy and self._trouble else [],
        }

    def answer(self, request: Request) -> Report | Lease | None:
        """Raises InputError for a refusal, and OSError if the privileged part may only be restarting."""
        match request:
            case Describe():
                return self._describe()
            case Apply():
                return self._apply(request.policy)
            case Hold():
                return self._hold(request)
            case Follow():
                return self._in_cluster_time(self._ask(request, Lease))
            case Begin():
                try:
                    return self._in_cluster_time(self._ask(request, Lease))
                except (FileNotFoundError, ConnectionRefusedError) as error:
                    raise InputError(not_allowed(request.change.operation)) from error
        self._waker.wake(request.node)
        return None

    def _run(self) -> None:
        while not self._stopping:
            with self._lock:
                self._sync()
            # A scheduler knows which nodes it needs, and wakes them itself. A client is no rank of the model.
            ranks = any(each.how != "client" for each in self._jobs.followed)
            self._waker.tick(may_wake=ranks and not self._holders)
            if "job" in self._leases:
                time.sleep(_WORKING_PERIOD_S)
            elif self._node.active.is_set():  # with a policy: the ranks rest, and new work must be seen at once
                time.sleep(FAST_PERIOD_S if self._policy else _IDLE_PERIOD_S / 3)
            else:
                self._node.active.wait(_IDLE_PERIOD_S / 3 if self._leases else _IDLE_PERIOD_S)

    def _sync(self) -> None:
        if self._stopping:
            return
        boot_ns, policy = self._node.clock.boot_ns(), self._policy or NodePolicy()
        self._holders = {name: entry for name, entry in self._holders.items() if boot_ns < entry[1]}
        # After a release in mid-job, the job's lease stays on with nothing in it, and keeps the link from bouncing.
        working = bool(self._holders) or (bool(self._policy or self._leases) and self._work.goes_on(boot_ns))
        if working:
            self._worked_ns = boot_ns
        lingers = self._worked_ns is not None and boot_ns <= self._worked_ns + policy.linger_s * 1e9
        standing = (*KEPT, Operation.STAY_AWAKE) if lingers else KEPT
        job = [change for change in policy.changes if change.operation not in standing] * working
        job += [change for hold, _ in self._holders.values() for change in hold.changes if change.operation not in KEPT]
        reason = "; ".join(dict.fromkeys(hold.reason for hold, _ in self._holders.values()))[:200]
        self._lease("job", tuple(sorted(set(job), key=str))[:256], reason or "a job is active", busy=working)
        self._lease("standing", tuple(change for change in policy.changes if change.operation in standing), "policy")
        armed = "standing" in self._leases and Operation.WAKE_ON_LAN in self._leases["standing"][1].in_force
        self._waker.advertise(armed)

    def _lease(self, name: str, changes: tuple[Change, ...], reason: str = "", *, busy: bool = False) -> None:
        ttl_s, boot_ns = _TTLS_S[name] if changes or busy else 0.0, self._node.clock.boot_ns()
        order, last = Order(Hold(name, reason, changes, ttl_s), self._via(), busy), self._leases.get(name)
        if (last[0] == order and boot_ns < last[2] + ttl_s * 1e9 / 4) if last else not ttl_s:
            return
        try:
            lease, self._trouble = send_order(self._node.config.power_folder, order, Lease), None
        except (OSError, InputError) as error:
            self._trouble = _why_silent(error)
            lease = Lease(name, reason, changes, "failed", problems=[self._trouble])
        if ttl_s:
            self._leases[name] = order, lease, boot_ns
        else:
            del self._leases[name]

    def _hold(self, request: Hold) -> Lease:
        with self._lock:
            if request.holder not in self._holders and len(self._holders) >= _MAX_HOLDERS:
                raise InputError(f"{_MAX_HOLDERS} programs hold this node already")
            self._holders[request.holder] = request, self._node.clock.boot_ns() + int(request.ttl_s * 1e9)
            self._sync()
            lease = Lease(request.holder, request.reason, request.changes, "ended", node=self._node.config.node)
            if request.ttl_s and "job" in self._leases:
                lease.in_force, lease.problems = self._leases["job"][1].in_force, self._leases["job"][1].problems
                lease.state = "held" if lease.in_force else "failed"
            return lease

    def _apply(self, policy: NodePolicy | None) -> Report:
        """Keeps what the node can do. The caller sees from the report what is left out, and why."""
        if policy:
            abilities = self._describe().abilities
            possible = tuple(change for change in policy.changes if not abilities[change.operation].refusal)
            if policy.changes and not possible:
                raise InputError(
                    "; ".join(dict.fromkeys(str(abilities[each.operation].refusal) for each in policy.changes))
                )
            policy = NodePolicy(possible, policy.linger_s) if possible else None
        with self._lock:
            self._save(policy)
            self._policy = policy
            if policy:
                with suppress(OSError):
                    self._ask(Reclaim(), type(None))
            self._sync()
        return self._describe()

    def _describe(self) -> Report:
        import psutil

        from .power.gpu import gpu_memory_bytes

        node = self._node
        try:
            report = self._ask(Describe(), Report)
        except OSError as error:
            absent = isinstance(error, FileNotFoundError)
            report = Report(
                abilities={
                    each: Ability(refusal=not_allowed(each) if absent else _why_silent(error)) for each in Operation
                }
            )
        report.node, report.policy, report.peer_interfaces = node.config.node, self._policy, node.peer_interfaces
        report.leases = [self._in_cluster_time(lease) for lease in report.leases]
        report.memory_bytes = {"cpu": psutil.virtual_memory().total} | gpu_memory_bytes(Files(node.config.sysfs))
        return report

    def _let_drain(self) -> None:
        """The peers have been told of the sleep. A scheduler that holds this node gets a moment to finish."""
        deadline_s = time.monotonic() + _DRAIN_S
        while self._holders and time.monotonic() < deadline_s:
            time.sleep(0.02)

    def _ask(self, request: Describe | Begin | Follow | Reclaim, answer: type[_Answer]) -> _Answer:
        return send_order(self._node.config.power_folder, Order(request, self._via()), answer)

    def _via(self) -> tuple[str, ...]:
        return tuple(sorted(set(self._node.peer_interfaces.values())))

    def _in_cluster_time(self, lease: Lease) -> Lease:
        boot_ns, _, cluster_ns = self._node.read_clocks()
        moments_ns = {name: getattr(lease, name) for name in ("began_ns", "applied_ns", "ended_ns")}
        moved_ns = {name: at_ns + cluster_ns - boot_ns for name, at_ns in moments_ns.items() if at_ns is not None}
        return msgspec.structs.replace(lease, node=self._node.config.node, **moved_ns)

    def _load(self) -> NodePolicy | None:
        try:
            saved = msgspec.json.decode(self._path.read_bytes(), type=_Saved)
            if saved.format != _FORMAT:
                raise ValueError(f"it has format {saved.format}")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as error:
            self._node.fault(f"no policy is held, since {self._path} cannot be read ({error}); apply it again")
            return None
        return saved.policy

    def _save(self, policy: NodePolicy | None) -> None:
        try:
            if policy:
                (draft := self._path.with_suffix(".new")).write_bytes(msgspec.json.encode(_Saved(_FORMAT, policy)))
                draft.replace(self._path)
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"it cannot save its policy: {error.strerror}") from error


def _why_silent(error: OSError | InputError) -> str:
    if isinstance(error, FileNotFoundError):
        return "`stallscope power` does not run there, so the node has not opted in"
    return (
        str(error)
        if isinstance(error, InputError)
        else f"`stallscope power` does not answer: {error.strerror or error}"
    )
