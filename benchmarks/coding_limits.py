"""What pipelined coding can gain at best, simulated in one process: without a wire, a clock or any overhead.

    STALLSCOPE_PUBLIC_DATA=DIR python benchmarks/coding_limits.py

The setting is that of coding_stragglers.py: six workers, two stragglers, and logistic regression on a9a.
"""

import statistics

import a9a
import numpy as np
import torch
from coding_stragglers import BATCH, TARGET

from stallscope.schedulers.coding.codes import Code, Scheme

CODE = Code(Scheme.PIPELINED_CR, workers=6, stragglers=2)
ON_TIME = CODE.workers - CODE.stragglers


def step_time(evaluations, waits_for, mean_delay, carried_over):
    """In evaluations. With `carried_over`, a late worker ends its evaluation before it takes the newest weights."""
    delays = np.random.default_rng(0).exponential(mean_delay, (5000, CODE.workers))
    now, free = 0.0, np.zeros(CODE.workers)
    for delay in delays:
        starts = np.maximum(free, now) if carried_over else np.full(CODE.workers, now)
        first_ends = starts + 1 + delay
        now = np.sort(first_ends + evaluations - 1)[waits_for - 1]
        # Classic coding gives up its further evaluations once the step is over.
        further = np.clip(np.ceil(now - first_ends - 1e-9), 0, evaluations - 1)
        free = np.where(starts < now, first_ends + further, free)
    return now / len(delays)


def steps_to_target(data, held_out, pipelined, rate, seed):
    random, shards = np.random.default_rng(seed), a9a.even_shards(data, CODE.workers, seed)
    model, held = a9a.logistic_model(), torch.zeros(CODE.workers, CODE.copies, a9a.FEATURES + 1)
    for step in range(2000):
        slots = ([step % CODE.copies] if step else range(CODE.copies)) if pipelined else [0]
        for worker in range(CODE.workers):
            for slot in slots:
                loss = a9a.loss(model, data, random.choice(shards[CODE.partitions(worker)[slot]], BATCH))
                held[worker, slot] = torch.cat(
                    [each.flatten() for each in torch.autograd.grad(loss, model.parameters())]
                )
        used = held[random.permutation(CODE.workers)[:ON_TIME]] if pipelined else held[:, :1]
        with torch.no_grad():
            change = rate * used.mean((0, 1))
            model.weight -= change[:-1]
            model.bias -= change[-1:]
            if a9a.loss(model, held_out) <= TARGET:
                return step + 1
    return float("inf")


def main():
    print("mean delay: dgd's and gc-cr's step time over pipelined-cr's, if each step starts afresh; and as it is")
    for mean_delay in (0.5, 1, 1.4, 2, 4):
        ratios = []
        for carried_over in (False, True):
            shapes = ((1, ON_TIME), (1, CODE.workers), (CODE.copies, ON_TIME))
            own, *others = (step_time(*shape, mean_delay, carried_over) for shape in shapes)
            ratios.append(" ".join(f"{other / own:.2f}" for other in others))
        print(f"  {mean_delay:<4} {ratios[0]};  {ratios[1]}")
    torch.set_num_threads(1)
    data, held_out = a9a.load(), [column[:2048] for column in a9a.load("a9a.t.gz")]
    print("rate: the median steps of dgd and of pipelined-cr, over three seeds")
    for rate in (0.1, 0.5, 1, 1.5):
        steps = [
            statistics.median(steps_to_target(data, held_out, pipelined, rate, seed) for seed in range(3))
            for pipelined in (False, True)
        ]
        print(f"  {rate:<4} {steps[0]} {steps[1]}")


if __name__ == "__main__":
    main()
