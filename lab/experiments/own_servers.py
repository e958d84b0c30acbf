"""The user's own servers as a site. Each change is a lease, which the node itself ends whatever becomes of us."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from stallscope.analysis.explanation import open_segments
from stallscope.core.control.collect import collect
from stallscope.core.control.power import Change, Lease, PowerClient
from stallscope.core.control.power_messages import MAX_CHANGE_S
from stallscope.core.errors import InputError

from ..errors import LabError
from .experiment import Experiment
from .load import Load, Target, boot_ns
from .own_engine import Keeper
from .own_file import Wanted
from .own_plan import MEANS, Plan, describe, make_plan
from .runner import warm_up
from .trials import SHAM, Counts, Series, Trial


def run_on_own_servers(
    experiment: Experiment, wanted: Wanted, power: PowerClient, state_dir: Path, ask: Callable[[], None]
) -> None:
    """`ask` raises unless the user agrees. Until then, no request is sent and no command is run."""
    plan = make_plan(wanted, power, random.Random(experiment.seed))
    for line in describe(plan, wanted):
        experiment.say(line)
    ask()
    experiment.notes += [f"Left out: {reason}" for reason in plan.left_out]
    experiment.notes += ["The changes were made to a stand-in /sys, and not to hardware."] * plan.emulated
    site = OwnServers(experiment, wanted, plan, power, state_dir)
    experiment.run(site.opened(), plan.trials, experiment.folder())


class OwnServers:
    boot_offset_ns = 0

    def __init__(self, experiment: Experiment, wanted: Wanted, plan: Plan, power: PowerClient, state_dir: Path) -> None:
        self._experiment, self._wanted, self._plan, self._power = experiment, wanted, plan, power
        self._state_dir, self._began_ns = state_dir.absolute(), boot_ns()
        self.baseline_s, self.patience_s = wanted.baseline_seconds, wanted.patience_seconds
        self._keeper = Keeper(wanted, experiment.folder() / "commands.log", experiment.say)
        self._modes, self._older_modes = contextlib.ExitStack(), contextlib.ExitStack()
        self._modes_can_kill = any(MEANS[change].can_kill for change in plan.held_off.values())
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.series = Series(
            parallelism=wanted.parallelism, emulated=plan.emulated, home=plan.home, home_boot_id=boot_id
        )

    @contextlib.contextmanager
    def opened(self) -> Iterator["OwnServers"]:
        wanted = self._wanted
        if wanted.health_check and not self._keeper.healthy():
            raise InputError(f"the health check fails before anything was changed: {wanted.health_check}")
        with Load(Target(wanted.url, wanted.max_tokens, wanted.model, str(self._state_dir))) as self.load:
            self.load.wait_until(lambda: self.load.tokens or self.load.failures, self.patience_s)
            if not self.load.tokens and self.load.failures:
                raise InputError(f"{wanted.url}: {self.load.failures[0].why}")
            warm_up(self.load, self.patience_s)
            self._check_followed()
            try:
                with self._modes_released():
                    yield self
            finally:
                self._experiment.notes += self._collect()

    @contextlib.contextmanager
    def prepared(self, trial: Trial) -> Iterator[None]:
        can_kill = trial.change in MEANS and MEANS[trial.change].can_kill
        self._hold_modes_off()
        if can_kill or self._modes_can_kill:
            self._keeper.revive(self.load)
        try:
            yield
        except KeyboardInterrupt:
            if can_kill:
                self._keeper.revive(self.load)
            raise

    def cause(self, trial: Trial) -> int:
        if trial.transition == SHAM:
            time.sleep(trial.seconds)
            return round(trial.seconds * 1e9)
        change = Change(MEANS[trial.change].operation, self._wanted.clock if trial.transition == "frequency" else None)
        with self._leased(trial.node, change, trial.seconds) as lease:
            # Asking meanwhile would keep a dozing link awake.
            time.sleep(trial.seconds)
            lease = self._power.wait(lease, self.patience_s)
        if lease.state == "failed" or lease.began_ns is None or lease.ended_ns is None:
            raise LabError(f"{trial} failed: {'; '.join(lease.problems)}")
        self._experiment.notes += [f"{trial.node}: {problem}" for problem in lease.problems]
        return lease.ended_ns - (lease.applied_ns if trial.change == "sleep" and lease.applied_ns else lease.began_ns)

    def mend(self, trial: Trial) -> Counts:
        return Counts(rebuilds=int(self._keeper.revive(self.load)))

    def _hold_modes_off(self) -> None:
        """In every trial, or a mode that is on by default would spoil the baselines, and make the shams pass."""
        lasting_s = min(2 * self.patience_s + self._wanted.seconds, MAX_CHANGE_S)
        # A lease takes a moment to come into force. So the last trial's stay on, and no link bounces between two.
        self._older_modes.close()
        self._older_modes.push(self._modes.pop_all())
        for node, operation in self._plan.held_off:
            self._modes.enter_context(self._leased(node, Change(operation), lasting_s))

    @contextlib.contextmanager
    def _modes_released(self) -> Iterator[None]:
        with self._modes, self._older_modes:
            try:
                yield
            except KeyboardInterrupt:
                self._release_modes()
                raise
            self._release_modes()

    def _release_modes(self) -> None:
        self._older_modes.close()
        self._modes.close()
        if self._modes_can_kill:
            self._keeper.revive(self.load)

    @contextlib.contextmanager
    def _leased(self, node: str, change: Change, seconds: float) -> Iterator[Lease]:
        lease = None
        try:
            lease = self._power.begin(node, change, seconds)
            yield lease
        except InputError as error:
            raise LabError(str(error)) from error
        finally:
            # A node that cannot be reached ends it by itself.
            with contextlib.suppress(InputError):
                if lease:
                    self._power.end(lease)

    def _check_followed(self) -> None:
        """A trial on a node whose engine nobody records would disturb it for nothing."""
        unreachable = self._collect()
        sources = open_segments([self._experiment.out / "nodes"]).recording().sources
        followed = {
            source.node.name
            for source in sources
            if source.exit_ns is None and not (source.process and source.process.how == "client")
        }
        if missing := [node for node in self._plan.reports if node not in followed]:
            advice = "; ".join(unreachable) or "run `stallscope attach` there, or leave the node out of `nodes`"
            raise InputError(f"no engine is followed on {', '.join(missing)}, so nothing was changed: {advice}")

    def _collect(self) -> list[str]:
        since_s = (boot_ns() - self._began_ns) / 1e9 + 1
        try:
            collection = collect(self._state_dir, self._experiment.folder("nodes"), since_s)
        except InputError as error:
            return [str(error)]
        return [f"{node} was not collected: {why}" for node, why in collection.unreachable.items()]
