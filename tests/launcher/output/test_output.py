import os
import pty
import re
import subprocess
from pathlib import Path

import pytest
from effort import scaled
from hypothesis import given, settings
from hypothesis import strategies as st
from waiting import until

from tfcluster.launcher.output.lines import LONGEST_LINE, LineBuffer, clean


def flood(megabytes, end):
    """A script that prints lines of 100 bytes."""
    return f"for _ in range({2 * megabytes}): sys.stdout.write(('x' * 99 + {end!r}) * 5000)"


def worker(command, replicas=1):
    return {"worker": {"command": command, "replicas": replicas}}


def peak_megabytes(run):
    """Of the launcher, the watchdog and the agent."""
    pids = [run.process.pid, *(process.pid for process in run.agents())]
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return [int(size) / 1024 for size in re.findall(r"VmHWM:\s*(\d+)", statuses)]


def test_lines_are_live_also_without_a_flush_or_a_newline(run_spec, script):
    run = run_spec(worker(script("print('first'); print('waiting...', end=''); signal.pause()")))
    assert run.expect(r"worker:0 \| first\nworker:0 \| waiting\.\.\.\n")


def test_lines_of_different_tasks_never_mix(run_spec, script):
    command = script("""
        for _ in range(2000):
            for piece in (me[-1] * 40, me[-1] * 40, "\\n"):
                os.write(1, piece.encode())
    """)
    run = run_spec(worker(command, 4)).finish()
    for index in "0123":
        assert run.lines_of(f"worker:{index}") == [index * 80] * 2000


def test_progress_bars_and_foreign_bytes_are_tamed_but_logged_whole(run_spec, script):
    raw = (
        b"".join(b"\x08\x08\r%d%%" % n for n in range(101)) + b"\n\xff\xfe ok\r\n\x1b[2J\x1b[1mend"
    )
    run = run_spec(worker(script(f"os.write(1, {raw!r})"))).finish()
    assert run.lines_of("worker:0") == ["100%", "\ufffd\ufffd ok", "end"]
    assert run.log("worker:0") == raw


def test_text_that_the_console_cannot_encode_does_no_harm(run_spec, script):
    command = script("os.write(1, 'caf\\u00e9\\n'.encode())")
    run = run_spec(worker(command), environ={"PYTHONIOENCODING": "ascii"}).finish()
    assert run.lines_of("worker:0") == ["caf?"]


@pytest.mark.parametrize("end", ["x", "\r", "\n"], ids=["one line", "progress bar", "many lines"])
def test_much_output_takes_no_memory(run_spec, script, tmp_path, end):
    megabytes = scaled(30, 100)
    command = script(f"""
        open("ready", "w")
        while not os.path.exists("go"):
            time.sleep(0.01)
        {flood(megabytes, end)}
        print(); open("done", "w"); signal.pause()
    """)
    run = run_spec(worker(command), popen={"stdout": subprocess.DEVNULL})
    until((tmp_path / "ready").exists)
    before = peak_megabytes(run)
    (tmp_path / "go").touch()
    until((tmp_path / "done").exists)
    for old, new in zip(before, peak_megabytes(run), strict=True):
        assert new < min(70, old + 20)
    run.process.terminate()
    assert len(run.finish(143).log("worker:0")) == megabytes * 1_000_000 + 1


@pytest.mark.parametrize("reader", ["closed", "stuck"])
def test_a_reader_that_stops_reading_does_not_stall_the_run(run_spec, script, reader):
    run = run_spec(
        worker(script(flood(5, "\n") + "\nsys.exit(5)")), popen={"stdout": subprocess.PIPE}
    )
    with run.process.stdout as stdout:
        assert stdout.readline().startswith(b"worker:0 | xxx")
        if reader == "closed":
            stdout.close()
        screen = run.finish(5).screen
    assert "Root cause: worker:0 exited with code 5" in screen
    assert "BrokenPipe" not in screen
    assert len(run.log("worker:0")) == 5_000_000


def test_a_signal_gets_through_a_flood(run_spec, tmp_path):
    # The flood must neither fill the disk nor go on for ever if this process is killed.
    (tmp_path / "out/logs").mkdir(parents=True)
    for index in range(2):
        (tmp_path / f"out/logs/worker-{index}.log").symlink_to(os.devnull)
    run = run_spec(
        worker("timeout 120 yes", 2), "--run-dir", "out", popen={"stdout": subprocess.PIPE}
    )
    with run.process.stdout as stdout:
        stdout.readline()
        run.process.terminate()
        run.finish(143, seconds=30)


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_a_colour_for_each_task(run_spec, no_color, coloured):
    ours, theirs = pty.openpty()
    environ = {"TERM": "xterm", "NO_COLOR": no_color}
    run_spec(worker("echo hello", 2), environ=environ, popen={"stdout": theirs}).finish()
    colours = re.findall(rb"(\x1b\[\d+m)?worker:\d \| (?:\x1b\[0m)?hello", os.read(ours, 4096))
    os.close(ours)
    os.close(theirs)
    assert len(colours) == 2
    assert len(set(colours)) == (2 if coloured else 1)


def test_only_known_harmless_lines_are_dropped():
    prefix = "0000 00:00:1700000000.000000    12 file.cc:57] "
    harmless = (
        f"E{prefix}failed call to cuInit: INTERNAL: Failed call to cuInit: UNKNOWN ERROR (303)\n"
        "=== Source Location Trace: === \nexternal/cuda_status.cc:50\n\n"
        f'I{prefix}SessionOptions: x\ndevice_count {{\n  key: "CPU"\n}}\n\n'
        f"E{prefix}      bad uri.scheme: ''\nE{prefix}            ^ here\n"
        f"E{prefix}      cannot parse value of 'http_proxy' env var\n"
    )
    real = f"E{prefix}failed call to cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH\n\nloss: 0.1\n"
    assert clean(harmless + real + harmless) == real


def test_a_long_line_is_cut_and_the_next_is_whole():
    buffer = LineBuffer()
    text = "".join(buffer.feed(piece) for piece in [b"x" * 50_000] * 9 + [b"\nnext\n"])
    assert text == "x" * LONGEST_LINE + " [cut: the whole line is in the log]\nnext\n"


@settings(derandomize=True, database=None, deadline=None, max_examples=scaled(100, 400))
@given(st.lists(st.lists(st.sampled_from([b"a", b"\r", b"\n", b"\xc3", b"\xa9"])).map(b"".join)))
def test_lines_do_not_depend_on_how_the_output_arrives(pieces):
    buffer = LineBuffer()
    text = "".join(buffer.feed(piece) for piece in [*pieces, b"\n"])
    states = [line.rstrip(b"\r").rpartition(b"\r")[2] for line in b"".join(pieces).split(b"\n")]
    assert text == (b"\n".join(states) + b"\n").decode(errors="replace")


def test_a_pager_that_reads_late_still_gets_the_report(run_spec, tmp_path):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    run = run_spec(worker("sh -c 'seq 20000; exit 3'"), popen=streams)
    until(lambda: list(tmp_path.glob(".tfcluster/runs/*/summary.json")))
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(6)  # longer than it waits for a reader of stdout alone
    with run.process.stdout as pipe:
        text = pipe.read().decode()
    assert "worker:0 | 20000\n" in text
    assert "Root cause: worker:0 exited with code 3" in text
