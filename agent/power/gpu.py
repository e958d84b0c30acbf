"""GPU clocks: amdgpu's performance level, and NVIDIA's locked clocks."""

import errno
from contextlib import suppress
from typing import Any

from stallscope.core.control.power_messages import Change, Operation

from ..probes.cpus import numbered
from ..probes.files import Files
from ..probes.nvidia_gpu import nvidia_folders
from ..probes.runtime_power import is_awake
from .knob import FileKnob, Knob

_SM_CLOCK, _USER_CLOCKS, _IDLE = 1, 0x2, 0x1
_LOWEST_MHZ = 210  # the driver takes the nearest clock that the card has
_FREE, _FOREIGN = "unlocked", "locked by somebody else"


class _AmdLevel(FileKnob):
    """amdgpu has only its lowest and its highest clock to offer, whatever the share."""

    def __init__(self, files: Files, name: str, folder: str) -> None:
        super().__init__(files, f"{folder}/power_dpm_force_performance_level")
        self.heats, self._folder = name, folder

    def target(self, change: Change, original: str) -> str:
        if original not in ("auto", "low", "high"):
            raise OSError(errno.EBUSY, f"its level is {original}, and leaving that would lose its tuning")
        return "low" if change.operation is Operation.GPU_CAP else "high"

    def asleep(self) -> bool:
        return is_awake(self.files, self._folder) is False


class _NvidiaLock(Knob):
    """NVML cannot read a lock back. It is told from the clock, and from the reason that the driver gives for it."""

    def __init__(self, files: Files, index: int, folder: str) -> None:
        self.heats, self._files, self._index, self._folder = f"gpu{index}", files, index, folder
        self._handle: Any = None
        self._locked = _FREE

    def read(self) -> str:
        reasons = self._call("GetCurrentClocksEventReasons")
        if self._locked == _FREE:
            return _FOREIGN if reasons & _USER_CLOCKS else _FREE
        low_mhz, high_mhz = map(int, self._locked.split("-"))
        mhz = self._call("GetClockInfo", _SM_CLOCK)
        return (
            _FOREIGN
            if reasons & ~_IDLE == _USER_CLOCKS and not 0.6 * low_mhz <= mhz <= 1.5 * high_mhz
            else self._locked
        )

    def write(self, value: str) -> None:
        if value == _FREE:
            self._call("ResetGpuLockedClocks")
        else:
            self._call("SetGpuLockedClocks", *map(int, value.split("-")))
        self._locked = value

    def target(self, change: Change, original: str) -> str:
        if original == _FOREIGN:
            raise OSError(errno.EBUSY, "its clocks are set already, and NVML cannot say to what")
        top_mhz = self._call("GetMaxClockInfo", _SM_CLOCK)
        if change.operation is Operation.GPU_CAP:
            return f"0-{max(round((change.value or 0) * top_mhz), _LOWEST_MHZ)}"
        return f"{round((1 if change.value is None else change.value) * top_mhz)}-{top_mhz}"

    def resume(self, written: str) -> None:
        self._locked = written

    def asleep(self) -> bool:
        return is_awake(self._files, self._folder) is False

    def memory_bytes(self) -> int:
        return int(self._call("GetMemoryInfo").total)

    def close(self) -> None:
        if self._handle is not None:
            import pynvml

            self._handle = None
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _call(self, name: str, *arguments: int) -> Any:
        import pynvml

        try:
            # Kept open while held: without persistence mode, the driver forgets a lock when its last client leaves.
            if self._handle is None:
                pynvml.nvmlInit()
                self._handle = False
            self._handle = self._handle or pynvml.nvmlDeviceGetHandleByIndex(self._index)
            return getattr(pynvml, f"nvmlDevice{name}")(self._handle, *arguments)
        except pynvml.NVMLError as error:
            raise OSError(errno.EIO, f"NVML says: {error}") from error


def gpu_knobs(files: Files) -> dict[str, Knob]:
    """By the names that the probes record them under."""
    knobs: dict[str, Knob] = {
        f"card{number}": _AmdLevel(files, f"card{number}", f"{card}/device")
        for number, card in numbered(files.find("class/drm/card[0-9]*")).items()
        if files.find("device/power_dpm_force_performance_level", card)
    }
    return knobs | {f"gpu{n}": _NvidiaLock(files, n, folder) for n, folder in enumerate(nvidia_folders(files))}


def gpu_memory_bytes(files: Files) -> dict[str, int]:
    """Needs no privilege. A GPU that sleeps is left out."""
    sizes = {}
    for name, knob in gpu_knobs(files).items():
        with suppress(OSError):
            if isinstance(knob, _NvidiaLock) and not knob.asleep():
                sizes[name] = knob.memory_bytes()
            elif not knob.asleep():
                sizes[name] = int(files.number(f"{files.root}/class/drm/{name}/device/mem_info_vram_total") or 0)
        knob.close()
    return {name: size for name, size in sizes.items() if size}
