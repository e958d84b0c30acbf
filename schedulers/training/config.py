"""The config file of `stallscope train`. Reading it takes no torch, so a mistake is told at once."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import psutil

from stallscope.core.errors import InputError
from stallscope.core.toml_files import convert, plain_spelling, read_toml

SYMBOLS = 256
MOST_RANKS = 32

_Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The built-in transformer, over bytes."""

    layers: Annotated[int, msgspec.Meta(ge=1, le=96)] = 2
    width: Annotated[int, msgspec.Meta(ge=1, le=8192)] = 64
    heads: _Count = 4
    context: Annotated[int, msgspec.Meta(ge=1, le=32768)] = 64
    batch: Annotated[int, msgspec.Meta(ge=1, le=65536)] = 16


class Optimizer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What is None goes by the algorithm and the kind."""

    kind: Literal["adamw", "sgd"] | None = None
    lr: _Amount | None = None
    schedule: Literal["linear", "constant"] | None = None
    weight_decay: _Amount | None = None
    clip: _Amount = 1.0  # the gradient's greatest norm; 0 for none


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    algorithm: Literal["diloco", "loscar", "coding"] = "diloco"
    steps: _Count = 1000
    data: str | None = None
    task: str | None = None
    out: str = ""
    peers: Annotated[tuple[str, ...], msgspec.Meta(max_length=MOST_RANKS)] = ()
    device: str = "cpu"
    seed: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] = 0
    checkpoint_steps: _Count = 100
    model: Model = Model()
    optimizer: Optimizer = Optimizer()
    # Each algorithm checks its own section.
    diloco: dict[str, Any] = {}
    loscar: dict[str, Any] = {}
    coding: dict[str, Any] = {}


def load_config(path: Path) -> Config:
    """A relative path in the file starts at its folder."""
    keys = read_toml(path, 'data = "input.txt"')
    config = convert(keys, Config, f"{path}: ")
    if bool(config.data) == bool(config.task):
        raise InputError(f'{path}: give either data = "input.txt", a text to learn, or task = "file.py:function"')
    if config.model.width % config.model.heads:
        raise InputError(f"{path}: model.heads, {config.model.heads}, must divide model.width, {config.model.width}")
    if config.data:
        _check_memory(config, path)
    sections = [name for name in ("diloco", "loscar", "coding") if getattr(config, name)]
    if sections and config.algorithm not in sections and "algorithm" not in map(plain_spelling, keys):
        raise InputError(f'{path}: [{sections[0]}] counts only with algorithm = "{sections[0]}" above the sections')
    paths = {"data": config.data, "task": config.task, "out": config.out or f"{path.stem}-run"}
    if any("\0" in text for text in paths.values() if text):
        raise InputError(f"{path}: a path holds a null character")
    anchored = {key: str(path.parent.absolute() / os.path.expanduser(text)) for key, text in paths.items() if text}
    return msgspec.structs.replace(config, **anchored)


def _check_memory(config: Config, path: Path) -> None:
    """By a lower bound, so that a slip of a digit is told before the machine swaps."""
    model = config.model
    weights = model.width * (12 * model.width * model.layers + 2 * SYMBOLS + model.context)
    activations = model.batch * model.context * (16 * model.width * model.layers + 2 * SYMBOLS)
    # Each weight has a gradient, and every algorithm keeps a copy or two.
    needed_bytes = 4 * (3 * weights + activations if config.device == "cpu" else weights)
    if needed_bytes > (total_bytes := psutil.virtual_memory().total):
        raise InputError(
            f"{path}: this [model] takes at least {needed_bytes / 2**30:,.0f} GiB, and the machine has "
            f"{total_bytes / 2**30:.0f}; lower its width, layers, context or batch"
        )
