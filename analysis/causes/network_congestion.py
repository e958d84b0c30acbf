"""Packets queued, or were dropped, on the way."""

from ..arrays import MS
from ..links import Links
from ..model import Phase
from ..scene import Scene
from ..words import count, duration
from .cause import Answer, Cause, Found, RuledOut, Unchecked

_DELAYED_ACK_NS = 10 * MS  # what a late acknowledgement or two adds to a smoothed round trip
_RETRANSMIT_NS = 200 * MS


def judge(scene: Scene) -> Answer:
    if scene.delay.phase is Phase.COMPUTE:
        return RuledOut("network")
    if scene.delay.phase is Phase.HANG:
        return None
    links, node = Links(scene), scene.node
    if links.on_loopback():
        return RuledOut("network")
    late, rise_ns, retransmits = links.lateness(), links.round_trip_rise_ns(), links.retransmits()
    each_ns = scene.excess_ns / len(scene.suspect.spans)
    evidence, strength = [], 0.0
    if late and late.either_ns > 2 * MS:
        way = "to" if late.inbound_ns > late.outbound_ns else "from"
        evidence.append(f"heartbeats {way} {node.name} arrived {duration(late.either_ns)} late")
        # Heartbeats test each path apart, so they place the fault best.
        strength += 100 * late.either_ns
    if rise_ns > max(_DELAYED_ACK_NS, each_ns / 20):
        evidence.append(f"round trips on the connections of {scene.who} grew by {duration(rise_ns)}")
        strength += rise_ns
    # Each loss in a row doubles the wait.
    if retransmits and (evidence or scene.accounts_for(_RETRANSMIT_NS * 2 ** min(retransmits, 10))):
        evidence.append(f"{scene.who} had to send {count(retransmits, 'segment')} again")
        strength += retransmits * MS
    if not evidence:
        return RuledOut("congestion") if late else Unchecked("congestion (no heartbeats)")
    if links.busier():
        evidence.append(f"far more traffic than usual went through {node.name}'s link")
        # Of two nodes, nothing else tells whose end of the path was full.
        strength *= 2
    return Found(tuple(evidence), strength)


CAUSE = Cause(
    "network_congestion",
    "network congestion",
    False,
    "transport",
    judge,
    "find what else uses {node}'s link, or give the job a link of its own",
)
