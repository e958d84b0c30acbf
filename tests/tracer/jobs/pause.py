"""Two ranks, of which the second sleeps for a second, once. For torchrun, or by itself."""

import os
import time

import ranks
import torch
import torch.distributed as dist


def main(rank):
    for step in range(40):
        time.sleep(1.0 if (step, rank) == (25, 1) else 0.005)
        dist.all_reduce(torch.ones(4))


if "RANK" in os.environ:
    dist.init_process_group("gloo")
    main(dist.get_rank())
    dist.destroy_process_group()
else:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks.start(main, 2)
