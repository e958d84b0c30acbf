"""`stallscope train`, called in processes that have torch imported already."""

import contextlib
import json
import math
import os
import signal
import sys

import pytest
import torch

from stallscope.core.errors import InputError
from stallscope.schedulers.training.checkpoints import Checkpoints
from stallscope.schedulers.training.config import load_config
from stallscope.schedulers.training.rate import FallingRate
from support import wait_for
from support.agents import free_port
from support.ranks import Rank

TINY = "[model]\nlayers = 1\nwidth = 16\ncontext = 8\nbatch = 4\n"
SECTIONS = "[diloco]\nkind = 'fixed'\nh_min = 5\nh_max = 5\npatience_s = 60\n"


def command(config, rank, dies_saving=None):
    """The exit status, the output and the messages."""
    from stallscope.cli.main import main

    def cut_short(content, file, save=torch.save):
        if content["state"]["steps"] == dies_saving:
            file.write(b"PK half a checkpoint")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        save(content, file)

    if dies_saving:
        torch.save = cut_short
    streams = [config.with_name(f"{name}{rank}") for name in ("output", "messages")]
    for number, path in enumerate(streams, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.argv = ["stallscope", "train", str(config), "--rank", str(rank), "--json"]
    try:
        main()
    except SystemExit as exit:
        return exit.code, *(path.read_text() for path in streams)


def write(folder, text, ranks=1):
    folder.mkdir(exist_ok=True)
    (folder / "text").write_text("the quick brown fox jumps over the lazy dog. " * 10)
    peers = [f"127.0.0.1:{free_port()}" for _ in range(ranks)] if ranks > 1 else []
    (folder / "job.toml").write_text(f"peers = {peers}\n{text}")
    return folder / "job.toml"


def train(config, ranks=1):
    with contextlib.ExitStack() as stack:
        started = [Rank(command, config, rank) for rank in range(ranks)]
        for rank in started:
            stack.callback(rank.kill)
        outcomes = [rank.result() for rank in started]
    assert [status for status, _, _ in outcomes] == [0] * ranks, outcomes
    return [json.loads(output) for _, output, _ in outcomes]


NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("algorithm", ["diloco", "loscar", "coding"])
def test_each_algorithm_learns_and_goes_on_when_given_more_steps(tmp_path, algorithm, device):
    results = []
    for steps in (10, 60):
        text = f"data = 'text'\nalgorithm = '{algorithm}'\ndevice = '{device}'\nsteps = {steps}\n{TINY}{SECTIONS}"
        results.append(train(write(tmp_path, text, 2), 2))
    first, second = (ranks[0] for ranks in results)
    assert (first["resumed_round"], second["resumed_round"]) == (None, first["round"])
    assert second["validation_loss"] < math.log(256)
    assert results[1][1]["validation_loss"] == pytest.approx(second["validation_loss"])
    assert "places" in torch.load(second["model"])


def test_a_kill_during_a_checkpoint_changes_nothing_in_the_end(tmp_path):
    text = f"data = 'text'\nsteps = 20\n{TINY}{SECTIONS}"
    (whole,) = train(write(tmp_path / "whole", text))
    config = write(tmp_path / "killed", text)
    killed = Rank(command, config, 0, dies_saving=15).process
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    (resumed,) = train(config)
    assert (resumed["resumed_round"], resumed["validation_loss"]) == (2, whole["validation_loss"])

    config.write_text(config.read_text().replace("width = 16", "width = 32"))
    status, _, messages = Rank(command, config, 0).result()
    assert status == 2
    assert "another `out`" in messages


def test_a_task_of_the_users_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "class Line:\n"
        "    def __init__(self, device):\n"
        "        print('chatter')\n"
        "        self.model = torch.nn.Linear(1, 1)\n"
        "    def loss(self, *_):\n"
        "        return (self.model(torch.ones(1)) - 3).square().sum()\n"
        "    validation_loss = loss\n"
    )
    text = f"task = 'mine.py:Line'\nsteps = 100\n[optimizer]\nkind = 'SGD'\n{SECTIONS}"
    assert train(write(tmp_path, text))[0]["validation_loss"] < 1e-3


AWKWARD = """
import torch
from torch import nn

class Task:
    def __init__(self, device):
        self.model = nn.Sequential(nn.Embedding(9, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 9))
        self.model[3].weight = self.model[0].weight
        self.model[3].bias.requires_grad_(False)
        self.model.unused = nn.Parameter(torch.tensor(1.0))
        self.model.bfloat16()

    def loss(self, *_):
        return nn.functional.cross_entropy(self.model(torch.arange(9)), torch.arange(9).roll(1))

    validation_loss = loss
"""


@pytest.mark.parametrize("algorithm", ["diloco", "loscar", "coding"])
def test_tied_frozen_and_unused_weights_in_16_bits_with_batch_norm(tmp_path, algorithm):
    (tmp_path / "mine.py").write_text(AWKWARD)
    text = f"task = 'mine.py:Task'\nalgorithm = '{algorithm}'\nsteps = 100\n[optimizer]\nkind = 'adamw'\nlr = 0.15\n"
    results = train(write(tmp_path, f"{text}[diloco]\npatience_s = 60", 2), 2)
    first, second = (torch.load(result["model"]) for result in results)
    assert results[0]["validation_loss"] < 1  # from 2.2 by chance; tied weights allow about 0.7
    assert torch.equal(first["0.weight"], second["3.weight"])
    assert first["0.weight"].dtype == torch.bfloat16
    assert algorithm == "coding" or torch.equal(first["1.running_var"], second["1.running_var"])


@pytest.mark.parametrize(("algorithm", "others_status"), [("diloco", 130), ("loscar", 1), ("coding", 1)])
def test_ctrl_c_ends_a_rank_cleanly_and_the_other_does_not_hang(tmp_path, algorithm, others_status):
    config = write(tmp_path, f"data = 'text'\nalgorithm = '{algorithm}'\nsteps = 999_999\n{TINY}{SECTIONS}", 2)
    with contextlib.ExitStack() as stack:
        first, second = (Rank(command, config, rank) for rank in range(2))
        for rank in (first, second):
            stack.callback(rank.kill)
        wait_for(Checkpoints(tmp_path / "job-run", 0).rounds)
        first.signal(signal.SIGINT)
        status, _, messages = first.result()
        assert (status, "interrupted. Run it again" in messages) == (130, True), messages
        first.process.join()
        if algorithm == "diloco":
            wait_for(lambda: "merged - 5 steps" in (tmp_path / "messages1").read_text())
            second.signal(signal.SIGINT)
        status, _, messages = second.result()
        assert (status, "Run it again to resume" in messages) == (others_status, True), messages


def test_a_killed_learner_that_lost_its_checkpoints_catches_up(tmp_path):
    config = write(tmp_path, f"data = 'text'\nsteps = 999_999\n{TINY}{SECTIONS.replace('= 60', '= 2')}", 2)
    own = Checkpoints(tmp_path / "job-run", 0)
    with contextlib.ExitStack() as stack:
        first, second = (Rank(command, config, rank) for rank in range(2))
        for rank in (first, second):
            stack.callback(rank.kill)
        wait_for(own.rounds)
        first.kill()
        wait_for(lambda: "merged - 5 steps" in (tmp_path / "messages1").read_text())
        lost = own.rounds()
        for round in lost:
            own.path(round).unlink()
        stack.callback(Rank(command, config, 0).kill)
        wait_for(lambda: "caught up" in (tmp_path / "messages0").read_text())
        assert min(own.rounds()) > max(lost)


def test_the_rate_rises_and_then_falls_to_nothing():
    optimizer = torch.optim.SGD([torch.zeros(1)], 2.0)
    rate, rates = FallingRate(optimizer, 1000), []
    for rate.step in (0, 24, 500, 999, 1200):
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.04, 1, 1, 0.002, 0])


def test_damaged_and_foreign_checkpoints_are_refused(tmp_path):
    checkpoints = Checkpoints(tmp_path, 0)
    for round in (1, 2, 3):
        checkpoints.save(round, {"weights": torch.ones(1000)})
    assert checkpoints.rounds() == [2, 3]
    checkpoints.path(3).write_bytes(checkpoints.path(3).read_bytes()[:2000])
    torch.save({"format": 2}, checkpoints.path(2))
    for round, message in ((3, "damaged"), (2, "format 2")):
        with pytest.raises(InputError, match=message):
            checkpoints.load(round)


def test_a_config_as_people_type_it(tmp_path):
    config = write(tmp_path, "")
    config.write_text(
        '\ufeffData = "text"\r\nalgorithm = "DiLoCo"\r\ncheckpoint-steps = "7"\r\n[Model]\r\nWidth = 32\r\n'
    )
    found = load_config(config)
    assert (found.algorithm, found.checkpoint_steps, found.model.width) == ("diloco", 7, 32)
    assert (found.data, found.out) == (str(tmp_path / "text"), str(tmp_path / "job-run"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "either data"),
        ("data = text", "not valid TOML"),
        ("data = 'text'\nstpes = 5", "did you mean 'steps'"),
        ("data = 'text'\nsteps = 0", "steps: Expected `int` >= 1"),
        ("data = 'text'\nalgorithm = 'adam'", "one of coding, diloco, loscar"),
        ("data = 'text'\n[model]\nheads = 5", "must divide"),
        ("data = 'text'\n[optimizer]\nlr = nan", "optimizer.lr"),
        ("data = 'text'\n[model]\ncontext = 32768\nbatch = 65536", "takes at least 20,480 GiB"),
        ("data = 'text'\n[loscar]\ndensity = 0.1", 'only with algorithm = "loscar"'),
    ],
)
def test_a_wrong_config_is_told_why(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path, text))
