"""Runs each FOLDER=RANKS's example.py in forked processes, so that torch is imported only once for them all."""

import os
import runpy
import sys

import torch._dynamo  # as the first optimizer would
import torch.distributed as dist


def run(rank, size, folder, port):
    os.chdir(folder)
    if size > 1:
        # As under torchrun, whose own process holds the store.
        os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    runpy.run_path("example.py", run_name="__main__")


for folder, size in (argument.rsplit("=", 1) for argument in sys.argv[1:]):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    print(f"== {folder}", file=sys.stderr, flush=True)
    torch.multiprocessing.start_processes(run, (int(size), folder, store.port), int(size), start_method="fork")
