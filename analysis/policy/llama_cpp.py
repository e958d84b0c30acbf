"""A layer split as llama.cpp's flags."""

from ..findings.clocks import busy_clock
from ..findings.loads import Load
from ..outside import OutsideRun


def on_gpu(load: Load) -> bool:
    clock = busy_clock(load)
    return clock.on_gpu if clock else bool(load.gpus or load.rank.operations["on_gpu"][-1:].any())


def llama_cpp_flags(layers: dict[Load, int], attached: OutsideRun | None, *, exact: bool) -> dict[str, str]:
    """`layers` is in the devices' order, and holds per cents unless `exact`.

    llama.cpp offloads the last layers and one more, the output, and deals them out in the split's proportions.
    """
    flags = {}
    if attached:
        # The server's own CPU is no device: it keeps what is not offloaded.
        devices = {load: count for load, count in layers.items() if load.rank.number or on_gpu(load)}
        offloaded = sum(devices.values())
        if exact:
            flags["--n-gpu-layers"] = str(offloaded + bool(offloaded))
        elif offloaded < sum(layers.values()):
            flags["--n-gpu-layers"] = f"({offloaded}% of the layers)"
        layers = {load: count for load, count in devices.items() if count}
        addresses = [attached.dialled_as(load.rank) for load in layers if load.rank.number]
        if addresses and all(addresses):
            flags["--rpc"] = ",".join(map(str, addresses))
        else:
            layers = devices
    counts = list(layers.values())
    if exact and any(counts):
        counts[max(place for place, count in enumerate(counts) if count)] += 1
    return flags | {"--tensor-split": ",".join(map(str, counts))}
