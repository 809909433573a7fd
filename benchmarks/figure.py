"""One measured figure beside its target."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = "".join(
            f"{word} {at:g}{self.unit}" for word, at in bounds.items() if at is not None
        )
        verdict = "MISSED" if self.missed else "met" if target else ""
        return f"{self.name:58}{self.value:8.3g}{self.unit:6}{target:17}{verdict:8}{self.detail}"


def ratio(name: str, ours: float, theirs: float, unit: str, **target: float) -> Figure:
    detail = f"{ours:.4g} against {theirs:.4g} {unit}"
    return Figure(name, ours / theirs, "x", detail, target.get("at_least"), target.get("at_most"))


def seconds(action: Callable[[], object], count: int = 1) -> float:
    """The mean time of `count` calls in a row."""
    start = time.perf_counter()
    for _ in range(count):
        action()
    return (time.perf_counter() - start) / count


def interleaved(rounds: int, *contenders: Callable[[], dict[str, float]]) -> dict[str, float]:
    """The median of each figure. Contenders alternate, so that a change of load hits them all."""
    samples: dict[str, list[float]] = {}
    for _ in range(rounds):
        for contender in contenders:
            for name, value in contender().items():
                samples.setdefault(name, []).append(value)
    return {name: statistics.median(values) for name, values in samples.items()}
