"""What a node's links and heartbeats say about a stretch of time."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stallscope.core.records import KEYFRAME_NS, Incident
from stallscope.core.signals import Signal

from .arrays import MS, SECOND, Array, Spans
from .scene import Scene
from .series import Series


class Lateness(NamedTuple):
    """How much later than usual heartbeats arrived, on the least affected of a node's paths."""

    inbound_ns: float
    outbound_ns: float
    worst_ns: float  # of any single heartbeat

    @property
    def either_ns(self) -> float:
        return max(self.inbound_ns, self.outbound_ns)


@dataclass(frozen=True, eq=False)
class Links:
    scene: Scene

    def series(self, signal: Signal) -> dict[str, Series]:
        """Of the interfaces that the job or the heartbeats use, or of all if that is not known."""
        found = self.scene.node.signal(signal)
        return {name: series for name, series in found.items() if name in self._used} if self._used else found

    @cached_property
    def _used(self) -> set[str]:
        node, source = self.scene.node, self.scene.suspect.rank.source
        start_ns, end_ns = self.scene.window
        known = node.signal(Signal.LINK_UP).keys()
        by_job = set(source.connections.between(start_ns - KEYFRAME_NS, end_ns)["interface"]) if source else set()
        routes = node.happenings(Incident.PEER_ROUTE, start_ns - 2 * KEYFRAME_NS, end_ns)
        used = by_job & known or {route.subject.rpartition("=")[2] for route in routes} & known
        ports = (pair.partition("=") for pair in node.signal(Signal.LINK_LOWER))
        used |= {port for upper, _, port in ports if upper in used}
        # Nothing says which interface a tunnel rests on.
        tunnels = {name for name, series in node.signal(Signal.LINK_TUNNEL).items() if series.value.max() > 0}
        return set() if used & tunnels else used

    def on_loopback(self) -> bool:
        """Whether the transfer stayed within one machine."""
        node, source = self.scene.node, self.scene.suspect.rank.source
        if source is None or any(suspect.rank.node is not node for suspect in self.scene.delay.suspects):
            return False
        rows = source.connections.between(self.scene.window[0] - KEYFRAME_NS, self.scene.window[1])
        hosts = (end.rpartition(":")[0] for end in (*set(rows["local"]), *set(rows["remote"])))
        return set(rows["interface"]) <= {"lo"} or len(set(hosts)) == 1

    def outages(self) -> dict[str, Spans]:
        losses = self.scene.node.carrier_losses
        return {name: losses[name] for name in self.series(Signal.LINK_UP)}

    def lateness(self) -> Lateness | None:
        """A fault on this node's own link shows on all of its paths; one on a peer's shows on only one."""
        paths = [path for peer in self.scene.node.heartbeats if (path := self._path_lateness(peer))]
        return min(paths, key=lambda path: path.either_ns, default=None)

    def _path_lateness(self, peer: str) -> Lateness | None:
        start_ns, end_ns = self.scene.window
        beats = self.scene.node.heartbeats[peer]
        around = beats.between(start_ns - 30 * SECOND, end_ns + 30 * SECOND)
        # A heartbeat's delay is learnt when the next one comes back.
        during = beats.between(start_ns, end_ns + 200 * MS)
        if not len(during):
            return None
        late_ns = [during[leg] - np.quantile(around[leg], 0.2) for leg in ("inbound_ns", "outbound_ns")]
        return Lateness(float(late_ns[0].mean()), float(late_ns[1].mean()), float(np.max(late_ns)))

    def retransmits(self, reach_ns: int = 0) -> int:
        """On the process's connections, during the window and that far on both sides of it."""
        return sum(int(np.ptp(counts)) for counts in self._by_connection("retransmits", reach_ns).values())

    def retransmits_all_round(self, reach_ns: int = 0) -> int:
        """What is lost on the way in is sent again by the other end."""
        return sum(links.retransmits(reach_ns) for links in self._all_round)

    def retransmits_inbound(self, reach_ns: int = 0) -> int:
        """What the others had to send again to this process."""
        own = {local for local, _ in self._by_connection("retransmits", reach_ns)}
        theirs = (links._by_connection("retransmits", reach_ns).items() for links in self._all_round)
        return sum(int(np.ptp(counts)) for each in theirs for (_, remote), counts in each if remote in own)

    def crowded_anywhere(self) -> bool:
        """Whether the link of anyone in the transfer carried others' traffic. One full queue slows every end."""
        return any(links.busier() for links in self._all_round)

    def latest_anywhere_ns(self) -> float:
        return max((late.either_ns for links in self._all_round if (late := links.lateness())), default=0.0)

    @cached_property
    def _all_round(self) -> list["Links"]:
        return [Links(replace(self.scene, suspect=suspect)) for suspect in self.scene.delay.suspects]

    def round_trip_rise_ns(self) -> float:
        """The most that the smoothed round trip of one of the process's connections rose."""
        return max((1e3 * float(np.ptp(rtt_us)) for rtt_us in self._by_connection("rtt_us").values()), default=0.0)

    def _by_connection(self, column: str, reach_ns: int = 0) -> dict[tuple[str, str], Array]:
        if (source := self.scene.suspect.rank.source) is None:
            return {}
        start_ns, end_ns = self.scene.window
        rows = source.connections.between(start_ns - 300 * MS - reach_ns, end_ns + 2 * self.scene.slack_ns + reach_ns)
        local, remote = rows["local"], rows["remote"]
        ends = set(zip(local, remote, strict=True))
        return {(near, far): rows[column][(local == near) & (remote == far)] for near, far in ends}

    def busier(self) -> bool:
        """Whether far more traffic than usual went through the interface, which a stalled job cannot have sent."""
        calm = self.scene.suspect.calm
        for signal in (Signal.LINK_SENT, Signal.LINK_RECEIVED):
            for series in self.series(signal).values():
                usual = series.rate_per_s(int(calm.start_ns[0]), int(calm.end_ns[-1])) if calm else 0
                if series.rate_per_s(*self.scene.window) > 1.5 * usual + 100_000:
                    return True
        return False

    def faulty(self) -> bool:
        """Whether the interface's own counters show errors or drops."""
        counters = (
            series for signal in (Signal.LINK_ERRORS, Signal.LINK_DROPS) for series in self.series(signal).values()
        )
        return any(series.increase(*self.scene.window) > 0 for series in counters)
