"""Interrupts an action at each point in turn, as Ctrl-C or a timeout by signal can."""

import itertools
import signal
import sys
import threading
from contextlib import contextmanager, suppress

from effort import THOROUGH
from waiting import until

# These change nothing that outlasts the call, so a line of theirs is as good as the caller's line.
_PURE = "/arguments.py", "/arrays.py", "/clock.py", "/deadline.py", "/forking.py", "/layout.py"


class Interrupt(KeyboardInterrupt):
    pass


def at_each_line(action, prepare=lambda: None, every=1):
    """Yields after each run that a trace hook has cut short, at one line later each time.

    The error stays alive meanwhile, as in a handler, so nothing may rely on its frames being freed.
    """
    for number in itertools.count(0, every):
        prepare()
        hook = _Hook(number)
        try:
            hook.run(action)
        except Interrupt:
            yield hook.where
        if not hook.where:
            assert number > 5, "the hook saw hardly any line"
            return


def at_each_step(action, fate, prepare=lambda: None, then_at_line=None):
    """Yields after each run that a real signal has ended while its nth step was on the way.

    That step is held until the caller has got its error. Then its `fate` is to be "slow", or to be
    "lost" as at a frozen server: it times out, and runs only when the yielded function is called.
    `then_at_line` adds a second interrupt, that many lines after the first.
    """
    for number in itertools.count():
        prepare()
        held = _HeldStep(number, fate)
        hook = _Hook(then_at_line, armed=False)
        with _handling(hook), _steps_go_through(held):
            try:
                hook.run(action)
                until(lambda held=held: not held.is_signalling)
            except Interrupt:
                held.released.set()
                yield held.thaw
            else:
                assert number > 0, "the action sent no step"
                return
            finally:
                held.released.set()


def hook_steps():
    """Must come before the first use of shared state in this process."""
    from tfcluster.sync.operations import operation
    from tfcluster.sync.rpc.session import Session

    operation.UNDO_TIMEOUT = 0  # a caller that waits for the undos would hide a wrong order
    compile_step = Session.compile

    def compile_hooked(session, build):
        step = compile_step(session, build)
        return lambda *feeds: _routes[-1](step, feeds)

    Session.compile = compile_hooked


_routes = [lambda step, feeds: step(*feeds)]


@contextmanager
def _steps_go_through(route):
    _routes.append(route)
    try:
        yield
    finally:
        _routes.pop()


@contextmanager
def _handling(hook):
    def interrupt(*_):
        hook.armed = True
        raise Interrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, before)


class _Hook:
    def __init__(self, lines, armed=True):
        self.left, self.armed, self.where = lines, armed, None

    def run(self, action):
        sys.settrace(None if self.left is None else self)
        try:
            action()
        finally:
            sys.settrace(None)

    def __call__(self, frame, event, _):
        path = frame.f_code.co_filename
        is_dull = (
            "/tfcluster/" not in path or path.endswith(_PURE) or frame.f_code.co_name == "__init__"
        )
        is_tests_own = path == "<dynamic-code>" or "/tests/" in path  # its `with` statements count
        # A hook, unlike a signal, can leave threading's own lock held for the whole process.
        counts = path not in (__file__, threading.__file__) and (
            THOROUGH or is_tests_own or not is_dull
        )
        if event in ("call", "line") and self.armed and counts:
            self.left -= 1
            if self.left < 0:
                self.where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise Interrupt
        return self


class _HeldStep:
    def __init__(self, number, fate):
        self.released, self.is_signalling = threading.Event(), False
        self._count, self._number, self._fate = itertools.count(), number, fate
        self._lost = None

    def __call__(self, step, feeds):
        import tensorflow as tf

        if self.released.is_set() or next(self._count) != self._number:
            return step(*feeds)
        self.is_signalling = True  # of a step that the action does not wait for, such as a wake-up
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
        self.released.wait()
        if self._fate == "lost":
            self._lost = step, [feed.copy() for feed in feeds]
            raise tf.errors.DeadlineExceededError(None, None, "Deadline Exceeded")
        threading.Event().wait(0.02)  # for an operation that does not wait for it to get ahead
        return step(*feeds)

    def thaw(self):
        import tensorflow as tf

        if self._lost:
            step, feeds = self._lost
            with suppress(tf.errors.OpError):
                step(*feeds)
