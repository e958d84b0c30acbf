"""The Python calls that sit in other people's loops."""

import time

import torch
import torch.distributed as dist

from stallscope import tracer
from stallscope.core.control.advice import Advisor, report_serving_pressure
from stallscope.schedulers.coding import GradientCoding
from stallscope.schedulers.diloco import DiLoCo, Policy
from stallscope.schedulers.loscar import Loscar

from ..tracer_switch import real_agent
from .timing import call_s, show, until_s


def marks_and_advice() -> None:
    with real_agent() as state_dir, Advisor() as advisor:

        def hold() -> None:
            with advisor.hold(None, "a request"):
                pass

        until_s(lambda: tracer.connect(state_dir))
        until_s(advisor.nodes)
        show("tracer.step", call_s(lambda: tracer.step(1).end()))
        show("tracer.request", call_s(lambda: tracer.request().end()))
        with tracer.request() as request:
            show("Request.token", call_s(request.token))
        show("Advisor.local", call_s(advisor.local))
        show("Advisor.hold", call_s(hold))
        show("report_serving_pressure", call_s(lambda: report_serving_pressure(0.5)))


def training_steps() -> None:
    """On one rank, so that what is timed is the wrapper's own work. Merges and rounds are part of the mean."""
    torch.set_num_threads(1)
    for width, steps in ((32, 512), (1024, 64)):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
        size = f"{sum(parameter.numel() for parameter in model.parameters()):,} weights"
        bare_s = _bare(model, steps)
        show(f"a plain SGD step, {size}", bare_s)
        for name, wrapped in (("DiLoCo, merging every 32", _diloco), ("Loscar", _loscar), ("GradientCoding", _coding)):
            step_s = wrapped(model, steps)
            show(f"  {name}", step_s, f"{step_s / bare_s:.2f}x")


def _loss(model: torch.nn.Module, *_: int) -> torch.Tensor:
    return model(torch.randn(64, model[0].in_features)).square().mean()


def _sgd(model: torch.nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), 1e-4)


def _steps_s(model: torch.nn.Module, optimizer: torch.optim.SGD, steps: int) -> float:
    began_s = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        _loss(model).backward()
        optimizer.step()
    return (time.perf_counter() - began_s) / steps


def _bare(model: torch.nn.Module, steps: int) -> float:
    _steps_s(model, _sgd(model), 8)
    return _steps_s(model, _sgd(model), steps)


def _diloco(model: torch.nn.Module, steps: int) -> float:
    with DiLoCo(model, _sgd(model), policy=Policy(kind="fixed", h_min=32, h_max=32)) as diloco:
        began_s = time.perf_counter()
        for _ in range(steps):
            (loss := _loss(model)).backward()
            diloco.step(loss)
        return (time.perf_counter() - began_s) / steps


def _loscar(model: torch.nn.Module, steps: int) -> float:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with Loscar(model, optimizer := _sgd(model)):
        step_s = _steps_s(model, optimizer, steps)
    dist.destroy_process_group()
    return step_s


def _coding(model: torch.nn.Module, steps: int) -> float:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    optimizer = _sgd(model)
    with GradientCoding(model, _loss, stragglers=0) as coding:
        began_s = time.perf_counter()
        for _ in coding.steps(steps):
            optimizer.step()
        step_s = (time.perf_counter() - began_s) / steps
    dist.destroy_process_group()
    return step_s
