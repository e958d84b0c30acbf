"""Runs real models side by side under Poisson load, through the Scheduler, and writes down every batch."""

import contextlib
import functools
import os
import random
import statistics
import time

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from stallscope.schedulers.inference import Refused, Scheduler

# Fixed before anything was tuned. The offline model is trained on the first two alone.
OLD, NEW = ("resnet", "distilbert"), ("vit", "roberta", "smollm2")
CHECKPOINTS = {
    "resnet": "microsoft/resnet-50",
    "distilbert": "distilbert/distilbert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "roberta": "FacebookAI/roberta-base",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
MAX_BATCH = 4
OFFERED_LOAD = 0.7  # seconds of work a second, if each request ran alone
DEADLINE_S = 5.0


@functools.cache
def build(name, on_gpu):
    side = 224 if on_gpu else 64
    network = transformers.AutoModel.from_pretrained(CHECKPOINTS[name], dtype=torch.float32)
    network = network.to("cuda" if on_gpu else "cpu").eval()
    for weight in network.parameters():
        weight.data = weight.data.clone()  # as mapped from the file, they are not aligned
    options = {"vit": {"interpolate_pos_encoding": True}, "smollm2": {"use_cache": False}}.get(name, {})
    # On a GPU a request is several samples, or the time would go to launching kernels and not to running them.
    if name in ("resnet", "vit"):
        example = torch.randn(16 if on_gpu else 1, 3, side, side, device=network.device)
    else:
        example = torch.randint(5, 1000, (16, 256) if on_gpu else (1, 16), device=network.device)

    def model(batch):
        output = network(batch.flatten(0, 1), **options).last_hidden_state
        return output.flatten(1)[:, :8].reshape(len(batch), -1)

    return model, example, sum(weight.numel() for weight in network.parameters() if weight.shape[0] < 20_000)


def record(device, seconds, seed, tolerance):
    if device == "cpu":
        # Both batches on one core: on cores of their own they would hardly meet.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    reports, latencies_s, chance, models = [], [], random.Random(seed), {}
    trace = {"device": torch.cuda.get_device_name() if device == "cuda" else "one CPU core", "seed": seed, "models": {}}
    with Scheduler(device, tolerance=tolerance, on_batch=reports.append) as scheduler:
        for name in OLD + NEW:
            model, example, weights = build(name, device == "cuda")
            scheduler.add(name, model, max_batch=MAX_BATCH, example=example)
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                model(example[None])
            models[name] = example
            trace["models"][name] = {
                "new": name in NEW,
                "item_size": example.numel(),
                "flops": counter.get_total_flops(),
                "weight_bytes": 4 * weights,
                "solo_s": [solo_s(model, example, items) for items in range(1, MAX_BATCH + 1)],
            }
        for phase, names in (("old", OLD), ("all", OLD + NEW)):
            mean_s = statistics.mean(trace["models"][name]["solo_s"][0] for name in names)
            trace[f"{phase}_began_s"] = due_s = time.monotonic()
            end_s = due_s + seconds * (0.25 if phase == "old" else 0.75)
            while (due_s := due_s + chance.expovariate(OFFERED_LOAD / mean_s)) < end_s:
                time.sleep(max(due_s - time.monotonic(), 0))
                name = chance.choice(names)
                with contextlib.suppress(Refused):
                    future = scheduler.submit(name, models[name], DEADLINE_S)
                    future.add_done_callback(lambda _, due_s=due_s: latencies_s.append(time.monotonic() - due_s))
    trace |= {"tolerance": tolerance, "latencies_s": latencies_s}
    trace["batches"] = [
        {
            "model": report.work.model,
            "items": report.items,
            "began_s": report.began_s,
            "ended_s": report.ended_s,
            "following": report.following,
            "expected_s": report.forecast.expected_s,
            "upper_s": report.forecast.upper_s,
        }
        for report in sorted(reports, key=lambda report: report.began_s)
    ]
    return trace


def solo_s(model, example, items):
    """The offline profile, which every baseline is given, of the new models too."""
    batch, times_s = torch.stack([example] * items), []
    with torch.no_grad():
        for _ in range(7 if example.is_cuda else 3):
            began_s = time.monotonic()
            model(batch).cpu()
            times_s.append(time.monotonic() - began_s)
    return statistics.median(times_s)
