"""Tells the user which of the package's extras a command lacks."""

import importlib.metadata
import re
import shlex
import sys

from stallscope.core.errors import InputError

_REQUIREMENT = re.compile(r"""(?P<name>[\w.-]+)(?:\[(?P<extras>.*?)\])?.*extra == ["'](?P<of>\w+)["']""")


def require_extra(extra: str, needed_by: str) -> None:
    """Raises InputError unless all of it is installed. `needed_by` is as the user typed it: "experiment --lab"."""
    if missing := sorted(
        name for name in _distributions(extra) if not any(importlib.metadata.distributions(name=name))
    ):
        # This interpreter's pip, since the service's venv is on nobody's PATH.
        raise InputError(
            f"{needed_by} needs the extra [{extra}]; missing: {', '.join(missing)}\n"
            f"In stallscope's checkout, run: {shlex.quote(sys.executable)} -m pip install '.[{extra}]'"
        )


def _distributions(extra: str) -> set[str]:
    names: set[str] = set()
    for found in map(_REQUIREMENT.match, importlib.metadata.requires("stallscope") or ()):
        if found and found["of"] == extra:
            is_own = found["name"] == "stallscope"
            names = names.union(*map(_distributions, found["extras"].split(","))) if is_own else names | {found["name"]}
    return names
