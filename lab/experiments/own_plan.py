"""Which trials the user's servers can bear, from what their agents say. It changes nothing."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from stallscope.core.control.power import Operation, PowerClient, Report, Unreachable
from stallscope.core.errors import InputError

from .own_file import OWN_CHANGES, Wanted
from .trials import CHANGES, SHAM, TRANSITIONS, Trial, draw

_SHORTEST_SLEEP_S = 3.0  # that a wake alarm can be trusted with


class Means(NamedTuple):
    """How a real node makes a change."""

    operation: Operation
    way_back: str
    can_kill: bool = False  # the engine, by breaking its connections
    opposite: Operation | None = None  # held for the rest of the experiment, since these modes are often on already
    setting: str = ""  # that mode's name in a node's report


_TIMER = "a timer on the node"
MEANS = {
    "cpu-clock": Means(Operation.CPU_CAP, _TIMER),
    "gpu-clock": Means(Operation.GPU_CAP, _TIMER),
    "wifi": Means(
        Operation.WIFI_POWER_SAVE_ON, _TIMER, opposite=Operation.WIFI_POWER_SAVE_OFF, setting="wifi_power_save"
    ),
    "eee": Means(Operation.EEE_ON, _TIMER, can_kill=True, opposite=Operation.EEE_OFF, setting="eee"),
    "renegotiation": Means(Operation.RENEGOTIATE, "the link comes back by itself", can_kill=True),
    "sleep": Means(Operation.SUSPEND, "the node's wake alarm", can_kill=True),
    "network-cut": Means(Operation.NETWORK_CUT, _TIMER, can_kill=True),
}


class Plan(NamedTuple):
    home: str
    trials: list[Trial]
    reports: dict[str, Report]  # of the nodes to change
    left_out: list[str]

    @property
    def emulated(self) -> bool:
        made = [trial for trial in self.trials if trial.transition != SHAM]
        return any(self.reports[trial.node].abilities[MEANS[trial.change].operation].emulated for trial in made)

    @property
    def held_off(self) -> dict[tuple[str, Operation], str]:
        """The nodes' modes that are off except in their own trials, each with the change that turns it on."""
        return {
            (trial.node, opposite): trial.change
            for trial in self.trials
            if trial.change in MEANS and (opposite := MEANS[trial.change].opposite)
            if not self.reports[trial.node].abilities[opposite].refusal
        }


def make_plan(wanted: Wanted, power: PowerClient, order: random.Random) -> Plan:
    """Raises InputError if a node, a transition or a change that was asked for by name is not possible."""
    home, *peers = names = power.nodes()
    if unknown := [node for node in wanted.nodes if node not in names]:
        raise InputError(f"no node is called {unknown[0]!r}; the agent knows {', '.join(names)}")
    reports, left_out = {}, []
    for node in wanted.nodes or peers or names:
        try:
            reports[node] = power.describe(node)
        except Unreachable as error:
            if wanted.nodes:
                raise
            left_out.append(str(error))
    kinds = []
    for transition in wanted.transitions or TRANSITIONS:
        changes = [change for change in OWN_CHANGES if CHANGES[change].transition == transition]
        named = [change for change in changes if change in wanted.changes]
        refusals = {
            (change, node): _refusal(wanted, change, report, node == home)
            for node, report in reports.items()
            for change in named or changes
        }
        possible = [kind for kind, refusal in refusals.items() if not refusal]
        reasons = [f"{CHANGES[change].title} on {node}: {why}" for (change, node), why in refusals.items() if why]
        if (wanted.transitions and not possible) or set(named) - {change for change, _ in possible}:
            raise InputError(f"{transition} is not possible, and nothing was changed. {'; '.join(reasons or left_out)}")
        left_out += reasons
        kinds += [[Trial(change, node, _seconds(wanted, change)) for change, node in possible]] if possible else []
    if not kinds:
        raise InputError(f"no transition is possible, and nothing was changed. {'; '.join(left_out)}")
    changed = {trial.node: reports[trial.node] for own in kinds for trial in own}
    shams = [Trial("nothing", node, wanted.seconds) for node in changed]
    return Plan(home, draw(kinds, shams, wanted.trials, order), changed, left_out)


def describe(plan: Plan, wanted: Wanted) -> Iterator[str]:
    yield f"The plan: send requests to {wanted.url}, and make these changes one at a time, in random order."
    counts = Counter(plan.trials)
    for trial in sorted(counts, key=lambda trial: (list(CHANGES).index(trial.change), trial.node)):
        way_back = f"; the way back: {MEANS[trial.change].way_back}" if trial.change in MEANS else ""
        yield f"  {counts[trial]:3} x {trial} for {trial.seconds:g} s{way_back}"
    for (node, _), change in plan.held_off.items():
        yield f"  {CHANGES[change].title} on {node} is held off for the rest of the time, and then put back"
    for reason in plan.left_out:
        yield f"  left out: {reason}"
    if wanted.health_check and wanted.restart:
        yield f"After each, check {wanted.health_check} and, if that keeps failing, run: {wanted.restart}"
    least_s = sum(trial.seconds + wanted.baseline_seconds for trial in plan.trials)
    yield f"It takes at least {max(round(least_s / 60), 1)} min, and the engine's other users will feel it."


def _seconds(wanted: Wanted, change: str) -> float:
    return max(wanted.seconds, _SHORTEST_SLEEP_S) if change == "sleep" else wanted.seconds


def _refusal(wanted: Wanted, change: str, report: Report, is_home: bool) -> str | None:
    means = MEANS[change]
    if (ability := report.abilities[means.operation]).refusal:
        return ability.refusal
    on_already = any(report.settings.get(f"{means.setting}:{device}") == "1" for device in ability.devices)
    if on_already and means.opposite and (refusal := report.abilities[means.opposite].refusal):
        return f"it is on already, and cannot be turned off for the baseline: {refusal}"
    if is_home and CHANGES[change].transition in ("suspend", "node-loss"):
        return "the experiment runs there; start it on another node"
    if means.can_kill and not (wanted.health_check and wanted.restart):
        return "it can kill the engine, so the file needs health_check and restart"
    return None
