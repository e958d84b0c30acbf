"""Brings the user's engine back after a trial, with the health check and the restart command of their file."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import urllib3

from ..errors import LabError
from .load import Load
from .own_file import Wanted

_CHECK_S = 10.0  # for one health check
_CHECK_AGAIN_S = 0.5
_GRACE_S = 10.0  # for an engine to come back by itself


class Keeper:
    def __init__(self, wanted: Wanted, log: Path, say: Callable[[str], None]) -> None:
        self._check, self._restart, self._patience_s = wanted.health_check, wanted.restart, wanted.patience_seconds
        self._log, self._say = log, say

    def healthy(self) -> bool:
        if self._check.lower().startswith(("http://", "https://")):
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                return urllib3.request("GET", self._check, timeout=_CHECK_S, retries=False).status < 300
            return False
        check = self._start(self._check)
        try:
            return check.wait(_CHECK_S) == 0
        except subprocess.TimeoutExpired:
            os.killpg(check.pid, signal.SIGKILL)
            check.wait()
            return False

    def revive(self, load: Load) -> bool:
        """Returns once tokens flow and the check passes: True if that took a restart. Raises LabError otherwise."""
        if not (self._check and self._restart):
            return False
        sent, failed = len(load.tokens), len(load.failures)

        def serves() -> bool:
            if len(load.tokens) <= sent + 1:
                return False
            if not (healthy := self.healthy()):
                time.sleep(_CHECK_AGAIN_S)
            return healthy

        if load.wait_until(serves, min(_GRACE_S, self._patience_s / 4)):
            return False
        # It may be waiting out TCP's back-off. But an engine that hangs for good often passes its check too.
        if self.healthy():
            load.wait_until(lambda: len(load.failures) > failed or serves(), self._patience_s)
            if serves():
                return False
        self._say(f"The engine is down. Running: {self._restart}")
        # Not waited for, since it may be the engine's own command line.
        restart, sent = self._start(self._restart), len(load.tokens)
        if not load.wait_until(lambda: restart.poll() or serves(), self._patience_s):
            raise LabError(f"the engine is still down {self._patience_s:g} s after its restart; see {self._log}")
        if restart.returncode:
            raise LabError(f"the engine's restart command exited with {restart.returncode}; see {self._log}")
        return True

    def _start(self, command: str) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            # As the file's own UTF-8, which the locale may have no way to spell.
            return subprocess.Popen(
                command.encode(), shell=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
