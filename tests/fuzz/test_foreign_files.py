"""Damaged profiler traces and Flight Recorder dumps of two ranks."""

import contextlib
import gzip
import json
import pickle

import pytest

from stallscope.analysis.as_json import as_json
from stallscope.analysis.as_text import as_text
from stallscope.analysis.explanation import explain
from stallscope.core.errors import InputError
from support.fuzzing import damaged_bytes, damaged_value, for_seeds

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def trace(rank, on_gpu):
    def event(name, category, late_us=0, **args):
        return {"name": name, "cat": category, "ts": 1e4 * step + late_us, "dur": 900.0, "tid": 1, "args": args}

    events = []
    for step in range(4):
        shapes = {"Input Dims": [[8, 8]], "Input type": ["float"], "Concrete Inputs": ["", "", str(1 - rank), "0"]}
        name = "allreduce" if step % 2 else ("send", "recv")[rank]
        events += [event("aten::mm", "cpu_op", -2000), event(f"c10d::{name}_", "cpu_op", **shapes)]
        events.append(event(f"{'nccl' if on_gpu else 'gloo'}:{name}", "user_annotation", 10, **shapes))
        if on_gpu:
            facts = {"Collective name": name, "In msg nelems": 64, "dtype": "Float", "Process Group Ranks": "[0, 1]"}
            events.append(event("cudaLaunchKernel", "cuda_runtime", 20, correlation=step))
            events.append(event("ncclKernel", "kernel", 30, correlation=step, **facts))
    distributed = {"rank": rank, "world_size": 2, "pg_config": [{"pg_name": "0", "ranks": [0, 1]}]}
    return {"traceEvents": events, "distributedInfo": distributed, "baseTimeNanoseconds": 18 * 10**17}


def dump(rank, messages):
    entries = [
        {
            "profiling_name": f"nccl:send {rank}->{1 - rank}" if messages and seq > 2 else "nccl:all_reduce",
            "time_created_ns": 18 * 10**17 + seq * 10**7,
            "process_group": ("0", "default"),
            "state": "completed" if seq < 3 else "scheduled",
            "is_p2p": messages and seq > 2,
            "timeout_ms": 600_000,
            "pg_id": 0,
            **dict.fromkeys(("collective_seq_id", "p2p_seq_id", "op_id"), seq),
        }
        for seq in range(1, 4 - rank)
    ]
    status = {"0": {"last_enqueued_collective": len(entries), "last_completed_collective": 2}}
    return {"version": "2.4", "entries": entries, "pg_config": {"0": {"ranks": "[0, 1]"}}, "pg_status": status}


def to_json(value):
    return json.dumps(value).encode()


@pytest.mark.parametrize(
    ("make", "encode"), [(trace, to_json), (dump, to_json), (dump, pickle.dumps)], ids=["trace", "dump", "pickle"]
)
def test_a_damaged_file_is_explained_or_left_out(tmp_path, make, encode):
    def explained(contents):
        for rank, content in enumerate(contents):
            (tmp_path / f"rank_{rank}").write_bytes(content)
        explanation = explain([tmp_path])
        as_text(explanation)
        return json.loads(json.dumps(as_json(explanation), allow_nan=False))

    def trial(chance):
        variant = chance.random() < 0.5
        files = [make(rank, variant) for rank in range(2)]
        for rank in chance.choices(range(2), k=chance.randint(1, 4)):
            files[rank] = damaged_value(chance, files[rank])
        contents = [gzip.compress(encode(file)) if chance.random() < 0.1 else encode(file) for file in files]
        with contextlib.suppress(InputError):
            explained([damaged_bytes(chance, each) if chance.random() < 0.15 else each for each in contents])

    for variant in (False, True):
        whole = explained([encode(make(rank, variant)) for rank in range(2)])
        assert (whole["warnings"], [rank["ops"] > 0 for rank in whole["ranks"]]) == ([], [True, True])
    for_seeds(30, trial)
