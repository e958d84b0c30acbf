"""Hooks into torch. Each kind is installed by itself, so that a torch that lacks one thing still gives the rest."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..launch import TRACER_FOLDER
from ..recorder import process_recorder
from .ddp import DdpHooks
from .functional import hook_functional
from .loaders import hook_loaders
from .operations import Operations
from .patching import Kernels, wrap
from .pipelining import hook_pipelining
from .plain import PlainHooks

_ENGINES_WITH_OWN_KERNELS = {"vllm": "vLLM", "sglang": "SGLang", "tensorrt_llm": "TensorRT-LLM"}


class Hooks:
    def __init__(self) -> None:
        self._recorder = process_recorder()
        self._operations = Operations(self._recorder)
        self._plain = PlainHooks(self._operations)
        self._kernels = Kernels()
        self._tried: set[str] = set()
        self._missing: list[str] = []

    def imported(self, module: ModuleType) -> None:
        """Called with each of the modules that sitecustomize watches, right after it has run."""
        if module.__name__.endswith(".distributed_c10d"):
            self._install("torch.distributed's operations", self._plain.install, module)
            self._install("new process groups", self._hook_new_groups, module)
        elif module.__name__.endswith(".pipelining.stage"):
            self._install("pipeline stages", hook_pipelining, module)
        elif module.__name__.endswith(".parallel.distributed"):
            self._install("DistributedDataParallel", self._await_ddp, module)
        elif module.__name__.endswith(".dataloader"):
            self._install("data loaders", hook_loaders, module, self._recorder)
        else:
            self._install("torch.compile", _hide_from_compiler, module)

    def _install(self, what: str, install: Callable[..., object], *arguments: Any) -> None:
        if what not in self._tried:
            self._tried.add(what)
            try:
                install(*arguments)
            except Exception:  # any torch may be here, and the job must go on
                self._missing.append(what)
        self._report_limits()

    def _report_limits(self) -> None:
        version = getattr(sys.modules.get("torch"), "__version__", "")
        for what in self._missing:
            self._recorder.limit(f"The tracer cannot follow {what} in torch {version}.")
        for module, engine in _ENGINES_WITH_OWN_KERNELS.items():
            if module in sys.modules:
                self._recorder.limit(
                    f"{engine} sends most tensors with kernels of its own, which the tracer cannot see: "
                    "only what went through torch.distributed is recorded."
                )

    def _hook_new_groups(self, c10d: Any) -> None:
        groups, original = self._operations.groups, c10d._new_process_group_helper
        signature = inspect.signature(original)
        if not {"group_size", "group_rank", "store"} <= signature.parameters.keys():
            raise TypeError(signature)

        def new_group(*args: Any, **kwargs: Any) -> Any:
            groups.by_name.clear()  # names are used again
            if c10d.is_initialized():
                return original(*args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            self._recorder.start()
            self._install("functional collectives and DTensor", hook_functional, self._operations, self._kernels)
            groups.join_world(given["store"], given["group_size"], given["group_rank"])
            built = original(*args, **kwargs)
            groups.add_default(built[0])
            return built

        wrap(c10d, "_new_process_group_helper", new_group)

    def _await_ddp(self, module: Any) -> None:
        """DDP's hooks slow every all_reduce and broadcast, so they wait for a job that builds one."""
        original = module.DistributedDataParallel.__init__

        def build(model: Any, *args: Any, **kwargs: Any) -> None:
            self._install("DDP's gradients", DdpHooks(self._operations).install, self._kernels, self._plain)
            original(model, *args, **kwargs)

        wrap(module.DistributedDataParallel, "__init__", build)


def _hide_from_compiler(trace_rules: Any) -> None:
    """After a graph break, torch.compile would try to compile the hooks as if they were the model."""
    trace_rules.SKIP_DIRS.append(TRACER_FOLDER + "/")
    trace_rules._recompile_re()
