"""The text that comes with a trace: where the time went, and who was waited for."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from tfcluster.names import list_tasks
from tfcluster.tracing.blame import blames
from tfcluster.tracing.events import OF_TENSORFLOW, OP
from tfcluster.tracing.tally import Tally

_ROWS = 8
_SECTIONS: dict[str, Callable[[str], bool]] = {
    "Time by op": lambda kind: kind == OP,
    "Functions, transfers and waits in TensorFlow": lambda kind: kind in OF_TENSORFLOW[1:],
    "Time in tfcluster": lambda kind: kind not in OF_TENSORFLOW,
}


def summarize(tally: Tally) -> str:
    parts = [_times(tally, title, belongs) for title, belongs in _SECTIONS.items()]
    parts.append(_waited_for(tally))
    text = "\n\n".join(filter(None, parts)) or "Nothing was recorded."
    return "\n\n".join(filter(None, [text, "\n".join(omissions(tally))]))


def omissions(tally: Tally) -> list[str]:
    lines = []
    if (kept := len(tally.events)) and tally.dropped:
        lines.append(
            f"The timeline keeps {kept:,} events and drops {tally.dropped:,}, none longer than "
            f"{_duration(tally.longest_dropped)}. The sums count them all."
        )
    notes: dict[str, Counter[str]] = defaultdict(Counter)
    for (task, text), count in sorted(tally.notes.items()):
        notes[text][task] += count
    for text, tasks in notes.items():
        lines.append(f"{list_tasks(list(tasks))}: {text.replace('{}', f'{tasks.total():,}')}.")
    return lines


def _times(tally: Tally, title: str, belongs: Callable[[str], bool]) -> str:
    counts: Counter[str] = Counter()
    times: dict[str, Counter[str]] = defaultdict(Counter)
    for (task, indirect, kind, name), (count, time) in tally.totals.items():
        if belongs(kind) and not (indirect and task in tally.profiled):
            label = name if kind == OP else f"{kind} {name}"
            counts[label] += count
            times[label][task] += time
    rows = [
        (label, _duration(by_task.total()), f"{counts[label]:,}", by_task.most_common(1)[0][0])
        for label, by_task in sorted(times.items(), key=lambda item: -item[1].total())
    ]
    return _table((title, "time", "calls", "most on"), rows)


def _waited_for(tally: Tally) -> str:
    causes: dict[str, Counter[str]] = defaultdict(Counter)
    for (task, what), time in blames(tally).items():
        causes[task][what] += time
    everything = sum(each.total() for each in causes.values())
    rows = [
        (task, _duration(at.total()), f"{at.total() / everything:.0%}", at.most_common(1)[0][0])
        for task, at in sorted(causes.items(), key=lambda item: -item[1].total())
    ]
    return _table(("The others waited for", "time", "share", "most at"), rows)


def _table(head: tuple[str, str, str, str], rows: Sequence[tuple[str, str, str, str]]) -> str:
    shown = [head, *((f"  {_plain(name)}", *rest) for name, *rest in rows[:_ROWS])]
    lines = [
        f"{name:<46}{time:>10}{count:>11}  {_plain(most)}" for name, time, count, most in shown
    ]
    more = [f"  and {len(rows) - _ROWS:,} more"] if len(rows) > _ROWS else []
    return "\n".join([*lines, *more]) if rows else ""


def _plain(name: str) -> str:
    text = name if name.isprintable() else repr(name)
    return text if len(text) <= 44 else f"{text[:28]}...{text[-13:]}"


def _duration(nanoseconds: int) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:,.2f} {unit}"
    return f"{nanoseconds / 1e3:.2f} us"
