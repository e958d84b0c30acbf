"""What a rank does besides its operations: waiting for data, and ending."""

import subprocess
import sys

import pytest

from stallscope.tracer.events import Type
from stallscope.tracer.launch import traced_environment
from support.tracing import taking_rings

SCRIPT = """
import time, torch, torch.distributed as dist
class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 3
    def __getitem__(self, index):
        time.sleep(0.2 * (index == 1))
        return index
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for workers in 0, 1:
    print([int(item) for item in torch.utils.data.DataLoader(Items(), num_workers=workers)])
raise KeyError("a secret")
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    with taking_rings(folder) as traces:
        environment = traced_environment(folder, {"GLOO_SOCKET_IFNAME": "lo"})
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    (trace,) = traces  # the loader's worker makes no ring
    return trace, done


def test_each_wait_for_a_data_loader_is_recorded(job):
    trace, done = job
    assert done.stdout == "[0, 1, 2]\n" * 2
    events = [event for event in trace.events if event.type in (Type.LOAD_BEGIN, Type.LOAD_END)]
    # For each loader: its start, three batches, and the call that finds no more.
    assert [event.type for event in events] == [Type.LOAD_BEGIN, Type.LOAD_END] * 10
    assert [event.id for event in events[::2]] == [event.id for event in events[1::2]]
    assert events[5].boot_ns - events[4].boot_ns >= 200e6


def test_an_uncaught_exception_is_recorded_by_its_class_alone(job):
    trace, done = job
    assert (done.returncode, "KeyError: 'a secret'" in done.stderr) == (1, True)
    assert [trace.labels[event.note] for event in trace.events if event.type == Type.EXIT] == ["KeyError"]
    assert "secret" not in str(trace.notes)


def test_an_ordinary_end_has_no_exception_and_a_forked_child_does_not_end_for_its_parent(tmp_path):
    script = "import os, stallscope_tracer; stallscope_tracer.step(); os.fork() and os.wait()"
    with taking_rings(tmp_path) as traces:
        subprocess.run([sys.executable, "-c", script], env=traced_environment(tmp_path, {}), check=True)
    assert [event.note for trace in traces for event in trace.events if event.type == Type.EXIT] == [0]
