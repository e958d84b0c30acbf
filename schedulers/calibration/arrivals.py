"""When requests arrived, from a CSV file."""

import collections
import csv
import io
import itertools
import re
from pathlib import Path

import numpy as np

from stallscope.core.errors import InputError

from .times import BadTime, looks_like_time, seconds

MAX_BYTES, MAX_LINES, MAX_COLUMNS = 100 << 20, 1_000_000, 1000
_SEPARATORS = ",;\t|"
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # and not a spreadsheet's error
_SUMMARY = re.compile(r"(grand |sub-?)?totals?|sum(me)?|gesamt|average|mean|median|count|min|max", re.IGNORECASE)
_HEADER_LINES, _FOOTER_ROWS = 50, 6
# Best first, without spaces and marks.
_NAMES = ["arrivaltime", "arrival", "arrivals", "arrivedat", "timestamp", "timestamps", "datetime", "ts", "createdat"]
_NAMES += ["created", "starttime", "start", "time", "date", "unix", "epoch", "seconds", "t"]
_UNITS = {"s": "s", "sec": "s", "seconds": "s", "ms": "ms", "millis": "ms", "milliseconds": "ms"}
_UNITS |= {"us": "us", "µs": "us", "microseconds": "us", "ns": "ns", "nanoseconds": "ns"}


def read_arrivals(
    path: Path, column: str | None = None, unit: str | None = None, day_first: bool | None = None
) -> np.ndarray:
    """Sorted seconds from the first. Times in whole seconds are spread over their second."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(content) > MAX_BYTES or max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES >> 20} MiB or {MAX_LINES:,} lines; a few hours of requests are "
            f"enough, as from head -n {MAX_LINES // 5}"
        )
    if content.count(b"\0", 0, 64) > 1:  # one may be in a request's text
        raise InputError(f"{path} is not UTF-8 text; unpack it, or save it as CSV UTF-8")
    lines = io.StringIO(content.decode("utf-8-sig", errors="replace"), newline=None).readlines()
    try:
        name, texts, line_numbers = _column(lines, column)
        times_s = seconds(texts, unit or _split_name(name)[1], day_first)
    except BadTime as problem:
        raise InputError(f"{path}, line {line_numbers[problem.row]}: {texts[problem.row][:60]!r} {problem}") from None
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    times_s = np.round(np.sort(times_s) - times_s.min(), 6)
    if len(times_s) > 3 and not np.any(times_s % 60):
        raise InputError(f"{path}: the times have no seconds, which a spreadsheet may have dropped in saving")
    if not np.any(times_s % 1):  # or every second's requests would come at once
        times_s = np.sort(times_s + np.random.default_rng(0).random(len(times_s)))
    return np.asarray(times_s - times_s[0])


def _column(lines: list[str], wanted: str | None) -> tuple[str, list[str], list[int]]:
    """Its name, its values and their line numbers."""
    separator, first, header, places = _find_header(lines[:_HEADER_LINES], wanted)
    reader = csv.reader(itertools.islice(lines, first, None), delimiter=separator, skipinitialspace=True)
    name = " ".join(header[place] for place in places) if header else ""
    texts, line_numbers = [], []
    last_rows: collections.deque[list[str]] = collections.deque(maxlen=_FOOTER_ROWS)
    for row in reader:
        text = " ".join(row[place].strip() for place in places if place < len(row))
        # Files that were joined repeat their header.
        if _has_content(row) and (not header or text.lstrip("\ufeff") != name):
            texts.append(text)
            line_numbers.append(first + reader.line_num)
            last_rows.append(row)
            if len(texts) == 1 and _is_units(text, row):
                name, texts, line_numbers = f"{name} {text}", [], []
    while last_rows and texts and _is_footer(texts[-1], last_rows.pop()):
        del texts[-1]
    if not texts:
        raise InputError("it has no rows below its header")
    return name, texts, line_numbers


def _is_units(time: str, row: list[str]) -> bool:
    return time.strip("()[]").lower() in (*_UNITS, "-", "utc") or not (time or any(map(looks_like_time, row)))


def _is_footer(time: str, row: list[str]) -> bool:
    """A note, or a spreadsheet's total, whose sum of the times would pass for one."""
    label = next(cell for cell in row if cell.strip()).strip(" :")
    return not any(map(str.isdecimal, time)) or bool(_SUMMARY.fullmatch(label))


def _find_header(lines: list[str], wanted: str | None) -> tuple[str, int, list[str], list[int]]:
    """The separator, the lines before the first request, the header, and the time's place or places in a row."""
    lines = [line[: csv.field_size_limit()] for line in lines]
    tables = {
        separator: [
            (number, [cell.strip() for cell in row[:MAX_COLUMNS]])
            for number, line in enumerate(lines, start=1)
            if _has_content(row := next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        ]
        for separator in _SEPARATORS
    }
    # The name nearest above a time, so that a title is not taken for it, and a bad first value is told by its line.
    for distance, (separator, rows) in itertools.product((1, 2, 3), tables.items()):
        for (number, header), (_, row) in zip(rows, rows[distance:], strict=False):
            places = _time_places(header, wanted)
            text = " ".join(row[place] for place in places if place < len(row))
            # With more cells than names, the separator is really a decimal comma.
            if looks_like_time(text) and not any(row[len(header) :]):
                return separator, number, header, places
    for separator, rows in reversed(tables.items()):
        if rows and not wanted and looks_like_time(rows[0][1][0]) and (len(rows[0][1]) == 1 or ":" in rows[0][1][0]):
            return separator, 0, [], [0]
    if len(tables[","]) < 2:
        raise InputError("it has no rows below its header" if tables[","] else "it is empty")
    start = " / ".join(line.strip()[:80] for line in lines[:2])
    sought = f"a column {wanted!r} with times" if wanted else "a timestamp column with times; name it with --column"
    raise InputError(f"found no {sought[2:]}. It begins {start!r}")


def _time_places(header: list[str], wanted: str | None) -> list[int]:
    if wanted:
        return [place for place, name in enumerate(header) if name.casefold() == wanted.strip().casefold()][:1]
    names = [_split_name(name)[0] for name in header]
    best = next((name for name in _NAMES if name in names), None)
    if best == "time" and "date" in names:
        return [names.index("date"), names.index("time")]
    return [names.index(best)] if best else []


def _split_name(name: str) -> tuple[str, str | None]:
    """ "Timestamp (ms)" is a timestamp in ms."""
    words = [
        word
        for word in re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name[:100]).lower())
        if word != "utc"
    ]
    unit = _UNITS.get(words[-1]) if len(words) > 1 else None
    words = words[:-1] if unit else words
    return "".join(words[:-1] if words[1:] and words[-1] in ("unix", "epoch") else words), unit


def _has_content(row: list[str]) -> bool:
    return any(map(str.strip, row)) and not _COMMENT.match(row[0])
