"""A DiLoCo learner with a small real model, whose steps follow its lab node's clock. It trains until its input ends."""

import json
import select
import sys
import time

import torch

from stallscope.lab.silicon import Silicon
from stallscope.schedulers.diloco import DiLoCo, Policy

STEP_S = 0.05


def main(rank, advice, *peers):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(16384, 64), torch.nn.Linear(64, 1))  # 4 MB to merge
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    policy, silicon = Policy(h_min=60, h_max=160), Silicon.of_this_node()
    with DiLoCo(model, optimizer, peers, int(rank), policy=policy, advice=advice == "True") as diloco:
        print("training", flush=True)
        while not select.select([sys.stdin], [], [], 0)[0]:
            with silicon.compute("gpu", STEP_S):
                tokens = torch.randint(256, (32,))
                loss = (model(tokens)[:, 0] - tokens / 256).square().mean()
                loss.backward()
            began_s = time.time()
            if merge := diloco.step(loss):
                line = {"span_s": (began_s, time.time()), "reason": merge.reason, "steps": sum(merge.merged)}
                print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
