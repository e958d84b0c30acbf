"""What a cause is: a judge of one scene, with three possible answers."""

from collections.abc import Callable
from typing import NamedTuple

from ..model import Dominant
from ..scene import Scene


class Found(NamedTuple):
    evidence: tuple[str, ...]
    strength: float  # decides between suspects that have the same cause
    transition_ns: int | None = None
    sure: bool = True  # False if naming this suspect, of several alike, would be a guess
    next_step: str | None = None  # in place of the cause's own


class RuledOut(NamedTuple):
    what: str


class Unchecked(NamedTuple):
    what: str


Answer = Found | RuledOut | Unchecked | None
"""None when there is nothing to say that another cause does not."""


class Cause(NamedTuple):
    name: str
    title: str
    power: bool
    dominant: Dominant
    judge: Callable[[Scene], Answer]
    next_step: str  # "{node}" and "{rank}" stand for the origin
    has_origin: bool = True
