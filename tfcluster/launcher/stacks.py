"""Turns faulthandler's dumps into stacks that read like tracebacks."""

import linecache
import re
from collections import defaultdict

from tfcluster.names import list_tasks

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PLUMBING = re.compile(
    r"<frozen |/(threading|runpy)\.py$"
    r"|/tfcluster/task/(fork_server|preloaded|(boot/)?resident|link|probe|debugger)\.py$"
    r"|/tfcluster/protocol/connection\.py$"
)
_OWN_THREAD = re.compile(
    r"/tfcluster/(sync/(lines|windows/service)|task/inquiries|tracing/recorder)\.py$"
)
_LIBRARY = re.compile(r"/tfcluster/(sync|task|training|checkpoints|tracing)/[\w/]+\.py$")


def format_stacks(dumps: dict[str, str]) -> str:
    """Tasks with the same stacks share a section."""
    sections = defaultdict(list)
    for task, dump in dumps.items():
        sections[_format_dump(dump)].append(task)
    return "\n".join(
        f"{list_tasks(tasks)} {text}"
        if text.startswith("(")
        else f"Stack of {list_tasks(tasks)}:\n{text}"
        for text, tasks in sections.items()
    )


def _format_dump(dump: str) -> str:
    if dump.startswith("("):  # the reason why there is none
        return dump
    # faulthandler lists the main thread last, and the most recent call first.
    threads = [_format_thread(text) for text in reversed(re.split(r"(?m)^.*hread 0x.*$", dump))]
    distinct = list(dict.fromkeys(filter(None, threads)))
    if distinct:
        return "\n  Another thread:\n".join(distinct)
    return "(idle)" if "resident.py" in dump else "(waiting for TensorFlow to be imported)"


def _format_thread(text: str) -> str:
    frames = [frame for frame in reversed(_FRAME.findall(text)) if not _PLUMBING.search(frame[0])]
    if frames and _OWN_THREAD.search(frames[0][0]):
        return ""
    lines, inside = [], False
    for file, number, function in frames:
        # Where a wait of ours is in its own loop says nothing, and would keep equal stacks apart.
        was_inside, inside = inside, bool(_LIBRARY.search(file))
        if not (was_inside and inside):
            lines.append(f'  File "{file}", line {number}, in {function}')
            if source := linecache.getline(file, int(number)).strip():
                lines.append(f"    {source}")
    return "\n".join(lines)
