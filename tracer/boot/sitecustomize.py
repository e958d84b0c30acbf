"""Found through PYTHONPATH by every interpreter under `stallscope run`, and then gets out of the way.

It imports next to nothing until torch is imported. Interpreters too old for the tracer must be able to read it.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_TRACER = "stallscope_tracer"
_WATCHED = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.pipelining.stage",
    "torch.nn.parallel.distributed",
    "torch.utils.data.dataloader",
    "torch._dynamo.trace_rules",
)


class _Finder:
    """Finds the tracer by its path, and hands it torch's modules as soon as they have run."""

    def __init__(self) -> None:
        self._hooks = None  # type: Any
        self._finding = set()  # type: set[str]

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if (name != _TRACER and name not in _WATCHED) or name in self._finding:
            return None
        import importlib.util

        if name == _TRACER:
            return importlib.util.spec_from_file_location(name, os.path.join(os.path.dirname(_FOLDER), "__init__.py"))
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)  # type: Any
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    self._imported(module)

            spec.loader.exec_module = exec_module
        return spec

    def _imported(self, module: "Any") -> None:
        import importlib

        try:
            self._hooks = self._hooks or importlib.import_module(_TRACER + ".hooks").Hooks()
        except (ImportError, OSError):  # stallscope was removed or moved while the job ran
            return
        self._hooks.imported(module)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    if sys.version_info >= (3, 10):  # noqa: UP036
        sys.meta_path.insert(0, _Finder())
    # The sitecustomize that this one hid takes its place.
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    _start()
