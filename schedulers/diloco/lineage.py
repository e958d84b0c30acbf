"""Which shared weights to go on from, when learners come to a merge with different ones."""

from collections.abc import Sequence

import msgspec


class Version(msgspec.Struct, frozen=True, array_like=True):
    """Names one state of the shared weights."""

    id: int
    round: int
    merged: tuple[int, ...]  # by learner: how many of its steps these weights hold

    @property
    def mean_steps(self) -> float:
        return sum(self.merged) / len(self.merged)

    def behind(self, other: "Version") -> bool:
        """Whether the other holds all of this one's work, and more."""
        return self.merged != other.merged and all(a <= b for a, b in zip(self.merged, other.merged, strict=True))


def shares(versions: Sequence[Version]) -> dict[int, float]:
    """By id: each version's part in the weights to go on from. They add up to 1.

    Learners that were cut off from each other have each merged work that the rest lack. Dropping either side would
    lose it, so the sides are averaged, each by the steps that it took since they parted. Among equals the first wins.
    """
    heads: dict[tuple[int, ...], int] = {}
    for version in versions:
        if not any(version.behind(other) for other in versions):
            heads.setdefault(version.merged, version.id)
    if len(heads) == 1:
        return dict.fromkeys(heads.values(), 1.0)
    common = sum(map(min, zip(*heads, strict=True)))
    own = {id: sum(merged) - common for merged, id in heads.items()}
    return {id: steps / sum(own.values()) for id, steps in own.items()}


def successor(id: int, versions: Sequence[Version], steps: dict[int, int]) -> Version:
    """The version that holds all of `versions`, and these further steps by rank."""
    held = map(max, zip(*(version.merged for version in versions), strict=True))
    merged = tuple(count + steps.get(rank, 0) for rank, count in enumerate(held))
    return Version(id, max(version.round for version in versions) + any(steps.values()), merged)
