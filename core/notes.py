"""Facts about a source that do not fit a fixed-width record, stored as lines of JSON.

A source is one followed process. Its name, "<pid>:<start time in ticks>", stays the same when the agent restarts.
"""

from typing import Annotated, Literal

import msgspec

_Id = Annotated[int, msgspec.Meta(ge=1, le=0xFFFF)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]
_Text = Annotated[str, msgspec.Meta(max_length=256)]


class _Note(msgspec.Struct, frozen=True, tag_field="note"):
    pass


class ProcessNote(_Note, frozen=True, tag="process"):
    """Written by the agent, never taken from a ring."""

    pid: int
    comm: str
    how: Literal["traced", "attached", "client"]  # a client only reports requests, as `probe` does
    rule: str | None = None  # the attach rule or `run` that found it; stays the same when the engine restarts


class GroupNote(_Note, frozen=True, tag="group"):
    """A process group. It may follow the group's first events; a later note with the same id replaces it."""

    id: _Id
    job: _Text
    world: _Text  # agreed anew each time the default group is built
    generation: _Count
    name: _Text  # the same on every member
    ranks: tuple[_Count, ...]  # the members' global ranks, by their rank within the group
    rank: _Count  # this process's global rank
    backend: _Text


class LabelNote(_Note, frozen=True, tag="label"):
    """The name of a mark. Labels and groups share one range of ids."""

    id: _Id
    text: _Text


class LimitNote(_Note, frozen=True, tag="limit"):
    """Something that could not be seen in this process, worded for the user."""

    text: _Text


Note = ProcessNote | GroupNote | LabelNote | LimitNote
_DECODER: msgspec.json.Decoder[Note] = msgspec.json.Decoder(Note)


def encode_notes(notes: list[Note]) -> bytes:
    return msgspec.json.Encoder().encode_lines(notes)


def decode_notes(lines: bytes) -> list[Note]:
    """Raises ValueError unless every line is a valid note."""
    try:
        return _DECODER.decode_lines(lines)
    except RecursionError:
        raise ValueError("a note is nested too deeply") from None
