"""The TOML file that describes an experiment on the user's own servers."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from stallscope.cli.probe import API_KEY_VARIABLE
from stallscope.cli.probe_client import Client
from stallscope.core.errors import InputError
from stallscope.core.toml_files import convert, read_toml, respelled

from .trials import CHANGES, MAX_TRIALS, Parallelism, Transition

OwnChange = Literal["cpu-clock", "gpu-clock", "wifi", "eee", "renegotiation", "sleep", "network-cut"]
OWN_CHANGES: tuple[OwnChange, ...] = get_args(OwnChange)
_EXAMPLE = 'url = "http://127.0.0.1:8080"'
_Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\0]*\Z")]


class Wanted(msgspec.Struct, frozen=True, kw_only=True):
    url: _Text
    model: _Text | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=8, le=100_000)] = 128
    parallelism: Parallelism | None = None  # a label for the report
    nodes: tuple[str, ...] = ()
    transitions: tuple[Transition, ...] = ()
    changes: tuple[OwnChange, ...] = ()  # narrows the transitions to some of the ways of making them
    trials: Annotated[int, msgspec.Meta(ge=1, le=MAX_TRIALS)] = 6
    seconds: Annotated[float, msgspec.Meta(ge=0.2, le=120)] = 5.0
    clock: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None  # a share of the highest; else the lowest
    baseline_seconds: Annotated[float, msgspec.Meta(ge=0, le=120)] = 5.0
    patience_seconds: Annotated[float, msgspec.Meta(ge=1, le=3600)] = 180.0
    health_check: _Text = ""  # a URL, or a shell command
    restart: _Text = ""  # a shell command


def read_file(path: Path, transitions: Sequence[str] = (), trials: int | None = None) -> Wanted:
    """`transitions` and `trials`, if given, win over the file's."""
    keys = read_toml(path, _EXAMPLE)
    try:
        wanted = convert(_tidied(respelled(keys, Wanted, "")), Wanted, "")
        _check(wanted)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    implied = [CHANGES[change].transition for change in wanted.changes]
    chosen = tuple(dict.fromkeys(transitions or wanted.transitions or implied))
    return msgspec.structs.replace(wanted, transitions=chosen, trials=trials or wanted.trials)


def _tidied(keys: dict[str, Any]) -> dict[str, Any]:
    if "url" not in keys:
        raise InputError(f"it needs the engine's address, such as {_EXAMPLE}")
    for key, value in keys.items():
        if value == []:
            raise InputError(f"{key} is empty; leave it out to mean all that are possible")
        # A restart command must not turn out to be broken only once the engine is down.
        if isinstance(value, str) and (space := re.search(r"[^\S \t\r\n]", value.strip())):
            raise InputError(f"{key} holds {space[0]!a}, which only looks like a space; type a plain one")
    return {key: _stripped(value) for key, value in keys.items()}


def _stripped(value: object) -> object:
    if isinstance(value, list):
        return list(map(_stripped, value))
    return value.strip() if isinstance(value, str) else value


def _check(wanted: Wanted) -> None:
    Client(wanted.url, os.environ.get(API_KEY_VARIABLE), wanted.model, wanted.max_tokens)
    if wanted.patience_seconds <= wanted.baseline_seconds:
        raise InputError("patience_seconds must be more than baseline_seconds")
    for change in wanted.changes if wanted.transitions else ():
        if (transition := CHANGES[change].transition) not in wanted.transitions:
            raise InputError(f"changes has {change}, but transitions lacks {transition}")
