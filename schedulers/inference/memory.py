"""The file in which predictors keep what they have learned."""

import json
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stallscope.core.errors import InputError

from .predictor import Predictor

SAVE_PERIOD_S = 60.0
_KIND, _FORMAT = "stallscope latencies", 2
_log = logging.getLogger(__name__)


class Memory:
    def __init__(self, path: str | Path, predictors: Mapping[str, Predictor]) -> None:
        """Restores the predictors that the file knows. A file of another kind is refused, and never written over."""
        self._path, self._predictors = Path(path).expanduser(), predictors
        self._saved: dict[str, Any] = {}
        try:
            for name, state in self._read().items():
                if name in predictors:
                    predictors[name].restore(state)
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}") from error
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(
                f"{self._path} is not a file of learned latencies in format {_FORMAT}; remove it, or name another"
            ) from error

    def snapshot(self) -> dict[str, Any]:
        """Call it where the predictors may be read. `save` may then run on any thread."""
        return {name: predictor.state() for name, predictor in self._predictors.items()}

    def save(self, snapshot: dict[str, Any]) -> None:
        """Other devices in the file stay. A failure is logged, since serving matters more."""
        learned = {name: (state["seen"], state["errors"], state["noise"]) for name, state in snapshot.items()}
        if learned == self._saved:
            return  # an idle server leaves its disk asleep
        try:
            text = json.dumps({"kind": _KIND, "format": _FORMAT, "devices": self._read() | snapshot})
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent, prefix=".latencies-") as folder:
                with open(new := Path(folder) / "new", "w") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
                new.replace(self._path)
            self._saved = learned
        except (OSError, ValueError, TypeError, LookupError) as error:
            _log.warning("cannot keep the learned latencies in %s: %s", self._path, error)

    def _read(self) -> dict[str, Any]:
        if not self._path.exists() or not (text := self._path.read_bytes()):
            return {}
        stored = json.loads(text)
        if (stored["kind"], stored["format"]) != (_KIND, _FORMAT):
            raise ValueError("it is a file of another kind")
        return dict(stored["devices"])
