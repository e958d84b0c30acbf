"""Nothing that was measured accounts for it."""

from stallscope.core.signals import Signal

from ..model import Phase, Suspect
from ..scene import Scene
from ..words import duration
from .cause import Answer, Cause, Found


def judge(scene: Scene) -> Answer:
    suspicion = _suspicion(scene.suspect)
    # Where nothing tells the ends of a transfer apart, naming one would be a guess.
    alone = sum(_suspicion(suspect) == suspicion for suspect in scene.delay.suspects) == 1
    return Found(_evidence(scene), suspicion, sure=alone)


def _suspicion(suspect: Suspect) -> int:
    """Being late weighs most, and then having no records that could clear it."""
    return 2 if suspect.late else not (suspect.rank.node and suspect.rank.node.recorded)


def _evidence(scene: Scene) -> tuple[str, ...]:
    took = duration(scene.excess_ns)
    if not scene.suspect.late:
        what = "never finished" if scene.delay.phase is Phase.HANG else f"took {took} longer than usual"
        return (f"every rank had arrived, and the transfer {what}",)
    if scene.delay.phase is Phase.HANG:
        return (f"{scene.who} never joined the others",)
    where = " on the GPU" if scene.processor.is_gpu else " on the CPU" if scene.computed_longer else ""
    return (f"{scene.who} took {took} longer than usual{where}", *_power_draw(scene))


def _power_draw(scene: Scene) -> list[str]:
    """A change in what the GPU drew is a lead, though no cause."""
    found = []
    for name, watts in scene.node.signal(Signal.GPU_POWER).items():
        if scene.suspect.calm and name in scene.busy_gpus:
            usual_w, now_w = (watts.mean(spans) for spans in (scene.suspect.calm, scene.suspect.spans))
            if abs(now_w - usual_w) > 0.1 * usual_w:
                found.append(
                    f"the power draw of {name} on {scene.node.name} went from {usual_w:.0f} to {now_w:.0f} W meanwhile"
                )
    return found


CAUSE = Cause(
    "unknown", "unknown", False, "compute", judge, "see what more can be measured on {node}: stallscope doctor"
)
