"""`tfcluster bench` as a user runs it."""

import json
import os
import pty
import sys

import pytest
from backends.sshd import Sshd
from programs import TFCLUSTER
from tracing.traces import named, read_trace

import tfcluster.bench as bench
from tfcluster.bench import tables, testbed


def test_a_run_writes_all_that_was_asked_for_and_leaves_no_process(program, tmp_path, monkeypatch):
    # With this, TensorBoard does not import TensorFlow.
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", sys)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    case = ["--workers=2", "--contenders=agent", "--seconds=0.01", "--repeats=3", "--warmup=0"]
    outputs = ["--json", "a.json", "--plot", "a.png", "--logdir", "logs/deep", "--trace", "t.json"]
    screen = program(*TFCLUSTER, "bench", "barrier", *case, *outputs).finish().screen
    assert "agent" in screen
    assert "\x1b" not in screen
    result = bench.load(tmp_path / "a.json")
    assert result.hardware["cores"] >= 1
    assert {"tfcluster", "python", "numpy"} < set(result.versions)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    (run,) = tmp_path.glob("logs/deep/barrier-*/agent")
    scalars = EventAccumulator(str(run)).Reload().Scalars("latency/workers=2")
    assert [scalar.step for scalar in scalars] == [0, 1, 2]
    assert [scalar.value for scalar in scalars] == pytest.approx(result.one().samples)
    slices = read_trace(tmp_path / "t.json")
    assert len(named(slices, "measuring workers 2, agent")) == 2
    assert {each.task for each in named(slices, "barrier timed")} == {"worker:0", "worker:1"}
    assert "ps:0" in {each.task for each in slices}
    assert result.settings["traced"]
    assert "The others waited for" in screen


@pytest.mark.thorough
def test_a_spec_puts_the_tasks_on_other_hosts(program, tmp_path):
    with Sshd.running() as sshd:
        spec = {**sshd.settings(), "hosts": ["a"], "jobs": {"ps": 1, "worker": 1}}
        (tmp_path / "spec.yaml").write_text(json.dumps(spec))
        case = ["--size=4KB", "--op=both", "--contenders=tfcluster", "--seconds=0.01", "--warmup=0"]
        line = ["bench", "ps", *case, "--spec=spec.yaml", "--json=a.json", "--trace=t.json"]
        program(*sshd.prefix, *TFCLUSTER, *line).finish(seconds=200)
        assert "Accepted publickey" in sshd.logs()
        sshd.assert_idle()
    result = bench.load(tmp_path / "a.json")
    assert result.settings["backend"] == "ssh"
    assert result.one(metric="aggregate").median > 0
    assert named(read_trace(tmp_path / "t.json"), "AssignAddVariableOp", "ps:0")


def test_startup_is_refused_for_other_hosts(command, tmp_path):
    (tmp_path / "spec.yaml").write_text("{backend: ssh, hosts: [a], jobs: {ps: 1}}")
    code, output = command("startup", "--spec", "spec.yaml")
    assert (code, "the spec has backend: ssh" in output) == (2, True)


def test_help_imports_nothing_heavy_and_the_benchmarks_no_tensorflow(run_python):
    screen = (
        run_python("""
        import tfcluster.bench, tfcluster.cli
        tfcluster.cli.program.main(["bench", "ps", "--help"], standalone_mode=False)
        print("help:", {"tensorflow", "numpy", "rich", "matplotlib", "pydantic"} & set(sys.modules))
        from tfcluster.bench import *
        print("all:", {"tensorflow", "matplotlib"} & set(sys.modules))
        """)
        .finish()
        .screen
    )
    assert screen.endswith("help: set()\nall: set()\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ps --size 3B", "multiple of 4 bytes"),
        ("ps --size big", '"big" is not a size'),
        ("ps --size ,", "size is empty"),
        ("ps --size 4B,900TB", "of memory, and"),
        ("ps --workers 1,0", 'workers: "0" is not a whole number from 1'),
        ("ps --ps 1.5", 'ps: "1.5" is not a whole number'),
        ("ps --op psuh", 'Did you mean "push"?'),
        ("ps --contenders tfcluster --tcmalloc", "applies to stock"),
        ("ps --seconds nan", "seconds: nan is not a number"),
        ("ps --repeats 0", "repeats"),
        ("ps --warmup -1", "warmup"),
        ("ps --spec missing.yaml", "missing.yaml"),
        ("ps --json missing/a.json", "missing/a.json cannot be written"),
        ("ps --json .", "cannot be written: Is a directory"),
        ("ps --json a.png --plot ./a.png", "a path of their own"),
        ("ps --json a.json --trace a.json", "a path of their own"),
        ("ps --trace missing/t.json", "missing/t.json cannot be written"),
        ("ps --plot missing/a.png", "cannot be written"),
        ("ps --plot a.doc", "must end in one of .png"),
        ("ps --logdir kept.json/logs", "cannot be written: Not a directory"),
        ("ps --json kept.json --plot new.png --logdir new --size 0", "multiple of 4 bytes"),
        ("transfer --size 900TB", "of memory, and"),
        ("barrier --workers 99999999", "of memory, and"),
        ("consistency --workers 1", "from 2"),
        ("consistency --size 900TB", "of memory, and"),
        ("compute --side 9999999", "of memory, and"),
        ("startup --servers 99999999", "of memory, and"),
        ("compare kept.json kept.json", "kept.json is not JSON"),
        ("compare missing.json kept.json", "missing.json cannot be read"),
    ],
)
def test_bad_usage_starts_nothing_and_writes_nothing(command, monkeypatch, tmp_path, line, message):
    monkeypatch.delattr(testbed.Testbed, "expect")  # every benchmark calls it before it starts
    (tmp_path / "kept.json").write_text("old")
    code, output = command(*line.split())
    assert (code, message in output) == (2, True), output
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept.json", "old")]


def test_a_tensor_too_large_for_stock_is_refused(command, monkeypatch):
    monkeypatch.delattr(testbed.Testbed, "expect")  # so that it cannot start, if it is let through
    monkeypatch.setattr("tfcluster.bench.memory.available", lambda: 10**15)
    code, output = command("ps", "--size", "3GB", "--ps", "1,2")
    assert (code, "cannot send 3 GB as one tensor" in output) == (2, True)


def test_a_plot_without_matplotlib_is_refused_before_the_run(command, monkeypatch):
    monkeypatch.delattr(testbed.Testbed, "expect")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, output = command("latency", "--plot", "a.png")
    assert (code, "pip install matplotlib" in output) == (2, True)


def test_compare_fails_only_on_request(command, made_up):
    bench.save(made_up(), "old.json")
    bench.save(made_up(rate=0.7), "new.json")
    assert command("compare", "old.json", "new.json")[0] == 0
    assert command("compare", "new.json", "old.json", "--fail-over", "10")[0] == 0
    assert command("compare", "old.json", "new.json", "--fail-over", "-1")[0] == 2
    code, output = command("compare", "old.json", "new.json", "--fail-over", "10")
    assert (code, "Regression of 30%: 4 KB, push, tfcluster, aggregate" in output) == (1, True)


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w") as writer:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", writer)
            with tables.progress_bar() as progress:
                progress(3, 12, "1 MB, push")
        seen = b""
        while b"1 MB, push" not in seen:
            seen += os.read(reader.fileno(), 4096)
    assert b"3/12" in seen
