"""An event loop whose clock jumps over every wait. Loopback delivers at once, so real sockets work under it."""

import asyncio
import selectors


class _Selector(selectors.DefaultSelector):
    now_s = 1000.0

    def select(self, timeout=None):
        # On a busy machine the kernel may put off a delivery, so a long wait is skipped in small steps.
        if not (events := super().select(0)) and timeout != 0:
            self.now_s += min(timeout or 0.01, 0.01)
        self.now_s += 1e-5
        return events


class SkippingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(selector := _Selector())
        self.time = lambda: selector.now_s

    def skip(self, seconds):
        """As if the process had not been run for so long."""
        self._selector.now_s += seconds

    def run_in_executor(self, executor, function, *arguments):
        (done := self.create_future()).set_result(function(*arguments))
        return done
