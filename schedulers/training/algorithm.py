"""How `stallscope train` meets a task and an algorithm."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stallscope.core.control.advice import Advisor


class Task(Protocol):
    """What is learnt. The built-in one is in text.py, and a config may name the user's own."""

    model: nn.Module

    def loss(self, shard: int, shards: int, index: int) -> Tensor:
        """The model's mean loss on batch `index` of that part of the data: the same batch on whichever rank."""

    def validation_loss(self) -> float:
        """Called in evaluation mode, without gradients."""


@dataclass(frozen=True)
class Setup:
    """The model is on its device, and starts out the same on every rank."""

    task: Task
    optimizer: torch.optim.Optimizer
    rank: int
    world_size: int
    steps: int  # the run ends when `Progress.steps` reaches this
    seed: int
    advisor: Advisor
    peers: tuple[str, ...] = ()  # every rank's address, if the config lists them


@dataclass(frozen=True)
class Progress:
    """`round` and `steps` are the same on every rank."""

    round: int
    steps: int  # optimizer steps so far; where ranks differ, their mean
    loss: float  # this rank's training loss in the round
    note: str = ""


class Algorithm(Protocol):
    """A module that `train` can run has `Settings`, a msgspec.Struct for its section of the config, and
    `start(setup, settings, saved)`, a context manager that gives an Algorithm. Leaving it without an error puts the
    result in every rank's model.

    `saved` is this rank's `state_dict()` of the round that is resumed, or None; the model and the optimizer are
    already restored. The default process group (gloo) is ready, except for DiLoCo, which makes its own.
    """

    def advance(self) -> Progress:
        """Train for one round. A checkpoint may follow it, on all ranks after the same round."""

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs beside the model and the optimizer."""
