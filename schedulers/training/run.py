"""One rank of `stallscope train`: it resumes, advances the algorithm, and saves."""

import fcntl
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from stallscope.core.control.advice import Advisor
from stallscope.core.errors import InputError
from stallscope.core.toml_files import convert

from ..diloco import addresses
from .algorithm import Algorithm, Progress, Setup
from .building import build_optimizer, build_task
from .checkpoints import Checkpoints, write_whole
from .config import Config
from .rate import FallingRate

_KEPT_TOGETHER = 3  # ranks that must resume from the same round may be a checkpoint or two apart


@dataclass(frozen=True)
class Result:
    algorithm: str
    rank: int
    world_size: int
    resumed_round: int | None
    round: int
    steps: int
    validation_loss: float
    model: str


def train(config: Config, rank: int | None, state_dir: Path, report: Callable[[Progress], None]) -> Result:
    plugin = importlib.import_module(f"..{config.algorithm}.plugin", __package__)
    settings = convert(getattr(config, config.algorithm), plugin.Settings, f"[{config.algorithm}] ")
    rank, world_size = _place(config, rank)
    task = build_task(config)
    optimizer = build_optimizer(config, task)
    # DiLoCo's learners catch up from each other, and in gradient coding only the first rank has the weights.
    elastic, first_only = config.algorithm == "diloco", getattr(plugin, "ONLY_FIRST_RANK_SAVES", False)
    together, saves = not (elastic or first_only), rank == 0 or not first_only
    out = Path(config.out)
    checkpoints = Checkpoints(out, rank, _KEPT_TOGETHER if together else 2)
    with _claim(out, rank), Advisor(state_dir) as advisor:
        setup = Setup(task, optimizer, rank, world_size, config.steps, config.seed, advisor, config.peers)
        if not elastic:
            dist.init_process_group(
                "gloo", store=None if world_size > 1 else HashStore(), rank=rank, world_size=world_size
            )
        resumed = _common_round(checkpoints) if together else max(checkpoints.rounds() if saves else [], default=None)
        progress, saved = Progress(0, 0, float("nan")), None
        if resumed is not None:
            state = checkpoints.load(resumed)
            _restore(config, setup, state, checkpoints.path(resumed))
            progress, saved = Progress(resumed, state["steps"], float("nan"), "resumed"), state["algorithm"]
            report(progress)
        torch.manual_seed(hash((config.seed, rank, progress.round)))  # for dropout
        # DiLoCo's outer step multiplies the inner steps' noise, which only a falling rate takes out in the end.
        falls = (config.optimizer.schedule or ("linear" if elastic else "constant")) == "linear"
        rate = FallingRate(optimizer, config.steps) if falls else None
        with plugin.start(setup, settings, saved) as algorithm:
            while progress.steps < config.steps:
                if rate:
                    rate.step = progress.steps
                before, progress = progress, algorithm.advance()
                due = progress.steps // config.checkpoint_steps > before.steps // config.checkpoint_steps
                if saves and (elastic or due or progress.steps >= config.steps):
                    checkpoints.save(progress.round, _snapshot(config, setup, progress, algorithm))
                report(progress)
        model = out / f"rank{rank}-model.pt"
        weights = {name: tensor.cpu() for name, tensor in task.model.state_dict().items()}
        write_whole(model, weights, out / f"rank{rank}-partial")
    task.model.eval()
    with torch.no_grad():
        loss = float(task.validation_loss())
    return Result(config.algorithm, rank, world_size, resumed, progress.round, progress.steps, loss, str(model))


def _place(config: Config, rank: int | None) -> tuple[int, int]:
    """Listed peers take the place of a launcher's variables."""
    if not config.peers:
        own, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if rank not in (None, own):
            raise InputError('--rank needs the list of ranks in the config: peers = ["office", "attic"]')
        return own, world_size
    rank, places = addresses.find(config.peers, rank)
    host, port = places[0]
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(places)), MASTER_ADDR=host, MASTER_PORT=str(port))
    if not (interface := addresses.interface(places[rank][0])):
        raise InputError(f"rank {rank} is {config.peers[rank]}, which is not an address of this machine")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return rank, len(places)


def _claim(out: Path, rank: int) -> IO[bytes]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = (out / f"rank{rank}.lock").open("wb")
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise InputError(f"rank {rank} is already training in {out}") from None
    return lock


def _common_round(checkpoints: Checkpoints) -> int | None:
    own = torch.tensor(([-1] * _KEPT_TOGETHER * 2 + checkpoints.rounds())[-_KEPT_TOGETHER * 2 :])
    dist.all_gather(gathered := [torch.empty_like(own) for _ in range(dist.get_world_size())], own)
    held = [set(rounds.tolist()) - {-1} for rounds in gathered]
    common: set[int] = set.intersection(*held)
    # With a single one, the run ended while the ranks were writing their first.
    if not common and len(set.union(*held)) > 1:
        rounds = "; ".join(f"rank {rank} has {sorted(own) or 'none'}" for rank, own in enumerate(held))
        raise InputError(f"no checkpoint is on every rank ({rounds}). Restore the files, or set another `out`")
    return max(common, default=None)


def _kind(config: Config, setup: Setup) -> str:
    """What a resumed run must have in common with the saved one."""
    weights = sum(parameter.numel() for parameter in setup.task.model.parameters())
    return f"{config.algorithm} with {type(setup.optimizer).__name__} on {setup.world_size} ranks and {weights} weights"


def _snapshot(config: Config, setup: Setup, progress: Progress, algorithm: Algorithm) -> dict[str, Any]:
    return {
        "kind": _kind(config, setup),
        "steps": progress.steps,
        "model": setup.task.model.state_dict(),
        "optimizer": setup.optimizer.state_dict()["state"],
        "algorithm": algorithm.state_dict(),
    }


def _restore(config: Config, setup: Setup, state: dict[str, Any], path: Path) -> None:
    if state.get("kind") != _kind(config, setup):
        raise InputError(f"{path} is of {state.get('kind')}, and this run is {_kind(config, setup)}. Set another `out`")
    try:
        setup.task.model.load_state_dict(state["model"])
    except RuntimeError as error:
        raise InputError(f"{path} is of a model with other layers. For a new run, set another `out`") from error
    # The rates stay those of the config, which may have been changed on purpose.
    setup.optimizer.load_state_dict(setup.optimizer.state_dict() | {"state": state["optimizer"]})
