"""`tfcluster run --trace`, with scripts that need no TensorFlow."""

import signal

from tracing.traces import named, read_trace, table

LATE = """
    import tfcluster
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that a broken barrier is what ends it
    task = tfcluster.current_task()
    task.barrier("start").wait()
    if task.index == 1:
        time.sleep(0.5)
        {fault}
    task.barrier("epoch").wait()
    assert "tensorflow" not in sys.modules
"""


def run_traced(run_spec, script, fault):
    command = script(LATE.format(fault=fault))
    return run_spec({"worker": {"replicas": 2, "command": command}}, "--trace", "t.json")


def test_the_summary_names_the_task_that_was_late(run_spec, script, tmp_path):
    screen = run_traced(run_spec, script, "pass").finish().screen
    first, second = named(read_trace(tmp_path / "t.json"), "barrier epoch")
    assert first.start <= second.start <= first.end
    rows = table(screen, "The others waited for")
    assert second.task in [row[0] for row in rows]


def test_a_failed_run_has_its_trace_and_says_what_is_missing(run_spec, script, tmp_path):
    run = run_traced(run_spec, script, "os.kill(os.getpid(), signal.SIGKILL)")
    screen = run.finish(128 + signal.SIGKILL).screen
    assert "worker:1: its last seconds are missing" in screen
    assert named(read_trace(tmp_path / "t.json"), "barrier start", "worker:0")
