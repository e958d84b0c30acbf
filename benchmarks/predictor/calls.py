"""python -m benchmarks.predictor.calls

The CPU time of the public calls, on small and large inputs.
"""

import contextlib
import itertools
import random
import statistics
import threading
import time

import torch

from stallscope.schedulers.inference import Predictor, Refused, Scheduler, Work


def report(label, call, rounds=30):
    times_s = []
    for _ in range(rounds):
        began_s = time.thread_time()
        call()
        times_s.append(time.thread_time() - began_s)
    print(f"{label:58} {statistics.median(times_s) * 1e6:8.0f} µs", flush=True)


def predictor_calls(models, running):
    predictor, chance, clock = Predictor(running + 1), random.Random(1), itertools.count(step=0.01)

    def work():
        return Work(f"model {chance.randrange(models)}", chance.randint(1, 64))

    runs = [predictor.begin(work(), next(clock)) for _ in range(running)]

    def observe():
        runs.append(predictor.begin(work(), next(clock)))
        predictor.end(runs.pop(0), next(clock))

    for _ in range(running + 15 * models):
        observe()
    size = f"{models} models, {running} running"
    report(f"Predictor.forecast, {size}", lambda: predictor.forecast(work(), next(clock)))
    report(f"Predictor.begin and end, {size}", observe)


def scheduler_calls(numbers, waiting):
    gate, item = threading.Event(), torch.zeros(numbers)

    def model(batch):
        gate.wait()
        return batch[:, 0]

    def submit(deadline_s=3600):
        with contextlib.suppress(Refused):
            futures.append(scheduler.submit("model", item, deadline_s))

    with Scheduler(concurrency=1, max_waiting=waiting + 30) as scheduler:
        scheduler.add("model", model)
        futures = []
        for _ in range(waiting + 1):
            submit()
        size = f"{numbers:,} numbers, {waiting} waiting"
        report(f"Scheduler.forecast, {size}", lambda: scheduler.forecast("model", item))
        report(f"Scheduler.submit, {size}", submit)
        report("  refused, since the queue is full", submit)
        for future in futures:
            future.cancel()
        gate.set()


if __name__ == "__main__":
    for shape in ((2, 1), (40, 1), (2, 200)):
        predictor_calls(*shape)
    for shape in ((16, 0), (1_000_000, 0), (16, 1000)):
        scheduler_calls(*shape)
