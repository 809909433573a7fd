"""`run --tmux`: a window per task, with its output and its debugger prompts.

The tasks stay under their agents. A window only runs a viewer, which ends with the launcher, so no
window outlasts even a launcher that is killed.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tfcluster.errors import SpecError
from tfcluster.launcher.inspection.prompts import Prompts
from tfcluster.launcher.inspection.terminal import owns_keyboard
from tfcluster.launcher.policy import events as e
from tfcluster.launcher.run import Run
from tfcluster.protocol.messages import DebuggerResumed, DebuggerStopped
from tfcluster.system.signals import tstp_allowed

_TIMEOUT = 10.0
_POLL_INTERVAL = 0.2
_MOST_WINDOWS = 128
# Imports this copy of tfcluster, even if the window's folder holds another.
_BOOT = "import sys; sys.path[0] = sys.argv.pop(1); import tfcluster.cli as cli; cli.main()"
_VIEWER = [sys.executable, "-c", _BOOT, str(Path(__file__).resolve().parents[3]), "debug", "--wait"]


def check_tmux(tasks: int) -> None:
    if not shutil.which("tmux"):
        raise SpecError("--tmux needs tmux. Install it, or use `tfcluster logs NAME TASK -f`.")
    if tasks > _MOST_WINDOWS:
        raise SpecError(
            f"--tmux is for up to {_MOST_WINDOWS} tasks. Use `tfcluster logs NAME TASK -f`."
        )


class TmuxWindows:
    """Inside tmux they join the current session. Elsewhere a new one takes over the terminal."""

    def __init__(self, run: Run, prompts: Prompts) -> None:
        self._run, self._prompts = run, prompts
        self._windows: dict[str, str] = {}
        self._shown: str | None = None
        self._client: subprocess.Popen[bytes] | None = None
        run.observers.append(self._on_event)
        run.cleanup.callback(self._close)

    def _on_event(self, event: e.Event | e.Conclude) -> None:
        if isinstance(event, e.Begin):
            try:
                self._open()
            except (OSError, subprocess.SubprocessError) as error:
                reason = str(getattr(error, "stderr", None) or error).strip()
                self._run.warn(f"tmux failed ({reason}), so the run goes on without it.")
        elif isinstance(event, DebuggerStopped) or (
            isinstance(event, DebuggerResumed) and event.how != "step"
        ):
            self._show_a_prompt()

    def _show_a_prompt(self) -> None:
        """Selects a window with a prompt, which would look like a hang if hidden, unless one is."""
        stopped = [task for task in self._windows if task in self._prompts.tasks]
        if self._shown not in stopped:
            self._shown = next(iter(stopped), None)
            with contextlib.suppress(KeyError, OSError, subprocess.SubprocessError):
                _tmux("select-window", "-t", self._windows[self._shown or ""])

    def _open(self) -> None:
        run, inside = self._run, bool(os.environ.get("TMUX"))
        session = re.sub(r"[^A-Za-z0-9_-]", "_", f"tfcluster-{run.name}")
        for task in run.spec.tasks:
            if inside:
                where = ["new-window"]
            elif self._windows:
                where = ["new-window", "-t", f"={session}:"]
            else:
                where = ["new-session", "-s", session]
            named = ["-d", "-P", "-F", "#{window_id}", "-n", task]
            self._windows[task] = _tmux(*where, *named, "--", *_VIEWER, run.name, task).strip()
        self._prompts.expect_viewers([*self._windows])
        if inside:
            run.console.say("Each task has a window in this tmux session.")
        elif not owns_keyboard() or not os.isatty(1):
            run.console.say(f"Each task has a window: tmux attach -t {session}")
        else:
            run.console.cover(True)
            self._client = subprocess.Popen(["tmux", "attach", "-t", f"={session}"])
            self._watch(session)

    def _watch(self, session: str) -> None:
        if self._client and self._client.poll() is None:
            self._run.loop.later(_POLL_INTERVAL, lambda: self._watch(session))
        else:
            self._run.console.cover(False)
            self._run.console.say(f"To see the windows again: tmux attach -t {session}")

    def _close(self) -> None:
        for window in self._windows.values():
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                _tmux("kill-window", "-t", window)
        if self._client:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._client.wait(1)
            self._client.terminate()  # it has gone on to another session of the user's
            self._client.wait()
        self._run.console.cover(False)


@tstp_allowed()  # or Ctrl-Z would never work in the windows of a server that this starts
def _tmux(*args: str) -> str:
    return subprocess.run(
        ["tmux", *args],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=True,
        timeout=_TIMEOUT,
    ).stdout
