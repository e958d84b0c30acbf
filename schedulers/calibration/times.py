"""A column of times, as people and programs write them, in seconds."""

import datetime
import functools
import re
from collections.abc import Sequence

import numpy as np
from dateutil import parser

UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"\d{1,3}([,. '\u00a0\u202f])\d{3}(\1\d{3})*(?!\1)([.,]\d+)?")
_CLOCK = re.compile(
    r"(?P<date>.*?)(?:^|[ t_:,]+)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?\s*(?:z|utc|gmt)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?(?: utc)?"
)
_YEAR_LAST = re.compile(r"(\d\d?)[./-] ?(\d\d?)[./-] ?(\d{4}|\d\d)")
_DAY_S = 86400
_LONGEST = 80  # characters; the patterns take long to turn down a long text


class BadTime(Exception):
    """`row` is the value's place in the column."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(problem)
        self.row = row


def looks_like_time(text: str) -> bool:
    return len(text) <= _LONGEST and (_is_number(text) or bool(_CLOCK.fullmatch(text.lower())))


def seconds(texts: Sequence[str], unit: str | None, day_first: bool | None) -> np.ndarray:
    """From any fixed moment. `day_first` is needed only where the order of day and month changes the result."""
    if (long := next((row for row, text in enumerate(texts) if len(text) > _LONGEST), None)) is not None:
        raise BadTime("is too long for a time", long)
    if _is_number(texts[0]):
        return _from_numbers(texts, unit)
    try:
        if all(":" in text for text in texts):
            moments = map(datetime.datetime.fromisoformat, texts)
            return np.array(
                [(each if each.tzinfo else each.replace(tzinfo=datetime.UTC)).timestamp() for each in moments]
            )
    except ValueError:
        pass  # the quick way reads only ISO 8601
    readings, problems = [], []
    for order in (True, False) if day_first is None else (day_first,):
        try:
            readings.append(_from_dates(texts, order))
        except BadTime as problem:
            problems.append(problem)
    if not readings:
        raise max(problems, key=lambda problem: problem.row)
    if (differ := np.flatnonzero(np.abs(np.diff(readings[0] - readings[-1])) > 1)).size:
        raise BadTime("could be day first or month first; say --day-first or --month-first", int(differ[0]) + 1)
    return readings[0]


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or _GROUPED.fullmatch(text))


def _from_numbers(texts: Sequence[str], unit: str | None) -> np.ndarray:
    # A mark separates thousands only if some value cannot be read otherwise: 1,234.5 or 1.234.567.
    proof = next((_GROUPED.fullmatch(text) for text in texts if not _NUMBER.fullmatch(text)), None)
    values = np.empty(len(texts))
    for row, text in enumerate(texts):
        if not _is_number(text):
            raise BadTime("is not a number, as the times before it are", row)
        try:
            values[row] = float((text.replace(proof[1], "") if proof else text).replace(",", "."))
        except ValueError:
            raise BadTime("has other separators than the numbers around it", row) from None
    if len(values) > 10 and values[-1] > 2 * values[:-1].max() and np.isclose(values[-1], values[:-1].sum(), 1e-4):
        raise BadTime("is the sum of the times above it; remove that row", len(values) - 1)
    if (wild := np.flatnonzero(np.abs(values) > 1e19)).size:
        raise BadTime("is too large for a time", int(wild[0]))
    if unit:
        return values * UNITS_S[unit]
    for unit_s in UNITS_S.values():
        if values.min() * unit_s >= 1e9 and values.max() * unit_s < 4e9:  # since 1970
            return values * unit_s
    if values.min() > 36000 and values.max() < min(values.min() + 60, 73000):  # a spreadsheet's days
        return np.round(values * _DAY_S, 4)
    distinct = np.unique(values)
    if len(distinct) > 1 and np.median(np.diff(distinct)) >= 20:
        raise BadTime("could be seconds or a smaller unit; say which with --time-unit", len(texts) - 1)
    return values


def _from_dates(texts: Sequence[str], day_first: bool) -> np.ndarray:
    values, dated = np.empty(len(texts)), None
    for row, text in enumerate(texts):
        clock = _CLOCK.fullmatch(" ".join(text.lower().split()))
        try:
            if not clock or (hour := int(clock["hour"])) > 23 or dated not in (None, bool(clock["date"])):
                raise ValueError
            dated = bool(clock["date"])
            day = _day(clock["date"], day_first) if dated else 0
        except (ValueError, OverflowError):
            raise BadTime("is not a time such as 2026-03-01 18:17:03.98", row) from None
        hour = hour % 12 + 12 * (clock["half"] == "p") if clock["half"] else hour
        zone_s = int(clock["hours"] or 0) * 3600 + int(clock["minutes"] or 0) * 60
        values[row] = day * _DAY_S + hour * 3600 + int(clock["minute"]) * 60
        values[row] += float((clock["second"] or "0").replace(",", ".")) + (zone_s if clock["sign"] == "-" else -zone_s)
    return values if dated else np.unwrap(values, period=_DAY_S)  # past midnight


@functools.lru_cache(maxsize=1024)
def _day(text: str, day_first: bool) -> int:
    # dateutil would swap day and month, date by date, wherever only that fits.
    if numbers := _YEAR_LAST.fullmatch(text):
        first, second, year = map(int, numbers.groups())
        day, month = (first, second) if day_first else (second, first)
        return datetime.date(year + 2000 * (year < 100), month, day).toordinal()
    return parser.parse(text, yearfirst=text[:4].isdecimal(), ignoretz=True).toordinal()
