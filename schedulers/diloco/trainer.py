"""One learner of a DiLoCo run."""

import contextlib
import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor, nn

from stallscope.core.control.advice import Advisor, NodeState
from stallscope.core.errors import InputError

from ..training.flat import trainable
from . import addresses
from .board import BEAT_S, Board, Plan, Status, boot_s
from .group import Group
from .lineage import Version
from .meeting import Meeting, new_id
from .outer import Outer
from .policy import Learner, Policy, Reason, decide, in_round, step_worth
from .senses import Senses
from .settings import MOMENTUM_STEPS, OUTER_LR, OUTER_MOMENTUM

_MOST_FAILURES = 8
_LOSS_SMOOTHING = 0.1
_FROZEN_SAMPLES = 16  # of each tensor
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Merge:
    round: int
    reason: Reason
    learners: tuple[int, ...]  # the ranks that took part
    steps: dict[int, int]  # by rank: the steps that went in. A learner that only caught up has none
    merged: tuple[int, ...]  # by rank: all of its steps that the weights now hold


class DiLoCo:
    """Wraps one learner's model and inner optimizer. It builds torch's default process group itself.

    `peers` lists every learner as HOST[:PORT], in the same order everywhere; under torchrun it may be left out.
    `advice` is an Advisor, the local agent's folder, True for the default one, or False. `saved` is an earlier
    `state_dict()`. A learner that is silent for `patience_s` is left behind, and at the start the others are awaited
    for `start_s`. With `total_steps`, `done` turns true once the weights hold that many, from all learners together.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        peers: Sequence[str] = (),
        rank: int | None = None,
        *,
        policy: Policy | None = None,
        outer_lr: float = OUTER_LR,
        outer_momentum: float = OUTER_MOMENTUM,
        momentum_steps: int = MOMENTUM_STEPS,
        advice: Advisor | str | Path | bool = True,
        total_steps: int | None = None,
        saved: dict[str, Any] | None = None,
        patience_s: float = 5.0,
        start_s: float = 120.0,
    ) -> None:
        if dist.is_initialized():
            raise InputError(
                "DiLoCo rebuilds the process group as learners come and go: do not call init_process_group"
            )
        if not (0 < outer_lr < math.inf and 0 <= outer_momentum < 1):
            raise InputError(
                f"outer_lr must be above 0 and outer_momentum from 0 to under 1: {outer_lr}, {outer_momentum}"
            )
        if momentum_steps < 0:
            raise InputError(f"momentum_steps must not be negative, and is {momentum_steps}")
        if not (0.5 <= patience_s <= 86400 and start_s >= 0):
            raise InputError(f"patience_s must be 0.5 to 86400, and start_s at least 0: {patience_s}, {start_s}")
        if not trainable(model):
            raise InputError("the model has no parameter to train")
        self._optimizer, self._policy, self._total_steps = optimizer, policy or Policy(), total_steps or math.inf
        self._first_loss: float | None = None
        self._loss = math.nan
        with contextlib.ExitStack() as stack:
            self.rank, places, udp = addresses.meet(peers, rank)
            stack.enter_context(udp)
            self.world_size = len(places)
            outer_step = (float(outer_lr), float(outer_momentum), int(momentum_steps))
            self._outer = Outer(model, Version(new_id(), 0, (0,) * len(places)), *outer_step)
            if saved:
                self._restore(saved)
                self._outer.load()
            self._begin_round()
            if isinstance(advice, Advisor) or not advice:
                self._advisor = advice if isinstance(advice, Advisor) else None
            else:
                self._advisor = stack.enter_context(Advisor(None if advice is True else advice))
            self._senses = Senses(self._advisor, self._policy.alpha)
            job = _fingerprint(model, self._outer.weights.dtype, len(places), outer_step)
            self._board = Board(self.rank, places, udp, job, Status(self._outer.version), patience_s, self._senses.beat)
            stack.callback(self._board.close)
            self._meeting = Meeting(self._board)
            self._group = Group(self._board, addresses.interface(places[self.rank][0]))
            stack.callback(self._group.drop)
            self._unmerged = stack.enter_context(contextlib.ExitStack())
            self._ask_for_notice()
            self._join(start_s)
            self._stack = stack.pop_all()

    @property
    def round(self) -> int:
        return self._outer.version.round

    @property
    def merged(self) -> tuple[int, ...]:
        """By rank: how many of its steps the shared weights hold."""
        return self._outer.version.merged

    @property
    def done(self) -> bool:
        return sum(self.merged) >= self._total_steps

    def step(self, loss: Tensor | float | None = None) -> Merge | None:
        """Call after `backward`. It steps the optimizer, clears the gradients, and merges if it is time to."""
        self._optimizer.step()
        self._optimizer.zero_grad()
        return self.stepped(loss)

    def stepped(self, loss: Tensor | float | None = None) -> Merge | None:
        """In place of `step`, for a loop that steps the optimizer itself, as one with a GradScaler does."""
        self._sit_out_sleep()
        self._steps += 1
        policy, was = self._policy_now, self._gap
        self._gap += step_worth(self._senses.local().slowdown)
        if loss is not None and math.isfinite(value := loss.item() if isinstance(loss, Tensor) else loss):
            self._loss = value if math.isnan(self._loss) else self._loss + _LOSS_SMOOTHING * (value - self._loss)
            self._first_loss = self._loss if self._first_loss is None else self._first_loss
        others = self._meeting.learners()
        # The others may be waiting to hear just this, and would take more steps until the next beat.
        reason = decide(policy, [self._describe(urgent=was < policy.least <= self._gap), *others])
        last = sum(self.merged) + self._steps * (1 + sum(each.gap is not None for each in others)) >= self._total_steps
        if reason or last or self._gap >= policy.most or self._meeting.summons():
            return self._merge(reason)
        return None

    def state_dict(self) -> dict[str, Any]:
        """The latest merge. The tensors are not copies."""
        outer = self._outer
        return {"version": msgspec.to_builtins(outer.version), "weights": outer.weights, "velocity": outer.velocity}

    def finish(self) -> Merge | None:
        """Hands in the steps since the last merge, at the others' next one, and leaves. They go on without it."""
        with self._stack:
            merge = self._merge(None) if self._steps else None
            self._board.wait(self._meeting.settled, self._board.patience_s)
        return merge

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.finish()
        self._stack.close()

    def _restore(self, saved: dict[str, Any]) -> None:
        outer, version = self._outer, msgspec.convert(saved["version"], Version)
        if len(version.merged) != self.world_size or saved["weights"].shape != outer.weights.shape:
            raise InputError(
                f"the saved run has {len(version.merged)} learners and {saved['weights'].numel()} weights, "
                f"and this one has {self.world_size} and {outer.weights.numel()}"
            )
        outer.version = version
        outer.weights.copy_(saved["weights"])
        outer.velocity.copy_(saved["velocity"])

    def _join(self, start_s: float) -> None:
        """Gets the shared weights before the first step, so the models need not start out alike."""
        board = self._board

        def begun() -> list[Status]:
            return [status for status in board.present().values() if status and (status.plan or status.entry)]

        def all_here() -> bool:
            return len(board.present()) == self.world_size - 1

        if self.done:
            return
        # Those that have begun wait for this one from now on, so the rest get only a moment more.
        board.wait(lambda: board.strangers or all_here() or begun(), start_s)
        if begun():
            board.wait(all_here, 5 * BEAT_S)
        if board.strangers:
            raise InputError(
                f"learner {min(board.strangers)} has another model, list of peers or outer step. "
                "Frozen parameters do not travel, so every learner must load or seed them alike"
            )
        if not all_here():
            _log.warning("starting with %d of %d learners", len(board.present()) + 1, self.world_size)
        self._merge(None)

    def _begin_round(self) -> None:
        self._steps, self._gap, self._began_s = 0, 0.0, boot_s()
        self._first_loss = None
        self._policy_now = in_round(self._policy, self._outer.version)

    def _describe(self, urgent: bool = False) -> Learner:
        drop = 0.0 if self._first_loss is None else self._first_loss - self._loss
        learner = self._senses.added_to(Learner(self._gap, drop, boot_s() - self._began_s))
        self._board.post(urgent, learner=learner, node=self._senses.local().node)
        return learner

    def _merge(self, calls: Reason | None) -> Merge:
        self._outer.change()  # a learner that has diverged leaves before anyone counts on it
        with self._advisor.hold(None, f"merge {self.round + 1}") if self._advisor else contextlib.nullcontext():
            for failures in range(1, _MOST_FAILURES + 1):
                self._describe()
                self._meeting.enter(self._outer.version, self._steps, self._group.id, calls)
                plan = self._await_plan()
                try:
                    self._group.form(plan)
                    steps = self._outer.merge(plan, self.rank)
                    break
                except RuntimeError as error:
                    cause = str(error).partition("\n")[0]
                    if failures == _MOST_FAILURES:
                        raise ConnectionError(
                            f"{failures} merges in a row failed, though the learners hear each other. "
                            f"They need TCP between any two of them, on any port. The last error: {cause}"
                        ) from error
                    _log.warning("a merge failed, and is tried again: %s", cause)
                finally:
                    self._meeting.close(plan)
                self._group.drop()  # out here, since the error's traceback keeps the group's sockets open
        self._begin_round()
        # A collective that a sleep cut short would hold up the others, so its node's last merge is this one.
        sleepy = self._describe().state is NodeState.ABOUT_TO_SLEEP
        self._board.post(version=self._outer.version, entry=None, calls=None, away=sleepy)
        if sleepy:
            self._unmerged.close()
        return Merge(self.round, plan.reason, tuple(entry.rank for entry in plan.entries), steps, self.merged)

    def _await_plan(self) -> Plan:
        while not (self._board.wait(self._meeting.plan) and (plan := self._meeting.plan())):
            self._describe()
        return plan

    def _sit_out_sleep(self) -> None:
        while self._board.own.away:
            if self._board.wait(lambda: self._senses.local().state is not NodeState.ABOUT_TO_SLEEP):
                self._board.post(away=False)
                self._ask_for_notice()

    def _ask_for_notice(self) -> None:
        """A hold without changes lets the node sleep, but makes its agent leave a few seconds for a merge first."""
        if self._advisor:
            self._unmerged.enter_context(self._advisor.hold(None, "unmerged training", changes=()))


def _fingerprint(model: nn.Module, *settings: object) -> str:
    """What learners must have in common. Frozen parameters count in 16 bits, which some may keep them in."""
    digest = hashlib.sha256(repr(([tuple(each.shape) for each in trainable(model)], settings)).encode())
    for frozen in (each.detach().flatten() for each in model.parameters() if not each.requires_grad):
        sample = frozen[:: len(frozen) // _FROZEN_SAMPLES + 1]
        digest.update(repr(sample.to("cpu", torch.bfloat16).tolist()).encode())
    return digest.hexdigest()[:16]
