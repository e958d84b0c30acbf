"""A traced server without torch, which would take most of the CPU. A line on its input asks for a burst."""

import os
import select
import sys
import time

from stallscope import tracer
from stallscope.tracer.events import Op, Type
from stallscope.tracer.recorder import Subject, process_recorder
from stallscope.tracer.ring import SLOTS

WORK_S, REST_S = 20, 6  # the rest is long enough for the holds to end


def step(recorder, operations):
    with tracer.step(1):
        for _ in range(operations):
            subject = Subject(number := next(recorder.ids), 4096, seq=number, note=1)
            subject.op = Op.ALL_REDUCE
            recorder.write(Type.CALL, subject)
            recorder.write(Type.DONE, subject)


def main():
    recorder = process_recorder()
    recorder.start()
    group = {"job": str(os.getpid()), "world": "", "generation": 0, "name": "0", "backend": "none"}
    recorder.note("group", ranks=[0], rank=0, **group)
    print(recorder.ring.fd, flush=True)
    started_s = time.monotonic()
    while True:
        if select.select([sys.stdin], [], [], 0.1)[0]:
            sys.stdin.readline()
            step(recorder, SLOTS * 6 // 10)
            print("written", flush=True)
        elif (time.monotonic() - started_s) % (WORK_S + REST_S) < WORK_S:
            step(recorder, 10)


main()
