"""One suspect in one delay: the facts that several causes look at, each worked out once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stallscope.core.signals import Signal

from .arrays import MS, SECOND, Spans, Table
from .model import Delay, Phase, Suspect
from .processor import Processor, read_clock
from .recording import Node, Recording

ENOUGH = 0.5
"""The share of the excess that a cause must account for."""

_SAMPLING_NS = 60 * MS
_NOBODY = Node("an unrecorded node")


@dataclass(frozen=True, eq=False)
class Scene:
    recording: Recording
    delay: Delay
    suspect: Suspect

    @property
    def node(self) -> Node:
        return self.suspect.rank.node or _NOBODY

    @property
    def silence(self) -> Spans:
        return self.recording.silences.get(self.node) or Spans.of([], [])

    @property
    def who(self) -> str:
        return self.suspect.rank.title

    @property
    def window(self) -> tuple[int, int]:
        """The suspect's part of the delay, without the recovery that may have followed."""
        return int(self.suspect.spans.start_ns[0]), int(self.suspect.spans.end_ns[-1])

    @property
    def excess_ns(self) -> int:
        return min(self.delay.excess_ns, self.suspect.spans.total_ns)

    @property
    def slack_ns(self) -> int:
        """By how much a sensor's times may be off."""
        return _SAMPLING_NS + (self.node.clock_error_ns or 0)

    @property
    def slowdown(self) -> float:
        total_ns = self.suspect.spans.total_ns
        return total_ns / max(total_ns - self.excess_ns, total_ns / 1e4)

    def accounts_for(self, explained_ns: float) -> bool:
        return explained_ns >= ENOUGH * self.excess_ns

    def outage(self, spans: Spans, recovery_ns: int = SECOND) -> Spans | None:
        """The outages that began in time and are long enough, allowing for TCP's back-off and for reconnecting."""
        start_ns, end_ns = self.window
        # A packet is lost only if it is sent while the outage lasts, or before the link has found its neighbours again.
        one_wait = self.delay.phase is Phase.TRANSFER and len(self.suspect.spans) == 1
        since_ns = start_ns - (2 * self.slack_ns if one_wait else self.slack_ns // 2)
        found = spans.touching(min(since_ns, start_ns - self.slack_ns), end_ns)
        if not found or found.start_ns[0] > self.delay.onset_ns + self.slack_ns:
            return None
        if found.covered_ns(since_ns, end_ns) <= 0:
            return None
        broke_it = self.delay.phase is Phase.HANG
        if broke_it or self.accounts_for(found.overlap_ns(self.suspect.spans)):
            return found
        retried = self.delay.phase is Phase.TRANSFER and self.excess_ns <= 2 * found.total_ns + recovery_ns
        return found if retried else None

    @cached_property
    def samples(self) -> Table | None:
        """The process's samples across the window, if it was sampled there."""
        if (source := self.suspect.rank.source) is None:
            return None
        samples = source.samples.between(*self.window, bracket=True)
        return samples if len(samples) > 1 else None

    def extra(self, counter: str) -> float | None:
        """How much more than usual one of the process's counters rose. None if it could not be read."""
        if self.samples is None or self.samples[counter].min() < 0:
            return None
        risen = self.samples[counter][-1] - self.samples[counter][0]
        ordinary_ns = max(np.ptp(self.samples["time_ns"]) - self.excess_ns, 0)
        return max(float(risen - self._usual_rate(counter) * ordinary_ns), 0.0)

    def _usual_rate(self, counter: str) -> float:
        calm, source = self.suspect.calm, self.suspect.rank.source
        if not calm or source is None:
            return 0.0
        samples = source.samples.between(int(calm.start_ns[0]), int(calm.end_ns[-1]))
        time_ns = samples["time_ns"]
        chosen = calm.covered_ns(time_ns[:-1], time_ns[1:]) > 0
        if not chosen.any():
            return 0.0
        # A sample at the edge of the calm time may hold a whole fault's worth.
        rates = (np.diff(samples[counter]) / np.maximum(np.diff(time_ns), 1))[chosen]
        return float(np.minimum(rates, np.quantile(rates, 0.9)).mean())

    def time_in(self, states: str) -> int:
        source = self.suspect.rank.source
        return source.in_states(states, *self.window).overlap_ns(self.suspect.spans) if source else 0

    @cached_property
    def cpu_ns(self) -> float | None:
        """The lead thread's CPU time in the suspect's spans."""
        if self.suspect.cpu_ns is not None:
            return self.suspect.cpu_ns
        if self.suspect.on_gpu or self.samples is None or self.samples["lead_cpu_ns"].min() < 0:
            return None
        return min(float(np.ptp(self.samples["lead_cpu_ns"])), self.suspect.spans.total_ns)

    @cached_property
    def on_cpu_ns(self) -> float | None:
        """The part of the excess that the lead thread spent on a CPU."""
        suspect = self.suspect
        if suspect.cpu_ns is not None and suspect.usual_cpu_ns is not None:
            return float(np.clip(suspect.cpu_ns - suspect.usual_cpu_ns, 0, self.excess_ns))
        if self.cpu_ns is None:
            return None
        return float(np.clip(self.cpu_ns - (suspect.spans.total_ns - self.excess_ns), 0, self.excess_ns))

    @cached_property
    def runnable_ns(self) -> float | None:
        """The part of the excess spent waiting for a CPU, by the lead thread or by those that it waits for."""
        lead_ns, all_ns = self.extra("lead_runqueue_ns"), self.extra("runqueue_ns")
        if self.samples is None or lead_ns is None or all_ns is None:
            return None
        threads = max(np.ptp(self.samples["cpu_ns"]) / max(np.ptp(self.samples["lead_cpu_ns"]), 1), 1)
        # In a transfer the lead thread sleeps, and the back end's threads do the work.
        helpers_ns = all_ns if self.delay.phase is Phase.TRANSFER else (all_ns - lead_ns) / max(threads - 1, 1)
        if self.delay.phase is not Phase.TRANSFER and threads < 1.5:
            helpers_ns = 0
        return min(max(lead_ns, helpers_ns), self.excess_ns)

    @cached_property
    def collecting_ns(self) -> int:
        return self.extra_time_ns(self.suspect.rank.collections)

    def extra_time_ns(self, doing: Spans) -> int:
        """How much longer than usual the suspect spent on something."""
        calm = self.suspect.calm
        usual_share = doing.overlap_ns(calm) / max(calm.total_ns, 1)
        ordinary_ns = self.suspect.spans.total_ns - self.excess_ns
        return max(int(doing.overlap_ns(self.suspect.spans) - usual_share * ordinary_ns), 0)

    def split_ns(self) -> dict[str, int]:
        """The excess by what the suspect was doing, as far as that is known."""
        left_ns = self.excess_ns
        claims = {"collecting": self.collecting_ns, "on_cpu": max((self.on_cpu_ns or 0) - self.collecting_ns, 0)}
        claims = (claims if self.suspect.late else {"collecting": self.collecting_ns}) | {
            "runnable": self.runnable_ns or 0
        }
        rest = "on_wire" if not self.suspect.late else "on_gpu" if self.processor.is_gpu else "blocked"
        if self.on_cpu_ns is None and rest == "blocked":
            rest = "not_measured"
        split: dict[str, int] = {}
        for name, claim_ns in (claims | {rest: left_ns}).items():
            split[name] = int(min(claim_ns, left_ns))
            left_ns -= split[name]
        return {name: part_ns for name, part_ns in split.items() if part_ns}

    @cached_property
    def processor(self) -> Processor:
        """The one on which the excess was spent, or else the CPU."""
        cpu = self._processor(
            False, self.accounts_for(self.on_cpu_ns or 0), Signal.CPU_JOB_FREQUENCY, Signal.CPU_FREQUENCY
        )
        # A thread may wait for its GPU asleep or spinning, so only the GPU's own use tells.
        if not (self.suspect.on_gpu or self._gpu_kept_working):
            return cpu
        gpu = self._processor(True, True, Signal.GPU_FREQUENCY)
        if cpu.explains:
            return gpu if gpu.explains and self.suspect.on_gpu else cpu
        # From outside, `on_gpu` has weighed that use already, and found it to be somebody else's.
        return gpu if gpu.explains or self.suspect.on_gpu or len(self.suspect.rank.operations) else cpu

    @property
    def computed_longer(self) -> bool:
        return self.processor.worked

    @property
    def slept(self) -> bool:
        """Through the excess, and for no reason that is known."""
        known = self.on_cpu_ns is not None and not self.computed_longer
        return known and not self.accounts_for(self.extra_time_ns(self.suspect.rank.loading))

    def _processor(self, is_gpu: bool, worked: bool, *signals: Signal) -> Processor:
        worked = worked and self.suspect.late
        usual_ns = self.suspect.spans.total_ns - self.excess_ns
        if not is_gpu and self.suspect.usual_cpu_ns is not None:
            usual_ns = min(usual_ns, self.suspect.usual_cpu_ns)
        for signal in signals:
            devices = [s for name, s in self.node.signal(signal).items() if not is_gpu or name in self.busy_gpus]
            if clock := read_clock(devices, self.suspect, usual_ns, self.delay.onset_ns + self.slack_ns):
                fits = worked and clock.fell and clock.in_time and self.accounts_for(clock.explained_ns)
                return Processor(is_gpu, worked, clock, fits, devices)
        return Processor(is_gpu, worked, None, False)

    @property
    def _gpu_kept_working(self) -> bool:
        spans, calm = self.suspect.spans, self.suspect.calm
        for use in self.node.signal(Signal.GPU_UTILIZATION).values() if calm and self.suspect.late else ():
            usual = use.mean(calm)
            if usual > 0.03 and use.mean(spans) > 0.7 * usual:
                return True
        return False

    @cached_property
    def busy_gpus(self) -> set[str]:
        """The node's other GPUs idle at their lowest clock, which says nothing."""
        start_ns, end_ns = self.window
        use = self.node.signal(Signal.GPU_UTILIZATION)
        busy = {
            name for name, s in use.items() if s.during(start_ns - 5 * SECOND, end_ns + SECOND).max(initial=0) > 0.05
        }
        return busy or set(self.node.signal(Signal.GPU_FREQUENCY))

    def rose(self, signal: Signal, lookback_ns: int = 0) -> bool:
        """Whether a counter rose, on any device, during the window."""
        start_ns, end_ns = self.window
        return any(
            s.increase(start_ns - self.slack_ns - lookback_ns, end_ns) > 0 for s in self.node.signal(signal).values()
        )

    def readings(self, signal: Signal) -> dict[str, list[float]]:
        """By device, the values that may have held during the window. Of GPUs, only those at work."""
        found = {name: series.during(*self.window).tolist() for name, series in self.node.signal(signal).items()}
        gpus = signal.startswith("gpu.")
        return {name: values for name, values in found.items() if values and (not gpus or name in self.busy_gpus)}

    def highest(self, signal: Signal) -> float | None:
        return max((max(values) for values in self.readings(signal).values()), default=None)
