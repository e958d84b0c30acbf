"""The learning rate over a run."""

import torch

_WARM_UP_STEPS = 50


class FallingRate:
    """Sets the rate before each step of the optimizer: it rises briefly, then falls in a line to 0 at `steps`.

    Ranks take different numbers of steps, so after each round, set `step` to how far they have come together.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, steps: int) -> None:
        self.step, self._steps = 0, steps
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        optimizer.register_step_pre_hook(self._set)

    def _set(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        risen = (self.step + 1) / min(_WARM_UP_STEPS, self._steps / 10)
        share = max(min(risen, 1 - self.step / self._steps), 0)
        for group, peak in zip(optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * share
        self.step += 1
