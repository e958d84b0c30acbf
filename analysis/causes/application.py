"""The rank's own code took the time. Named only when the sensors that could say otherwise were there."""

from stallscope.core.signals import Signal

from ..model import Phase
from ..scene import Scene
from ..words import duration
from .cause import Answer, Cause, Found

FASTER_LOADER = "give {rank}'s DataLoader more workers, persistent_workers=True, or faster storage"
FIND_THE_WAIT = "find the sleep, lock, queue or request that {rank} waits for on {node}: py-spy record --idle"
_SHARE_IT = "share that work of {rank}'s among the ranks, or do it less often"

_WIDEST_CPU_RANGE = 15  # 6 GHz down to 400 MHz
_WIDEST_GPU_RANGE = 8


def judge(scene: Scene) -> Answer:
    suspect, processor = scene.suspect, scene.processor
    if not suspect.late or scene.samples is None:
        return None
    never = ", and never joined the others" if scene.delay.phase is Phase.HANG else ""
    # A slower processor would have stretched the rest of the step too.
    if (loading_ns := scene.extra_time_ns(suspect.rank.loading)) >= 0.8 * scene.excess_ns:
        evidence = f"{scene.who} waited {duration(loading_ns)} longer than usual for its DataLoader{never}"
        return Found((evidence,), loading_ns, next_step=FASTER_LOADER)
    if processor.worked and suspect.on_errand:
        evidence = f"{scene.who} computed for {duration(scene.excess_ns)} where the others have nothing to do"
        return Found((evidence,), scene.excess_ns, next_step=_SHARE_IT)
    if processor.worked:
        if processor.clock is None and scene.slowdown <= _WIDEST_CPU_RANGE:
            return None
        # Step after step at an unchanged clock: something in the GPU changed, and its sensors do not say what.
        if processor.is_gpu and _sustained(scene):
            return None
        return Found(
            (f"{scene.who} computed for {duration(scene.excess_ns)} longer than usual, in its own code{never}",),
            scene.excess_ns,
        )
    if scene.on_cpu_ns is None or scene.runnable_ns is None:
        return None
    asleep_ns = scene.excess_ns - scene.on_cpu_ns - scene.runnable_ns
    if not scene.accounts_for(asleep_ns) or scene.accounts_for(scene.node.paused.overlap_ns(suspect.spans)):
        return None
    # A rank that always sleeps through its work has it done elsewhere, perhaps on a GPU that was not measured.
    offloads = suspect.usual_cpu_ns is not None and suspect.usual_cpu_ns * 2 < suspect.spans.total_ns - scene.excess_ns
    if offloads and _sustained(scene) and not scene.node.signal(Signal.GPU_UTILIZATION):
        return None
    evidence = f"{scene.who} slept or waited for {duration(asleep_ns)}, in its own code{never}"
    return Found((evidence,), asleep_ns, next_step=FIND_THE_WAIT)


def _sustained(scene: Scene) -> bool:
    return len(scene.suspect.spans) > 2 and scene.slowdown <= _WIDEST_GPU_RANGE


CAUSE = Cause(
    "application", "the rank's own code", False, "compute", judge, "profile {rank} on {node}, for example with py-spy"
)
