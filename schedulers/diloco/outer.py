"""The shared weights, and the outer optimizer: SGD with Nesterov momentum on the mean of the learners' changes."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..training.flat import flatten, running_statistics, trainable, unflatten_into
from . import lineage
from .board import Plan
from .lineage import Version


class Outer:
    """It lives in main memory, so a GPU holds nothing more than without DiLoCo.

    In `weights`, running statistics follow the parameters. They are only averaged: momentum could make a variance
    negative.
    """

    def __init__(self, model: nn.Module, version: Version, lr: float, momentum: float, momentum_steps: int) -> None:
        self._model, self._lr, self._momentum, self._momentum_steps = model, lr, momentum, momentum_steps
        self._parameters, self.version = trainable(model), version
        self.weights = flatten(self._tensors(), "cpu")
        self.velocity = self.weights.new_zeros(sum(parameter.numel() for parameter in self._parameters))

    def change(self) -> Tensor:
        """The pseudo-gradient."""
        tensors = self._tensors()
        change, sizes = flatten(tensors, "cpu").neg_(), [tensor.numel() for tensor in tensors]
        for own, shared, tensor in zip(change.split(sizes), self.weights.split(sizes), tensors, strict=True):
            own.add_(shared.to(tensor.dtype))  # what a 16-bit model lost in rounding is no change of its own
        if not change.sum().isfinite():
            raise FloatingPointError("this learner's weights are no longer finite, so they are kept out of the merge")
        return change

    def load(self) -> None:
        """Puts the shared weights into the model."""
        unflatten_into(self.weights, self._tensors())

    def merge(self, plan: Plan, rank: int) -> dict[int, int]:
        """Gives the steps that went in, by rank. If a collective fails, nothing has changed."""
        # Fresh learners all hold no work, and those that have begun to train name the weights to start from.
        entries = sorted(plan.entries, key=lambda entry: not entry.steps)
        versions = [entry.version for entry in entries]
        shares = lineage.shares(versions)
        # A change to weights that the others have left behind points the wrong way.
        steps = {entry.rank: entry.steps for entry in entries if entry.steps and entry.version.id in shares}
        weights, velocity, merged = self.weights, self.velocity, lineage.successor(plan.id, versions, steps)
        if len({version.id for version in versions}) > 1:
            sender = next(entry.rank for entry in entries if entry.version.id == self.version.id)
            share = shares.get(self.version.id, 0.0) if sender == rank else 0.0
            weights, velocity = _summed(weights * share), _summed(velocity * share)
        if steps:
            change = (
                self.change().mul_(steps[rank] / sum(steps.values())) if rank in steps else torch.zeros_like(weights)
            )
            # Early changes are large and soon outdated, and carrying them further does lasting harm.
            momentum = self._momentum * merged.mean_steps / max(self._momentum_steps, merged.mean_steps)
            learnt = _summed(change)[: len(velocity)]
            velocity.mul_(momentum).add_(learnt)
            learnt.add_(velocity, alpha=momentum).mul_(self._lr)
            weights.sub_(change)
        self.weights, self.velocity, self.version = weights, velocity, merged
        self.load()
        return steps

    def _tensors(self) -> list[Tensor]:
        return self._parameters + running_statistics(self._model)  # `model.to` puts new buffers in place of the old


def _summed(vector: Tensor) -> Tensor:
    dist.all_reduce(vector)
    return vector
