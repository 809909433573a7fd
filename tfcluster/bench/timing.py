"""Times a step inside tasks. Each reads only its own clock, so they may be on different hosts."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfcluster.task.handle import Task

Action = Callable[[], object]

_GAIN = 1.1
"""A round that beats all earlier ones by this factor shows that the rate is still rising."""
_STEADY_ROUNDS = 2
_MOST_WARMUP_ROUNDS = 30


@dataclass(frozen=True)
class Durations:
    seconds: float
    """The least length of a round."""
    repeats: int
    warmup: float


@dataclass(frozen=True)
class TimedRound:
    """The lists have an item for each worker."""

    seconds: float
    """From the barrier before the first step to the barrier after everyone's last."""
    steps: list[int]
    busy: list[float]
    """The seconds that each spent in its own steps."""
    notes: list[Any]
    """What `measure`'s `note` returned."""

    @property
    def rate(self) -> float:
        """Steps per second, of all workers together."""
        return sum(self.steps) / self.seconds


@dataclass
class Timing:
    rounds: list[TimedRound]
    steps: list[int]
    """Of each worker, with those of the warm-up."""
    mismatch: str | None = None
    """What was wrong with the final value."""

    def rates(self, work: float) -> list[float]:
        """For steps that each do `work`."""
        return [each.rate * work for each in self.rounds]

    def latencies(self) -> list[float]:
        return [each.seconds / max(each.steps) for each in self.rounds]


def measure(
    task: "Task",
    step: Action,
    durations: Durations,
    *,
    among: str = "worker",
    lockstep: bool = False,
    note: Callable[[int], object] = lambda steps: None,
) -> Timing:
    """Warms up and times `step` on all tasks of `among`, which all get the same Timing.

    With `lockstep` they take equally many steps. After each round, while nobody takes a step,
    `note` is called with the number of steps that all took in it.
    """
    barrier = task.barrier("bench", among)
    rounds: list[TimedRound] = []

    def add_round() -> None:
        count = _steps_to_fill(rounds, durations.seconds) if lockstep else None
        barrier.wait()
        start = time.perf_counter()
        own = _repeat(step, count, start + durations.seconds)
        busy = time.perf_counter() - start
        steps = barrier.gather(own)
        seconds = time.perf_counter() - start
        spans, busy_times, notes = zip(
            *barrier.gather((seconds, busy, note(sum(steps)))), strict=True
        )
        # The task that the barrier let go first has seen the whole interval.
        rounds.append(TimedRound(max(spans), steps, list(busy_times), list(notes)))

    while not is_warm(rounds, durations.warmup):
        add_round()
    for _ in range(durations.repeats):
        add_round()
    totals = [sum(steps) for steps in zip(*(each.steps for each in rounds), strict=True)]
    return Timing(rounds[-durations.repeats :], totals)


def is_warm(rounds: list[TimedRound], warmup: float) -> bool:
    """Memory that is touched for the first time can be many times slower than it is later."""
    if not warmup:
        return bool(rounds)  # the first step builds graphs and connections
    # That first round may outlast `warmup` by itself, and warms nothing else.
    if len(rounds) <= _STEADY_ROUNDS or sum(each.seconds for each in rounds[1:]) < warmup:
        return False
    rates = [each.rate for each in rounds]
    rising = max(rates[-_STEADY_ROUNDS:]) > _GAIN * max(rates[:-_STEADY_ROUNDS])
    return not rising or len(rounds) >= _MOST_WARMUP_ROUNDS


def _steps_to_fill(rounds: list[TimedRound], seconds: float) -> int:
    return max(2, round(seconds * rounds[-1].steps[0] / rounds[-1].seconds)) if rounds else 2


def _repeat(step: Action, count: int | None, end: float) -> int:
    """Takes `count` steps, or without one at least a step and as many as start before `end`."""
    if count is not None:
        for _ in range(count):
            step()
        return count
    steps = 0
    while not steps or time.perf_counter() < end:
        step()
        steps += 1
    return steps
