"""Two ranks under PyTorch's own tools. Rank 1 pauses once, and in the end leaves rank 0 alone in a collective."""

import os
import pickle
import sys
import time
from pathlib import Path

os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"

import torch
from torch import distributed

out, rank = Path(sys.argv[1]), 0 if os.fork() else 1
distributed.init_process_group("gloo", f"file://{out}/store", rank=rank, world_size=2)
tensor = torch.ones(64)
with torch.profiler.profile(record_shapes=True) as profile:
    for step in range(80):
        time.sleep(2 if (rank, step) == (1, 40) else 0.005)
        distributed.all_reduce(tensor * 2)
profile.export_chrome_trace(str(out / "traces" / f"rank{rank}.json"))

distributed.barrier()
# gloo's thread marks an operation as finished only after the call has returned.
while not all(entry["retired"] for entry in pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]):
    time.sleep(0.01)
if rank == 0:
    distributed.all_gather([tensor.clone(), tensor.clone()], tensor, async_op=True)
(out / "dumps" / f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
if rank == 1:
    while not (out / "dumps" / "trace_0").exists():
        time.sleep(0.01)
else:
    os.wait()
os._exit(0)
