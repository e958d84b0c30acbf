"""DiLoCo's validation loss against data-parallel training's, on the very same batches.

    python benchmarks/diloco_quality.py TEXT [--steps N] [--seeds S...] [--period H] [--outer LR MOMENTUM STEPS]

DiLoCo runs in three processes. Unless `--free`, they keep in step, as idle nodes of one speed do, and so merge at
h_min. Data-parallel training is its exact equal in one process: the mean of the three gradients. It gets the best
of three rates, since its batch is three times as large.
"""

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
import torch._dynamo  # an optimizer imports it, and forked learners should not each pay for that

from stallscope.lab.cluster import free_port
from stallscope.schedulers.diloco import DiLoCo, Policy
from stallscope.schedulers.training.building import build_optimizer, build_task
from stallscope.schedulers.training.config import Config, Model, Optimizer
from stallscope.schedulers.training.rate import FallingRate

LEARNERS, LR = 3, 3e-3


def build(options, seed, lr):
    config = Config(data=options.text, seed=seed, model=Model(context=32, batch=8), optimizer=Optimizer(lr=lr))
    task = build_task(config)
    optimizer = build_optimizer(config, task)
    return task, optimizer, FallingRate(optimizer, options.steps)


def learner(options, seed, peers, rank):
    task, optimizer, rate = build(options, seed, LR)
    settings = {"policy": Policy(kind="forecast" if options.free else "fixed", h_min=options.period)}
    settings |= {"advice": False, "patience_s": 600}
    settings |= zip(("outer_lr", "outer_momentum", "momentum_steps"), options.outer, strict=False)
    total, step = LEARNERS * options.steps, 0
    with DiLoCo(task.model, optimizer, peers, rank, total_steps=total, **settings) as diloco:
        while not diloco.done:
            task.loss(rank, LEARNERS, step).backward()
            step += 1
            if diloco.step():
                rate.step = sum(diloco.merged) // LEARNERS
    assert options.free or diloco.merged == (options.steps,) * LEARNERS
    return task.validation_loss(), diloco.round, diloco.merged


def data_parallel(options, seed, lr):
    task, optimizer, _ = build(options, seed, lr)
    for step in range(options.steps):
        (sum(task.loss(rank, LEARNERS, step) for rank in range(LEARNERS)) / LEARNERS).backward()
        optimizer.step()
        optimizer.zero_grad()
    return task.validation_loss()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--period", type=int, help="in place of the h_min that grows")
    parser.add_argument("--outer", type=float, nargs=3, default=(), help="in place of the default outer step")
    parser.add_argument("--free", action="store_true", help="the default policy: each learner at its own pace")
    parser.add_argument("--alone", action="store_true", help="leave out data-parallel training")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for seed in options.seeds:
        peers = [f"127.0.0.1:{free_port()}" for _ in range(LEARNERS)]
        with ProcessPoolExecutor(LEARNERS, multiprocessing.get_context("fork")) as pool:
            (loss, merges, steps), *_ = pool.map(functools.partial(learner, options, seed, peers), range(LEARNERS))
            print(f"seed {seed}: DiLoCo {loss:.4f} after {merges} merges of {steps} steps", flush=True)
            if not options.alone:
                losses = list(pool.map(functools.partial(data_parallel, options, seed), (LR, 2 * LR, 4 * LR)))
                print(
                    f"  data-parallel {[round(each, 4) for each in losses]}: {loss / min(losses) - 1:+.1%}", flush=True
                )


if __name__ == "__main__":
    main()
