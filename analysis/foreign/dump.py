"""Reads one rank's Flight Recorder dump. A pickle can name code to run, so only plain data is accepted."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec

from stallscope.core.errors import InputError
from stallscope.tracer.events import Op

from .names import op_of, rank_in_name

MAX_PICKLE_BYTES = 64 << 20
MAX_ENTRIES = 1_000_000  # a pickle can repeat one in two bytes
_TUPLES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class Entry(msgspec.Struct, frozen=True):
    profiling_name: str
    time_created_ns: _Count
    pg_id: int = 0
    process_group: tuple[str, str] | None = None
    collective_seq_id: _Count = 0
    p2p_seq_id: _Count = 0
    op_id: _Count = 0
    state: str = "scheduled"
    retired: bool = False
    is_p2p: bool = False
    timeout_ms: _Count | None = None

    @property
    def group(self) -> str:
        return self.process_group[0] if self.process_group else str(self.pg_id)

    @property
    def op(self) -> Op:
        # A batch of sends and receives is recorded once more as a whole, named "coalesced".
        return op_of(self.profiling_name) or (Op.RECV if self.is_p2p else Op.ALL_TO_ALL)

    @property
    def pending(self) -> bool:
        # Gloo retires an entry without ever changing its state. NCCL also retires one that timed out.
        return self.state != "completed" and not (self.retired and self.profiling_name.startswith("gloo"))


class GroupConfig(msgspec.Struct):
    ranks: str | list[int] = ""


class Status(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _File(msgspec.Struct):
    version: str
    entries: list[Entry] = []
    pg_config: dict[str, GroupConfig] = {}
    pg_status: dict[str, Status] = {}  # by `pg_id`, which differs from rank to rank


@dataclass(frozen=True, eq=False)
class Dump:
    path: Path
    rank: int
    entries: list[Entry]
    configs: dict[str, GroupConfig]
    statuses_by_id: dict[str, Status]

    @cached_property
    def statuses(self) -> dict[str, Status]:
        """By group name. Ids and numbered names both rise in the order in which the groups were made."""
        names = {str(entry.pg_id): entry.group for entry in self.entries}
        if len(self.configs) == len(self.statuses_by_id) and all(map(str.isdecimal, self.configs)):
            ids, numbered = (
                sorted(keys, key=lambda key: (len(key), key)) for keys in (self.statuses_by_id, self.configs)
            )
            if names.items() <= (paired := dict(zip(ids, numbered, strict=True))).items():
                names = paired
        return {name: self.statuses_by_id[id] for id, name in names.items() if id in self.statuses_by_id}


def _flat(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Hashing tuples within tuples can take for ever, or overflow the C stack."""

    def load_flat(unpickler: Any) -> None:
        load(unpickler)
        if any(isinstance(item, tuple) for item in unpickler.stack[-1]):
            raise InputError("it is a pickle with tuples inside tuples, which no dump has")

    return load_flat


class _DataOnly(pickle._Unpickler):
    """Not the unpickler in C, which sizes a table by a number in the file: one damaged byte could cost gigabytes."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"it is a pickle that calls for code ({module}.{name}), which no dump does; nothing was run")

    dispatch = {  # noqa: RUF012
        opcode: _flat(load) if opcode in _TUPLES else load
        for opcode, load in vars(pickle._Unpickler)["dispatch"].items()
        if opcode != pickle.BYTEARRAY8[0]  # it sizes a buffer likewise, and no dump has it
    }


def read_pickled_dump(path: Path, content: bytes) -> Dump:
    try:
        data = _DataOnly(io.BytesIO(content)).load()
    except InputError:
        raise
    except Exception as error:  # damaged pickles raise nearly anything
        raise InputError(f"its pickle is damaged or cut short ({type(error).__name__})") from error
    if not (dump := _dump(path, data)):
        raise InputError("it is a pickle, but no Flight Recorder dump")
    return dump


def read_json_dump(path: Path, content: bytes) -> Dump | None:
    """None if it is some other JSON."""
    return _dump(path, msgspec.json.decode(content))


def _dump(path: Path, data: Any) -> Dump | None:
    if not isinstance(data, dict) or "version" not in data or not {"entries", "pg_config"} & data.keys():
        return None
    if isinstance(entries := data.get("entries"), list | tuple) and len(entries) > MAX_ENTRIES:
        raise InputError(f"it has more than the limit of {MAX_ENTRIES:,} entries")
    file = msgspec.convert(data, _File, strict=False)  # the JSON form has its counts as strings
    if (rank := rank_in_name(path)) is None:
        raise InputError("a dump does not say which rank wrote it, so its name must end with the rank, as in dump_3")
    return Dump(path, rank, file.entries, file.pg_config, file.pg_status)
