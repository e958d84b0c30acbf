"""Whether tokens come at a steady pace, and how far they fell behind it."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from .load import Token

_LEAST_TOKENS = 20
_TOLERANCE = 0.2
_ONE_SIDED_95 = 1.645
RECOVERY_TOKENS = 8


class Baseline(NamedTuple):
    token_ns: float  # the mean wait for a token within a request
    spread_ns: float  # its standard deviation
    first_token_ns: float  # from the last token of one request to the first of the next

    def behind_ns(self, tokens: Sequence[Token]) -> float:
        """The most by which any of these was late, counted from the first. Catching up later does not undo a pause."""
        excesses_ns = (
            now.boot_ns - before.boot_ns - (self.first_token_ns if now.first else self.token_ns)
            for before, now in itertools.pairwise(tokens)
        )
        return max(itertools.accumulate(excesses_ns, initial=0.0))

    def noise_ns(self, count: int) -> float:
        """How far that many tokens may fall behind by chance: three standard deviations."""
        return 3 * self.spread_ns * math.sqrt(count)

    def holds_for(self, tokens: Sequence[Token]) -> bool:
        count = len(tokens) - 1
        return self.behind_ns(tokens) <= max(_TOLERANCE * self.token_ns * count, self.noise_ns(count))


def find_baseline(tokens: Sequence[Token], least_s: float, first_token_ns: float) -> Baseline | None:
    """From the shortest run of the latest tokens that lasts `least_s` and is stable. Noisy tokens need a longer one."""
    gaps_ns = waits_ns(tokens, first=False)
    lasting = sum(1 for token in tokens if tokens[-1].boot_ns - token.boot_ns < least_s * 1e9)
    count = max(_LEAST_TOKENS, lasting)
    while count <= len(gaps_ns):
        if _halves_agree(latest_ns := gaps_ns[-count:]):
            return Baseline(statistics.fmean(latest_ns), math.sqrt(_variance(latest_ns)), first_token_ns)
        count += count // 2
    return None


def waits_ns(tokens: Sequence[Token], first: bool) -> list[int]:
    return [now.boot_ns - before.boot_ns for before, now in itertools.pairwise(tokens) if now.first == first]


def _halves_agree(gaps_ns: list[int]) -> bool:
    """Two one-sided tests: the halves' means are shown to be close, which is more than not being shown to differ."""
    halves = gaps_ns[: len(gaps_ns) // 2], gaps_ns[len(gaps_ns) // 2 :]
    error_ns = math.sqrt(sum(_variance(half) / len(half) for half in halves))
    difference_ns = abs(statistics.fmean(halves[0]) - statistics.fmean(halves[1]))
    return difference_ns + _ONE_SIDED_95 * error_ns <= _TOLERANCE * statistics.fmean(gaps_ns)


def _variance(values: list[int]) -> float:
    """In floats: the library's exact fractions would take CPU time from the engine on the controller's node."""
    mean = statistics.fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
