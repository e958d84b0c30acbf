"""The one reader of the TOML files that users write, which takes keys and choices as people type them."""

import difflib
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from .errors import InputError

MAX_BYTES = 64 << 10
MAX_DOTS = 500
"""In one line. The parser's memory grows with the square of a dotted key's parts."""
MAX_DEPTH = 16

_Settings = TypeVar("_Settings", bound=msgspec.Struct)


def read_toml(path: Path, example: str) -> dict[str, Any]:
    """`example` is a right line, for the message about a wrong one."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: it is over the limit of {MAX_BYTES >> 10} KiB; is it the right file?")
        text = "\n".join(lines := re.split(r"\r\n?|\n", content.decode("utf-8-sig")))
        if crowded := [number for number, line in enumerate(lines, 1) if line.count(".") > MAX_DOTS]:
            raise InputError(f"{path}: line {crowded[0]} has more than {MAX_DOTS} dots; spread it over several lines")
        if _fits(keys := tomllib.loads(text), MAX_DEPTH):
            return keys
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8, which TOML must be; save it as that") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}; {_show_place(lines, str(error), example)}") from error
    except ValueError as error:
        raise InputError(f"{path}: a number has thousands of digits") from error
    except RecursionError:
        pass
    raise InputError(f"{path}: its lists or sections are nested more than {MAX_DEPTH} deep")


def convert(keys: dict[str, Any], kind: type[_Settings], origin: str) -> _Settings:
    """Raises InputError with a message that begins with `origin`, such as "train.toml: "."""
    try:
        # Not strict, so that a number may stand in quotes.
        return msgspec.convert(respelled(keys, kind, origin), kind, strict=False, dec_hook=lambda _, value: value)
    except msgspec.ValidationError as error:
        raise InputError(origin + re.sub(r"(?s)(.*) - at `\$\.(.*)`", r"\2: \1", str(error))) from error


def respelled(keys: dict[str, Any], kind: type[msgspec.Struct], origin: str) -> dict[str, Any]:
    """As `kind` spells its fields and their literal choices. One item stands for a list of it."""
    types = {field.name: inspect.type_info(field.type) for field in msgspec.structs.fields(kind)}
    found: dict[str, Any] = {}
    for spelling, value in keys.items():
        if isinstance(value, dict) and not _nearest(spelling, types):
            raise InputError(f"{origin}unknown section {spelling!r}; a key such as {min(types)} needs no heading")
        key = choose(spelling, types, f"{origin}unknown key")
        if key in found:
            raise InputError(f"{origin}{key} is there twice")
        found[key] = _respelled_value(value, types[key], origin, key)
    return found


def choose(spelling: str, choices: Collection[str], refusal: str) -> str:
    """The choice that was meant. Otherwise the message begins with `refusal`, such as "unknown key"."""
    choice = _nearest(spelling, choices)
    if choice is not None and plain_spelling(choice) == plain_spelling(spelling):
        return choice
    hint = f"did you mean {choice!r}?" if choice else f"it must be one of {', '.join(choices)}"
    raise InputError(f"{refusal} {spelling[:80]!r}; {hint}")


def plain_spelling(text: str) -> str:
    """Letter case, dashes, underscores and spaces do not count."""
    return re.sub(r"[-_\s]", "", text.lower())


def _respelled_value(value: Any, expected: inspect.Type, origin: str, key: str) -> Any:
    match expected:
        case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, inspect.NoneType())) if value is not None:
            return _respelled_value(value, inner, origin, key)
        case inspect.VarTupleType(item_type=item) | inspect.ListType(item_type=item):
            items = value if isinstance(value, list | tuple) else [value]
            return [_respelled_value(each, item, origin, key) for each in items]
        case inspect.StructType(cls=kind) if isinstance(value, dict):
            return respelled(value, kind, f"{origin}[{key}] ")
        case inspect.LiteralType(values=choices) if isinstance(value, str):
            return choose(value, list(map(str, choices)), f"{origin}{key} cannot be")
    return value


def _nearest(spelling: str, choices: Collection[str]) -> str | None:
    by_plain = {plain_spelling(choice): choice for choice in choices}
    return next((by_plain[close] for close in difflib.get_close_matches(plain_spelling(spelling), by_plain, 1)), None)


def _fits(value: object, depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth >= 0 and all(_fits(each, depth - 1) for each in inner)


def _show_place(lines: list[str], message: str, example: str) -> str:
    """In ASCII, so that a curly quote or a no-break space from a web page shows for what it is."""
    advice = f"a line looks like {example}, with straight quotes and plain spaces"
    if not (place := re.search(r"line (\d+), column (\d+)\)$", message)):
        return advice
    line, column = lines[int(place[1]) - 1], int(place[2]) - 1
    return f"it stops at {line[column : column + 12]!a}, and {advice}"
