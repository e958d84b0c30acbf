"""Real CPU quotas, priorities and freezes. They take root."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..cluster import Cluster
from ..errors import Unavailable

_ROOT = Path("/sys/fs/cgroup")
_PERIOD_US = 100_000


class Cgroup:
    """A control group for one process, as its container would have. It ends with the cluster."""

    def __init__(self, cluster: Cluster, pid: int) -> None:
        def join(parent: Path) -> Path:
            try:
                folder = cluster.janitor.make_folder(parent, str(pid))
            except OSError as error:
                raise Unavailable(f"no control group can be made in {parent}: {error.strerror}") from error
            _write(folder / "cgroup.procs", pid)
            return folder

        self.pid = pid
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        own = {name: path.lstrip("/") for _, controllers, path in lines for name in controllers.split(",")}
        if "cpu" in own:
            self._cpu = join(_ROOT / "cpu" / own["cpu"])
            self._quota, self._unlimited = self._cpu / "cpu.cfs_quota_us", "-1"
            self._freeze = join(_ROOT / "unified" / own.get("", "")) / "cgroup.freeze"
        else:
            # In version 2, only the root can both hold processes and hand the CPU controller on.
            self._cpu = join(_ROOT)
            self._quota, self._unlimited, self._freeze = self._cpu / "cpu.max", "max", self._cpu / "cgroup.freeze"

    def add(self, pid: int) -> None:
        """Another process, to share the group's CPU time."""
        _write(self._cpu / "cgroup.procs", pid)

    def giving_way(self) -> contextlib.AbstractContextManager[None]:
        """To everything outside the group, its cores look idle."""
        return _holding(self._cpu / "cpu.idle", 1, 0)

    def quota(self, cores: float) -> contextlib.AbstractContextManager[None]:
        return _holding(self._quota, max(1000, round(cores * _PERIOD_US)), self._unlimited)

    def frozen(self) -> contextlib.AbstractContextManager[None]:
        """What `docker pause` does."""
        return _holding(self._freeze, 1, 0)


@contextlib.contextmanager
def _holding(file: Path, value: object, afterwards: object) -> Iterator[None]:
    _write(file, value)
    try:
        yield
    finally:
        _write(file, afterwards)


def _write(file: Path, value: object) -> None:
    try:
        file.write_text(str(value))
    except OSError as error:
        raise Unavailable(f"{file}: {error.strerror}") from error
