"""NVIDIA GPUs: which of them may be polled, and when NVML is loaded and let go."""

import ctypes
import os
from pathlib import Path
from typing import TYPE_CHECKING

from stallscope.core.signals import Signal

from .files import Files
from .probe import Depth, Machine, Probe, Values
from .runtime_power import GpuGate

if TYPE_CHECKING:
    from .nvml import Nvml, NvmlError

_NVIDIA, _DISPLAY_CLASS = 0x10DE, 0x03
_NOT_NVMLS = ("/vfio-pci", "/nouveau")  # a GPU kept for a VM sleeps, and must not hide the others


class NvidiaGpu(Probe):
    name = "nvidia_gpu"
    signal = Signal.GPU_FREQUENCY
    depth = Depth.FAST
    absent_hint = "No NVIDIA driver. It brings libnvidia-ml.so.1; a container needs the 'utility' capability for that."
    denied_hint = "Let the agent's user open /dev/nvidia*, which is often the group 'video'."

    def __init__(self, machine: Machine, files: Files) -> None:
        super().__init__(machine, files)
        self._installed = False
        self._gates: list[GpuGate] = []
        self._nvml: Nvml | None = None
        self._failure: NvmlError | None = None

    def scan(self) -> None:
        self._failure = None
        if self._installed:
            return
        try:
            ctypes.CDLL("libnvidia-ml.so.1")  # the bindings take 4 MiB, so first see whether they would be of use
        except OSError:
            return
        self._installed = True
        # NVML reaches the real GPUs whatever stands in for /sys, and those must not be woken either.
        files = self.files if nvidia_folders(self.files) else Files(Path("/sys"))
        self._gates = [GpuGate(files, folder) for folder in nvidia_folders(files)] or [GpuGate(self.files, None)]

    def read(self, depth: Depth) -> Values:
        allowed = [gate.may_poll(self.machine.is_active()) for gate in self._gates]
        values: Values = {
            (Signal.GPU_AWAKE, f"gpu{index}"): float(gate.awake)
            for index, gate in enumerate(self._gates)
            if gate.folder
        }
        if not any(allowed):
            self.close()
        elif self._failure is None:
            values |= self._poll(allowed, depth)
        if self._failure:
            self.files.trouble = self._failure.trouble
        return values

    def close(self) -> None:
        nvml, self._nvml = self._nvml, None
        if nvml:
            nvml.close()

    def _poll(self, allowed: list[bool], depth: Depth) -> Values:
        from .nvml import Nvml, NvmlError

        values: Values = {}
        try:
            if self._nvml is None:
                self._nvml, depth = Nvml(), Depth.FULL
            # NVML counts in the bus's order. In a container it may see only some, and then nobody knows which.
            paired = self._nvml.count == len(allowed)
            for index in range(self._nvml.count):
                if not (allowed[index] if paired else all(allowed)):
                    continue
                gpu = self._nvml.gpu(index)
                values |= gpu.read(depth)
                for gate in [self._gates[index]] if paired else self._gates:
                    gate.persistent = gpu.persistent
                    if values.get((Signal.GPU_UTILIZATION, gpu.name)):
                        gate.note_use()
        except NvmlError as error:
            # Start afresh at the next scan: that mends a lost GPU or a reloaded driver, and can take seconds.
            self._failure = error
            self.close()
        return values


def nvidia_folders(files: Files) -> list[str]:
    """The PCI devices that NVML drives, in the order in which it counts them."""
    return [
        folder
        for folder in files.find("bus/pci/devices/*")
        if files.number(f"{folder}/vendor", base=16) == _NVIDIA
        and int(files.number(f"{folder}/class", base=16) or 0) >> 16 == _DISPLAY_CLASS
        and not os.path.realpath(f"{folder}/driver").endswith(_NOT_NVMLS)
    ]
