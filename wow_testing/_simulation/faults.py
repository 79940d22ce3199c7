"""Which faults a run meets, and where.

A run passes **points**, each known by its site and by how many of that site came before. `Dice`
draws faults for them from a seed. What it drew is a `Plan`, which can be replayed with faults left
out, since nothing else in a run draws from the same generator.
"""

import math
import random
from collections.abc import Callable, Mapping
from typing import Final, Literal, TypeAlias, get_args

import attrs

Kind: TypeAlias = Literal[
    "crash", "disk error", "full disk", "slow store", "clock jump", "passivation"
]
Site: TypeAlias = Literal[
    "before commit", "after commit", "after read", "at disk operation", "before run", "after run"
]
Point: TypeAlias = tuple[Site, int]

# A kind that is listed twice is twice as likely.
_KINDS_AT: Final[Mapping[Site, tuple[Kind, ...]]] = {
    "after run": ("crash", "crash", "clock jump", "passivation"),
    "before run": ("crash", "crash", "clock jump", "passivation"),
    "after commit": ("crash", "crash", "slow store", "clock jump", "passivation"),
    "before commit": ("crash", "slow store", "clock jump", "passivation"),
    "at disk operation": ("crash", "disk error", "full disk"),
    "after read": ("slow store", "passivation"),
}
# Reads and disk operations are many, and would crowd out the points at which most bugs show.
_WEIGHTS: Final[Mapping[Site, float]] = {
    "after run": 3,
    "before run": 2,
    "after commit": 1,
    "before commit": 1,
    "at disk operation": 0.2,
    "after read": 0.15,
}
_MAX_FAULTS: Final = 24
_MAX_SLOWNESS_SECONDS: Final = 5
_MAX_SETBACK_SECONDS: Final = 60


@attrs.frozen
class Fault:
    kind: Kind
    seconds: float = 0  # a slow store's delay, a jump's size, or the time left until the crash
    power_loss: bool = False  # these two describe the crash that it ends in, if any
    downtime: float = 0

    def __str__(self) -> str:
        if self.kind == "clock jump":
            return f"clock jump of {self.seconds:+g} s"
        if self.kind == "slow store":
            return f"store slow for {self.seconds:g} s"
        if self.kind == "passivation":
            return "early passivation"
        end = "power loss" if self.power_loss else "crash"
        end += f" {self.seconds:g} s later" if self.seconds else ""
        end += f" with {self.downtime:g} s of downtime" if self.downtime else ""
        return end if self.kind == "crash" else f"{self.kind}, and {end}"


Plan: TypeAlias = Mapping[Point, Fault]
Chooser: TypeAlias = Callable[[Point, float], Fault | None]  # also given the downtime left to spend


def following(plan: Plan) -> Chooser:
    return lambda point, spare_seconds: plan.get(point)


class Dice:
    """The odds at the n-th point fall as 1/n, so faults reach all of a run and yet die down."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(f"faults {seed}")
        self._harshness = self._random.choice([1, 2, 3, 5])
        # A run that lacks some kinds goes deeper into the rest.
        self._kinds = [
            kind
            for kind in get_args(Kind)
            if self._random.random() < (0.9 if kind == "crash" else 0.65)
        ]
        self._passed = 15.0  # by weight; the head start spares the first few points
        self._left = _MAX_FAULTS

    def __call__(self, point: Point, spare_seconds: float) -> Fault | None:
        site, dice = point[0], self._random
        self._passed += _WEIGHTS[site]
        if dice.random() * self._passed >= self._harshness * _WEIGHTS[site] or not self._left:
            return None
        kind = dice.choice(_KINDS_AT[site])
        if kind not in self._kinds:
            return None
        self._left -= 1
        if kind == "passivation":
            return Fault(kind)
        if kind == "slow store":
            return Fault(kind, self._span(_MAX_SLOWNESS_SECONDS))
        if kind == "clock jump":
            if dice.random() < 0.25:
                return Fault(kind, -self._span(min(_MAX_SETBACK_SECONDS, spare_seconds / 2)))
            return Fault(kind, self._span(spare_seconds / 2))
        delay = 0.0
        if kind != "crash":
            delay = self._span(1)
        elif site != "at disk operation" and dice.random() < 0.3:
            delay = self._span(100)
        downtime = self._span(spare_seconds / 2) if dice.random() < 0.5 else 0
        return Fault(kind, delay, dice.random() < 0.5, downtime)

    def _span(self, longest: float) -> float:
        """Whole milliseconds, with every order of magnitude as likely as the next."""
        if longest < 0.001:
            return 0
        return math.floor(math.pow(longest * 1000, self._random.random())) / 1000
