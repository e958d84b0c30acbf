"""The values that `policy` takes, as people type them."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stallscope.core.errors import InputError

from .times import parse_moment_ns

if TYPE_CHECKING:
    from stallscope.analysis.policy.model import ModelSize
    from stallscope.core.control.power_messages import Change

_UNITS = {"": 2**30, "g": 2**30, "gib": 2**30, "gb": 1e9, "m": 2**20, "mib": 2**20, "mb": 1e6}
_NUMBER = r"\d{1,9}(?:\.\d+)?"


class Size(click.ParamType[float]):
    """Gives bytes."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        found = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", str(value).strip().lower())
        if not found or found[2] not in _UNITS or not float(found[1]):
            self.fail(f"{value!r} is not a size. Try 7.5, which is GiB, or 8GB or 500MiB.", param, ctx)
        return float(found[1]) * _UNITS[found[2]]


class PerNode(click.ParamType[dict[str, float]]):
    name = "NODE=N,..."

    def __init__(self, amount: Size | None = None) -> None:
        self._amount: Any = amount or click.FloatRange(0, 1e9)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, float]:
        amounts = {}
        for pair in filter(str.strip, re.split("[,;]", str(value))):
            node, _, amount = pair.rpartition("=")
            if not node.strip() or not re.match(_NUMBER, amount.strip()):
                self.fail(f"{pair.strip()!r} is not a node and a number. Try attic=8,office=23.5.", param, ctx)
            amounts[node.strip()] = self._amount.convert(amount, param, ctx)
        return amounts


def per_node_option(flag: str, amount: Size | None = None, *, help: str) -> Callable[[Any], Any]:
    """Gives one dict, however often the flag is repeated."""

    def merged(ctx: click.Context, param: click.Parameter, given: tuple[dict[str, float], ...]) -> dict[str, float]:
        return {node: number for amounts in given for node, number in amounts.items()}

    return click.option(flag, type=PerNode(amount), multiple=True, callback=merged, help=help)


def model_size(
    path: Path | None, context_tokens: int, layers: int | None, total_bytes: float | None
) -> "ModelSize | None":
    """From --model and --context, or from --layers and --model-gib."""
    if (path and (layers or total_bytes)) or (total_bytes and not layers):
        raise InputError("give either --model, or --layers with --model-gib")
    if path:
        from stallscope.analysis.policy.gguf_size import read_size

        return read_size(path, context_tokens)
    from stallscope.analysis.policy.model import ModelSize

    return ModelSize(layers, max(round(total_bytes / layers), 1) if total_bytes else None) if layers else None


class Length(click.ParamType[float]):
    """Gives seconds."""

    name = "length"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = "0s" if str(value).strip() == "0" else str(value).strip()
        try:
            seconds = round((time.time_ns() - parse_moment_ns(text)) / 1e9, 1) if text[-1:].isalpha() else -1
        except (ValueError, OverflowError):
            seconds = -1
        if not 0 <= seconds <= 7 * 86400:
            self.fail(f"{value!r} is not a length of time up to 7 days. Try 90s, 15m or 1h30m.", param, ctx)
        return abs(seconds)


class Held(click.ParamType["Change"]):
    name = "OPERATION[=N]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> "Change":
        from stallscope.core.control.power_messages import EXPERIMENTS, Change, Operation

        name, _, number = (part.strip() for part in str(value).lower().partition("="))
        name = name.replace("-", "_")
        if name not in (known := [each for each in Operation if each not in EXPERIMENTS]):
            self.fail(f"{name!r} is not one of {', '.join(known)}.", param, ctx)
        try:
            amount = None if not number else float(number[:-1]) / 100 if number.endswith("%") else float(number)
            return Change(Operation(name), amount)
        except ValueError as error:
            self.fail(f"{value}: {error}.", param, ctx)
