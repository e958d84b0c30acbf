"""How long a rank waits for its input: for each batch of a DataLoader, and for its workers to start."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from ..events import NOT_KNOWN, Type
from ..recorder import Recorder, Subject
from .patching import wrap


def hook_loaders(module: Any, recorder: Recorder) -> None:
    numbers = itertools.count()
    _hook_wait(module._BaseDataLoaderIter, "__next__", recorder, numbers)
    _hook_wait(module.DataLoader, "__iter__", recorder, numbers)


def _hook_wait(owner: Any, method: str, recorder: Recorder, numbers: Iterator[int]) -> None:
    original = getattr(owner, method)

    def load(self: Any) -> Any:
        wait = Subject(next(recorder.ids), NOT_KNOWN, next(numbers) & 0xFFFFFFFF)
        recorder.write(Type.LOAD_BEGIN, wait)
        try:
            return original(self)
        finally:
            recorder.write(Type.LOAD_END, wait)

    wrap(owner, method, load)
