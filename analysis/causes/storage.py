"""The rank was waiting for a disk."""

from ..scene import Scene
from ..words import duration
from .cause import Answer, Cause, Found, RuledOut

_SLOW_DISK_BYTES_PER_NS = 0.05  # 50 MB a second


def judge(scene: Scene) -> Answer:
    if scene.samples is None or not scene.suspect.late:
        return None
    waiting_ns, moved_bytes = scene.time_in("D"), scene.extra("storage_bytes") or 0
    # Much of a large write is spent in the kernel, copying.
    busy_with_it = moved_bytes > _SLOW_DISK_BYTES_PER_NS * scene.excess_ns
    if scene.accounts_for(waiting_ns + (waiting_ns > 0) * scene.slack_ns / 3) or busy_with_it:
        deeds = [f"read or wrote {moved_bytes / 1e6:,.1f} MB"] if moved_bytes else []
        deeds += [f"waited {duration(waiting_ns)} for a disk"] if waiting_ns else []
        return Found((f"{scene.who} {', and '.join(deeds)}",), waiting_ns)
    return RuledOut("storage")


CAUSE = Cause(
    "storage",
    "storage",
    False,
    "compute",
    judge,
    "take {rank}'s reads, logs and checkpoints off the step's path, or onto a faster disk",
)
