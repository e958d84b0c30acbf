"""What was and was not seen of an engine, as JSON and in words."""

from collections.abc import Iterator
from typing import Any

from ..summary_forms import place_as_json
from ..words import duration
from .run import OutsideRun


def engine_as_json(run: OutsideRun) -> dict[str, Any]:
    return {
        "job": run.job.id,
        "resolution_ns": run.resolution_ns,
        "shares": [
            place_as_json(share.rank) | {key: getattr(share, key) for key in ("computing", "on_wire", "waiting")}
            for share in run.shares
        ],
        "limits": run.limits,
    }


def engine_headline(run: OutsideRun) -> str:
    found = f"pauses of {duration(run.floor_ns)} or more, placed to about {duration(run.resolution_ns)}"
    return f"Job {run.job.id} was followed from outside: {found}"


def engine_rows(run: OutsideRun) -> Iterator[tuple[str, str]]:
    for rank, computing, on_wire, waiting, *_ in run.shares:
        where = f"{rank.node.name} ({rank.title})" if rank.node else rank.title
        yield "a token", f"{where}: {computing:.0%} computing, {on_wire:.0%} on the wire, {waiting:.0%} waiting"
    yield from (("not seen", limit) for limit in run.limits)
