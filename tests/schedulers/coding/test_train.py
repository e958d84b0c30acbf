"""Both algorithms that need every rank at the start, through what `stallscope train` calls."""

import os

import pytest
import torch.distributed as dist

from stallscope.schedulers.training.config import load_config
from stallscope.schedulers.training.run import train
from support.ranks import free_port, run_ranks

TASK = """
from support import regression

class Task:
    def __init__(self, device):
        self.model = regression.learner(0, device)[0]

    def loss(self, shard, shards, index):
        return regression.loss(self.model, 0, index * shards + shard)

    def validation_loss(self):
        return regression.loss(self.model, 0, 10**6).item()
"""
SECTIONS = {"coding": 'scheme = "Pipelined-CR"\nround_steps = 4', "loscar": 'merge = "Blocking"\ndensity = 0.5'}


def start_and_resume(rank, folder, ports):
    results = {}
    for algorithm, section in SECTIONS.items():
        for again in (False, True, True):
            # On a busy machine, a round of LOSCAR may go far past the steps that were asked for.
            steps = results[algorithm][0].steps + 54 if again else 6
            path = folder / f"{algorithm}{rank}.toml"
            keys = f'algorithm = "{algorithm}"\nsteps = {steps}\ntask = "task.py:Task"\nout = "{algorithm}"'
            path.write_text(f"{keys}\n[optimizer]\nclip = 0\nlr = 0.05\n[{algorithm}]\n{section}")
            os.environ["MASTER_PORT"] = str(ports.pop())
            results.setdefault(algorithm, []).append(train(load_config(path), None, folder, lambda progress: None))
            dist.barrier()
            dist.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train")
    (folder / "task.py").write_text(TASK)
    return run_ranks(start_and_resume, 3, folder, [free_port() for _ in range(6)], group=False)


@pytest.mark.parametrize("algorithm", SECTIONS)
def test_a_run_learns_resumes_and_ends_with_one_model(ranks, algorithm):
    short, longer, finished = ranks[0][algorithm]
    assert (short.resumed_round, longer.resumed_round, finished.resumed_round) == (None, short.round, longer.round)
    assert longer.steps == finished.steps >= 60
    assert longer.validation_loss < short.validation_loss / 100
    assert finished.validation_loss == pytest.approx(longer.validation_loss)
    assert {found[algorithm][1].validation_loss for found in ranks} == {longer.validation_loss}
