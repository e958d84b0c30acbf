"""A better split of the model for a run whose ranks are unevenly loaded from start to end."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stallscope.core.errors import InputError

from ..findings.loads import Load, outside_loads
from ..findings.survey import COORDINATOR_SHARE, Survey, where
from ..outside import OutsideRun
from .llama_cpp import llama_cpp_flags, on_gpu
from .model import Hardware, ModelSize, Part, Split

_USABLE = 0.9  # of what is installed; the rest is for the system and the engine's buffers
_WORTH_A_NODE = 0.05  # a node that saves less of a step than this is not worth its link and its power
_LEAST_GAIN = 0.03
_OVERLAP = 1.1  # ranks whose shares of the time add up to less take turns


class Device(NamedTuple):
    whole_steps: float  # what the whole model would take on it, in steps of the run as it was
    room_bytes: float = math.inf


def place_layers(devices: Sequence[Device], model: ModelSize, *, fill_fastest: bool) -> list[int] | None:
    """Each device's layers, or None if they do not fit. The last that gets any holds the output layer too.

    Ranks that take turns are quickest with the fastest device full. Ranks that work at once are with equal times.
    """
    found = []
    for last in range(len(devices)):
        rooms = [each.room_bytes - model.output_bytes * (n == last) for n, each in enumerate(devices[: last + 1])]
        most = [min(room / (model.layer_bytes or 1), model.layers) // 1 for room in rooms]
        if most[last] < 1 or sum(most) < model.layers:
            continue
        counts = [int(n == last) for n in range(len(devices))]
        for _ in range(model.layers - 1):
            free = (n for n in range(last + 1) if counts[n] < most[n])
            counts[min(free, key=lambda n: devices[n].whole_steps * (1 if fill_fastest else counts[n] + 1))] += 1
        found.append(counts)
    return min(found, key=lambda counts: step_time(devices, counts, turns=fill_fastest), default=None)


def step_time(devices: Sequence[Device], amounts: Sequence[float], *, turns: bool) -> float:
    times = [each.whole_steps * amount / sum(amounts) for each, amount in zip(devices, amounts, strict=True)]
    return sum(times) if turns else max(times)


def find_split(survey: Survey, hardware: Hardware) -> Split | None:
    """None if no split gains enough. Raises InputError if the model cannot fit."""
    pipeline, outside = bool(survey.stage_of), survey.run if isinstance(survey.run, OutsideRun) else None
    loads = _attached_devices(outside, hardware) if outside else _traced_devices(survey)
    if len(loads) < 2:
        return None
    names, model = [where(load.rank) for load in loads], hardware.model or ModelSize(100, None)
    now, shares = _current_shares(names, hardware), [max(load.share, load.error / 2, 1e-6) for load in loads]
    rooms = [_room_bytes(load, names, hardware) if model.layer_bytes else math.inf for load in loads]
    devices = [Device(share / part, room) for share, part, room in zip(shares, now, rooms, strict=True)]
    turns = pipeline and bool(outside or sum(shares) <= _OVERLAP)
    model_bytes = model.layers * (model.layer_bytes or 0)
    if not (counts := _best_counts(devices, model, turns=turns)):
        have = ", ".join(f"{name}={room / 2**30:.1f}" for name, room in zip(names, rooms, strict=True))
        need_gib = (model_bytes + model.output_bytes) / 2**30
        raise InputError(f"the model's {need_gib:.1f} GiB do not fit in GiB of {have}; correct them with --memory")
    # What is not compute (transfers, sampling) is taken to stay as it is.
    before = step_time(devices, now, turns=turns)
    if (gain := (before - step_time(devices, counts, turns=turns)) / max(before, 1)) < _LEAST_GAIN:
        return None

    slowest, fastest = shares.index(max(shares)), shares.index(min(shares))
    notes = [] if hardware.current_split else ["it assumes an even split now; if not, give --current-split NODE=N"]
    unknown = [name for name, room in zip(names, rooms, strict=True) if room == math.inf]
    if not model_bytes:
        notes.append("memory is not checked: give --model, or --layers and --model-gib")
    elif unknown:
        notes.append(f"memory is not checked on {', '.join(unknown)}, where no agent answers: give --memory NODE=GIB")
    if outside and not hardware.current_split and all(load.rank.number for load in loads):
        notes.append("the server hardly computes, so it is taken to hold no layers")
    others = [each for n, each in enumerate(devices) if n != slowest]
    fit = all(each.room_bytes >= model_bytes / len(others) for each in others)
    if not pipeline and counts[slowest] and fit and step_time(others, [1] * len(others), turns=False) < before:
        notes.append(f"an engine that can only split evenly is faster without {names[slowest]}")
    flags = llama_cpp_flags(dict(zip(loads, counts, strict=True)), outside, exact=bool(hardware.model))
    return Split(
        job=survey.run.job.id,
        reason=f"{names[slowest]} works {max(shares) / min(shares):.1f}x as long as {names[fastest]}",
        parts=[
            Part(name, n / model.layers, n if hardware.model else None, n / model.layers / part)
            for name, n, part in zip(names, counts, now, strict=True)
        ],
        gain=gain,
        fits=None if unknown else True,
        tensor_split=flags["--tensor-split"],
        llama_cpp=" ".join(f"{flag} {value}" for flag, value in flags.items()),
        notes=notes,
    )


def _traced_devices(survey: Survey) -> list[Load]:
    # A stage goes at the pace of its slowest replica.
    stages = [loads[-1] for stage, loads in survey.stages.items() if stage is not None]
    return sorted(stages or survey.loads, key=lambda load: load.rank.number or 0)


def _attached_devices(run: OutsideRun, hardware: Hardware) -> list[Load]:
    """In the order in which llama.cpp deals out layers: the server's CPU, the RPC workers, the server's GPU."""
    # Of a rank that was restarted, the longest life.
    by_number = {load.rank.number or 0: load for load in sorted(outside_loads(run), key=lambda load: -load.error)}
    workers = [load for number, load in sorted(by_number.items()) if number]
    if not (server := by_number.get(0)):
        return workers
    name = where(server.rank)
    if hardware.current_split and all(where(load.rank) != name for load in workers):
        holds_layers = hardware.current_split.get(name, 0) > 0
    else:
        holds_layers = server.share >= COORDINATOR_SHARE
    return workers if not holds_layers else [*workers, server] if on_gpu(server) else [server, *workers]


def _best_counts(devices: list[Device], model: ModelSize, *, turns: bool) -> list[int] | None:
    """Filling the fastest device takes knowing when it is full. Until then, each gets work to match its speed."""
    fill_fastest = turns and all(each.room_bytes < math.inf for each in devices)
    counts = place_layers(devices, model, fill_fastest=fill_fastest)
    if not counts or (turns and not fill_fastest):
        return counts
    allowed = step_time(devices, counts, turns=turns) * (1 + _WORTH_A_NODE)
    for slow in sorted(range(len(devices)), key=lambda n: -devices[n].whole_steps):
        fewer = [each._replace(room_bytes=0) if n == slow else each for n, each in enumerate(devices)]
        without = place_layers(fewer, model, fill_fastest=fill_fastest)
        if without and step_time(fewer, without, turns=turns) <= allowed:
            devices, counts = fewer, without
    return counts


def _current_shares(names: list[str], hardware: Hardware) -> list[float]:
    if hardware.current_split and (missing := sorted(set(names) - set(hardware.current_split))):
        raise InputError(f"--current-split must name every node of the job, and lacks {', '.join(missing)}")
    if empty := [name for name in names if hardware.current_split.get(name) == 0]:
        raise InputError(
            f"--current-split gives {empty[0]} no layers, so its speed is not known; only a server may have 0"
        )
    amounts = [hardware.current_split.get(name, names.count(name)) / names.count(name) for name in names]
    return [amount / sum(amounts) for amount in amounts]


def _room_bytes(load: Load, names: list[str], hardware: Hardware) -> float:
    name = where(load.rank)
    installed = hardware.installed_bytes.get(name, {})
    own_bytes = sum(size for device, size in installed.items() if (device != "cpu") == on_gpu(load))
    return hardware.usable_bytes.get(name, _USABLE * own_bytes) / names.count(name) or math.inf
