"""Finds the tasks that the others waited for."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tfcluster.names import list_tasks
from tfcluster.tracing.tally import Tally

Interval = tuple[int, int]

_LONGEST_RELEASE = 20_000_000
"""In ns. A round that ends later than this after its last arrival waited for an untraced task."""


def blames(tally: Tally) -> Counter[tuple[str, str]]:
    """The time, summed over the waiters, that was spent waiting for each task and at what."""
    found = tally.blames.copy()
    for (what, members), times in tally.group_waits.items():
        untraced = list_tasks([member for member in members if member not in times], most=3)
        for waits in _rounds(times):
            last = max(waits, key=lambda task: waits[task][0])
            arrival, release = waits[last][0], min(end for _, end in waits.values())
            if untraced and release - arrival > _LONGEST_RELEASE:
                last, arrival = f"{untraced} (not traced)", release
            found[last, what] += sum(arrival - start for start, _ in waits.values())
    return +found


def _rounds(times: Mapping[str, Sequence[int]]) -> Iterator[dict[str, Interval]]:
    """The waits that belong together, which are those that share an instant.

    Counting rounds would not do: tasks begin to record at different ones, and are restarted.
    """
    left = {
        task: sorted(zip(each[::2], each[1::2], strict=True), reverse=True)
        for task, each in times.items()
    }
    while all(left.values()):
        waits = {task: each[-1] for task, each in left.items()}
        first_out = min(waits, key=lambda task: waits[task][1])
        together = all(start <= waits[first_out][1] for start, _ in waits.values())
        if together:
            yield waits
        for task in left if together else [first_out]:
            left[task].pop()
