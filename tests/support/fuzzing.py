"""Seeded damage to well-formed input. STALLSCOPE_FUZZ_SECONDS makes each test go on, with new seeds, for that long."""

import itertools
import math
import os
import random
import struct
import time

import pytest

_INTEGERS = (0, 1, -1, 2, 255, 65536, 2**31, 2**32 - 1, 10**9, 10**18, 2**62, 2**63 - 1, -(2**63), 2**64 - 1)
_FLOATS = (0.0, -1.0, 0.5, 1e-300, 1e18, 1e300, math.inf, -math.inf, math.nan)
_TEXTS = ("", " ", "0", "-1", "x:y", "a%b", "²", "\0", "\x1b[2J\n", "[]", "9" * 300)


def for_seeds(count, trial):
    """Calls `trial` with a random.Random."""
    seconds = float(os.environ.get("STALLSCOPE_FUZZ_SECONDS", 0))
    end_s, first = time.process_time() + seconds, random.getrandbits(48)
    later = itertools.takewhile(lambda _: time.process_time() < end_s, itertools.count(first))
    for tried, seed in enumerate(itertools.chain(range(count), later), 1):
        try:
            trial(random.Random(seed))
        except (Exception, pytest.fail.Exception) as error:
            error.add_note(f"with seed {seed}, input {tried}")
            raise
    print(f"{tried} inputs")


def damaged_bytes(chance, data, word_bytes=1):
    """A few places are overwritten, cut out or repeated. Numbers land on multiples of `word_bytes`."""
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at, size = chance.randrange(len(data) + 1) // word_bytes * word_bytes, word_bytes * chance.randint(1, 12)
        match chance.randrange(6):
            case 0:
                del data[at : at + size]
            case 1:
                data[at:at] = data[at : at + size]
            case 2:
                data[at : at + 1] = chance.randbytes(1)
            case _:
                width = chance.choice((2, 4, 8))
                data[at : at + width] = struct.pack("<Q", chance.choice(_INTEGERS) % 2**64)[:width]
    return bytes(data)


def damaged_value(chance, value):
    """A copy of nested lists and dicts with one place changed, mostly to an odd value of the type that it had."""
    if isinstance(value, dict | list | tuple) and value and chance.random() < 0.93:
        copy = dict(value) if isinstance(value, dict) else list(value)
        key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        if (how := chance.random()) < 0.85:
            copy[key] = damaged_value(chance, copy[key])
        elif how < 0.93:
            del copy[key]
        elif isinstance(copy, dict):
            copy[chance.choice(_TEXTS)] = copy.pop(key)
        else:
            copy.insert(chance.randrange(len(copy)), copy[key])
        return type(value)(copy)
    if chance.random() < 0.85:
        if isinstance(value, bool):
            return not value
        if isinstance(value, int):
            return chance.choice((*_INTEGERS, value - 1, value // 2, -abs(value) // 4))
        if isinstance(value, float | str):
            return chance.choice(_TEXTS if isinstance(value, str) else _FLOATS)
    return chance.choice((None, True, [], {}, [[]], *map(chance.choice, (_INTEGERS, _FLOATS, _TEXTS))))
