"""Replays events against the supervisor, on a clock that only the test moves."""

import random
import signal

import pytest

from tfcluster.launcher import events as e
from tfcluster.launcher.supervisor import Supervisor
from tfcluster.names import STATE_TASK
from tfcluster.protocol import messages as m
from tfcluster.spec import spec_from_dict

COMMAND = {"command": "true"}
NOTICED = "Traceback (most recent call last):\nUnavailableError: Socket closed\n"


class Replay:
    def __init__(self, jobs, **settings):
        spec = spec_from_dict({"jobs": jobs, **settings})
        self.supervisor = Supervisor(spec, log_path=str, last_output=lambda task: "")
        self.now, self.history = 0.0, []
        self.send(e.Begin())

    def send(self, event):
        for decision in self.supervisor.handle(event, self.now):
            self.history.append((self.now, decision))

    def come_up(self):
        for task in self.supervisor.roster:
            self.send(m.Started(task.name, 1))
            self.send(m.Ready(task.name))
        return self

    def exit(self, task, code):
        self.send(m.Exited(task, code))
        self.send(m.Cleared(task))

    def wait(self, seconds):
        end = self.now + seconds
        while (deadline := self.supervisor.deadline) is not None and deadline <= end:
            self.now = deadline
            self.send(e.Tick())
        self.now = end

    def of(self, kind):
        return [(when, decision) for when, decision in self.history if isinstance(decision, kind)]

    @property
    def signals(self):
        return [
            (when, d.name, [t for t in d.tasks if t])
            for when, d in self.of(m.Signal)
            if any(d.tasks)
        ]


def test_stopping_is_linger_term_grace_kill_with_the_ps_last():
    run = Replay(
        {"ps": 1, "chief": COMMAND, "worker": COMMAND, "other": COMMAND}, wait_for=["chief"]
    )
    run.come_up().exit("chief:0", 0)
    run.wait(6)
    run.exit("other:0", -15)
    run.wait(10)
    run.exit("worker:0", -9)
    assert not run.of(e.Finish)
    run.exit("ps:0", -15)
    assert run.signals == [
        (5, "SIGTERM", ["worker:0", "other:0"]),
        (15, "SIGKILL", ["worker:0"]),
        (16, "SIGTERM", ["ps:0"]),
    ]
    assert len(run.of(e.Finish)) == 1
    assert run.supervisor.outcome.status == "succeeded"


def test_a_failure_after_the_work_is_done_does_not_undo_success():
    run = Replay({"ps": 1, "chief": COMMAND, "worker": COMMAND}).come_up()
    run.exit("chief:0", 0)
    run.exit("worker:0", 1)
    assert run.supervisor.outcome.exit_code == 0
    assert run.signals[-1] == (0, "SIGTERM", ["ps:0"])


def test_a_witness_is_blamed_only_if_no_other_cause_shows():
    run = Replay({"ps": 1, "chief": COMMAND}).come_up()
    run.send(m.Raised("chief:0", 1, NOTICED))
    run.wait(0.9)
    assert run.supervisor.outcome is None
    run.wait(0.2)
    assert run.supervisor.outcome.cause == "chief:0"


def test_a_task_killed_on_purpose_ends_nothing_but_explains_what_follows():
    run = Replay({"ps": 1, "chief": COMMAND}).come_up()
    run.send(e.Kill("ps:0"))
    run.exit("ps:0", -9)
    run.wait(1000)
    assert run.supervisor.outcome is None
    run.send(m.Raised("chief:0", 1, NOTICED))
    run.wait(1)
    assert (run.supervisor.outcome.cause, run.supervisor.outcome.exit_code) == ("ps:0", 137)


def test_a_resident_task_that_exits_with_0_has_failed():
    run = Replay({"ps": 1, "chief": COMMAND}).come_up()
    run.exit("ps:0", 0)
    assert (run.supervisor.outcome.cause, run.supervisor.outcome.exit_code) == ("ps:0", 1)


@pytest.mark.parametrize("where", ["job", "cluster"])
def test_two_restarts_are_three_attempts_with_a_growing_back_off(where):
    job, settings = ({"restarts": 2}, {}) if where == "job" else ({}, {"restarts": 2})
    run = Replay({"worker": {**COMMAND, **job}}, **settings)
    for _ in range(3):
        run.come_up().exit("worker:0", 1)
        run.wait(10)
    assert [(when, d.attempt) for when, d in run.of(e.StartTask)] == [(0, 0), (0.5, 1), (11, 2)]
    assert run.supervisor.outcome.status == "failed"


def test_the_spare_state_server_starts_once_and_only_when_needed():
    run = Replay({"worker": COMMAND}).come_up()
    assert len(run.of(e.StartTask)) == 1
    run.send(m.NeedState())
    run.send(m.NeedState())
    assert [d.task for _, d in run.of(e.StartTask)] == ["worker:0", STATE_TASK]


def test_a_timeout_ends_the_run_even_if_the_agent_answers_nothing():
    run = Replay({"ps": 1}, timeouts={"start": 10})
    run.wait(100)
    assert run.supervisor.outcome.exit_code == 124
    assert len(run.of(e.Finish)) == 1


@pytest.mark.parametrize("seed", range(300))
def test_any_order_of_events_ends_once_with_nothing_running(seed):
    dice = random.Random(seed)
    jobs = {
        "ps": dice.randint(0, 1),
        "chief": COMMAND,
        "worker": {**COMMAND, "replicas": 2, "restarts": dice.randint(0, 2)},
    }
    run = Replay(jobs, restarts=dice.randint(0, 2), timeouts={"run": 60})
    running, uncleared, seen = set(), set(), 0
    while not run.of(e.Finish):
        assert run.now < 200
        for _, decision in run.history[seen:]:
            seen += 1
            if isinstance(decision, e.StartTask):
                assert decision.task not in running | uncleared, "two processes for one task"
                running.add(decision.task)
                run.send(m.Started(decision.task, 1))
                run.send(m.Ready(decision.task))
            elif isinstance(decision, m.Signal) and decision.name == "SIGKILL":
                for task in sorted(set(decision.tasks) & (running | uncleared)):
                    if task in running:
                        run.send(m.Exited(task, -9))
                    run.send(m.Cleared(task))
                    running.discard(task)
                    uncleared.discard(task)
        if seen < len(run.history) or run.of(e.Finish):
            continue
        task, roll = dice.choice([t.name for t in run.supervisor.roster]), dice.random()
        if roll < 0.25 and task in running:
            running.remove(task)
            uncleared.add(task)
            run.send(m.Exited(task, dice.choice([0, 0, 1, -9])))
        elif roll < 0.5 and task in uncleared:
            uncleared.remove(task)
            run.send(m.Cleared(task))
        elif 0.5 < roll < 0.54 and task in running:
            run.send(m.Raised(task, 1, dice.choice([NOTICED, "ValueError"])))
        elif 0.54 < roll < 0.58:
            run.send(e.Kill(task, restart=dice.random() < 0.7))
        elif 0.58 < roll < 0.59:
            run.send(dice.choice([m.Interrupted(signal.SIGINT), e.Close(), m.NeedState()]))
        else:
            run.wait(dice.choice([0.1, 0.4, 1]))
    assert len(run.of(e.Finish)) == len(run.of(e.Conclude)) == 1
    assert not running | uncleared


def test_the_run_timeout_holds_through_restarts_of_the_cluster():
    run = Replay({"worker": COMMAND}, restarts=9, timeouts={"run": 1})
    for _ in range(4):
        if run.supervisor.roster["worker:0"].now.running:
            run.exit("worker:0", 1)
        run.wait(2)
    assert run.supervisor.outcome.status == "timed_out"


def test_a_hang_of_the_mirrored_strategy_on_a_ps_is_warned_of_early_and_then_timed_out():
    stuck = {"worker:0": 'File "collective_all_reduce_strategy.py", line 6 in _initialize_multi'}
    run = Replay({"ps": 1, "worker": COMMAND}).come_up()
    for seconds, stacks in [(20, stuck), (100, {}), (5, stuck)]:
        assert run.supervisor.outcome is None
        run.wait(seconds)
        run.send(e.Inspected(run.of(e.Inspect)[-1][1].number, stacks))
    ((when, warning),) = run.of(e.Say)
    assert (when, "Remove the ps job" in warning.text) == (20, True)
    assert run.supervisor.outcome.status == "timed_out"
