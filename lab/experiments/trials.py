"""What an experiment means to do, and what it saw of it. The analysis sees none of this."""

import itertools
import random
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

import msgspec

Transition = Literal["frequency", "link-power-save", "suspend", "node-loss"]
TRANSITIONS: tuple[Transition, ...] = get_args(Transition)
Parallelism = Literal["tensor", "pipeline"]
PARALLELISMS: tuple[Parallelism, ...] = get_args(Parallelism)
SHAM = "sham"
MAX_TRIALS = 500


class Change(NamedTuple):
    """One way to bring a transition about."""

    transition: str
    title: str
    causes: tuple[str, ...] = ()  # what the analysis may rightly call it
    # Likewise, on real servers. A link that comes back as it was shows nothing but its loss of carrier.
    lookalikes: tuple[str, ...] = ()


CHANGES = {
    "cpu-clock": Change("frequency", "CPU clock", ("cpu_frequency",)),
    "gpu-clock": Change("frequency", "GPU clock", ("gpu_clock",)),
    "wifi": Change("link-power-save", "Wi-Fi power save", ("link_power_save",)),
    # Many adapters renegotiate when EEE is switched.
    "eee": Change("link-power-save", "EEE", ("link_power_save", "link_renegotiation"), ("link_down",)),
    "renegotiation": Change("link-power-save", "renegotiation", ("link_renegotiation",), ("link_down",)),
    "sleep": Change("suspend", "sleep", ("suspend",)),
    "power-off": Change("node-loss", "power cut", ("node_lost",)),
    "network-cut": Change("node-loss", "network cut", ("node_lost", "link_down")),
    "nothing": Change(SHAM, "nothing"),
    "clock-and-gc": Change(SHAM, "5% off the clock, beside garbage collection"),
    "link-and-stop": Change(SHAM, "a link mode that does nothing, beside a stopped process"),
}


class Trial(msgspec.Struct, frozen=True):
    change: str  # a key of CHANGES
    node: str
    seconds: float
    late_peer: str | None = None  # how the server meets one, where the experiment chooses that

    @property
    def transition(self) -> str:
        return CHANGES[self.change].transition

    def __str__(self) -> str:
        way = f", {self.late_peer}" if self.late_peer else ""
        return f"{self.transition} on {self.node} ({CHANGES[self.change].title}{way})"


class Counts(msgspec.Struct, frozen=True):
    """None where it cannot be seen."""

    timeouts: int | None = None
    retries: int | None = None
    rebuilds: int | None = None


class Observation(msgspec.Struct, frozen=True, kw_only=True):
    """A trial as the controller and its client saw it. Moments are on the boot clock of `Series.home`."""

    trial: Trial
    start_boot_ns: int
    end_boot_ns: int  # when the tokens were back at their pace
    transition_ns: int = 0
    token_ns: int = 0  # the baseline
    pause_ns: int = 0  # by how much the tokens fell behind it
    noise_ns: int = 0  # by how much they may, with no cause
    requests_lost: int = 0
    counts: Counts = Counts()  # those that no recording shows
    tokens_ns: tuple[int, ...] = ()  # since the start, from a little before it
    problem: str | None = None  # why it could not be carried through


class Series(msgspec.Struct, kw_only=True):
    """The trials on one engine, which share a recording."""

    parallelism: str | None
    emulated: bool
    in_lab: bool = False
    home: str  # the controller's node
    home_boot_id: str
    observations: list[Observation] = []
    format: int = 1


def draw(kinds: Iterable[Sequence[Trial]], shams: Sequence[Trial], count: int, order: random.Random) -> list[Trial]:
    """`count` trials of each transition, taken from its kinds in turn, and a sham for every eight, in random order."""
    trials = [trial for own in kinds for trial in itertools.islice(itertools.cycle(own), count)]
    trials += itertools.islice(itertools.cycle(shams), max(len(trials) // 8, 2))
    order.shuffle(trials)
    return trials
