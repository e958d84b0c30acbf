"""A rank ended while the others still needed it."""

from stallscope.core.signals import Signal

from ..arrays import SECOND
from ..job import Outcome, Rank
from ..model import Phase
from ..scene import Scene
from .cause import Answer, Cause, Found

_READ_IT = "read the traceback in {rank}'s output"
_EVEN_IT_OUT = "read {rank}'s output; if it ran out of data first, give every rank as many batches"
_LAST_WORDS_NS = 3 * SECOND  # from closing its connections to the end of its script


def judge(scene: Scene) -> Answer:
    rank, delay = scene.suspect.rank, scene.delay
    if delay.phase is not Phase.HANG or (exit_ns := _left_first_ns(scene)) is None:
        return None
    how = f"ended with {rank.ending.exception}" if rank.ending and rank.ending.exception else "exited"
    evidence = [f"{scene.who} {how} while the others still needed it"]
    if scene.rose(Signal.OOM_KILLS, SECOND):
        evidence.append(f"{scene.node.name} ran out of memory, and the kernel killed a process")
        return Found(tuple(evidence), 1000 * SECOND + delay.end_ns - exit_ns)
    # Without their operations, nothing tells the first to go from those that followed it at once.
    if not len(rank.operations) and len(ended := [s.rank for s in delay.suspects if s.late and _exited(s.rank)]) > 1:
        titles = " and ".join(each.title + (f" on {each.node.name}" if each.node else "") for each in ended[:8])
        return Found((f"{titles} exited too close together to tell which was first",), 0, sure=False)
    next_step = None if rank.ending is None else _READ_IT if rank.ending.exception else _EVEN_IT_OUT
    return Found(tuple(evidence), delay.end_ns - exit_ns, next_step=next_step)


def _left_first_ns(scene: Scene) -> int | None:
    """A rank whose own operation failed, or that was ended long after the others began to wait, is a victim."""
    rank, delay = scene.suspect.rank, scene.delay
    if ((rank.operations["outcome"] > Outcome.DONE) & (rank.operations["end_ns"] >= delay.start_ns)).any():
        return None
    broke_ns = None if delay.timed_out else delay.failed_ns
    if rank.ending and not rank.ending.interrupted and scene.suspect.late and broke_ns is not None:
        return rank.ending.time_ns if rank.ending.time_ns <= broke_ns + _LAST_WORDS_NS else None
    left_ns = rank.ending.time_ns if rank.ending else rank.source.exit_ns if rank.source else None
    latest_ns = min(broke_ns or delay.onset_ns, delay.start_ns + 2 * SECOND) + 4 * scene.slack_ns
    return left_ns if left_ns is not None and left_ns <= latest_ns else None


def _exited(rank: Rank) -> bool:
    return rank.source is not None and rank.source.exit_ns is not None


CAUSE = Cause(
    "process_exit", "process exit", False, "recovery", judge, "read {rank}'s output, and journalctl -k on {node}"
)
