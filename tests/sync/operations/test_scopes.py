"""What `scopes.py` assumes of CPython, without any server."""

import contextlib
import queue
from functools import partial

from sync.operations.interrupting import at_each_line

from tfcluster.sync.operations.scopes import ScopedContext


class Manager(ScopedContext):
    def __init__(self):
        super().__init__()
        self.scopes, self.left = [], 0

    def _enter(self, scope):
        self.scopes.append(scope)
        return scope

    def _leave(self, *_):
        self.left += 1


def test_a_scope_is_over_with_its_statement_even_if_exit_was_skipped():
    manager = Manager()

    def use():
        with manager as scope:
            assert not scope.over

    for _ in at_each_line(use):
        assert all(scope.over for scope in manager.scopes)
    assert 0 < manager.left < len(manager.scopes)


def test_the_end_of_the_statement_triggers_the_action():
    ended = queue.SimpleQueue()
    with Manager() as scope:
        scope.after_statement(partial(ended.put, "ended"))
        assert ended.empty()
    assert ended.get_nowait() == "ended"


def test_without_a_statement_only_end_ends_it():
    manager = Manager()
    looked_up = manager.__exit__
    by_hand = manager.__enter__()
    del looked_up
    with contextlib.ExitStack() as stack:
        stacked = stack.enter_context(manager)
    assert (by_hand.over, stacked.over, manager.left) == (False, False, 1)
    by_hand.end()
    assert by_hand.over
