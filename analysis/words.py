"""Quantities as people say them."""


def duration(ns: float) -> str:
    if ns >= 120e9:
        return f"{ns / 60e9:.1f} min"
    if ns >= 1e9:
        return f"{ns / 1e9:.2f} s"
    return f"{ns / 1e6:.0f} ms" if ns >= 10e6 else f"{ns / 1e6:.2g} ms"


def clock_fall(from_hz: float, to_hz: float) -> str:
    return f"fell from {from_hz / 1e9:.1f} to {to_hz / 1e9:.1f} GHz"


def bit_rate(bits_per_s: float) -> str:
    return f"{bits_per_s / 1e9:g} Gb/s" if bits_per_s >= 1e9 else f"{bits_per_s / 1e6:g} Mb/s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
