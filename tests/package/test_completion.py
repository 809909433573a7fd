"""The Tab key, in real shells on a terminal."""

import contextlib
import fcntl
import os
import pty
import shutil
import sys
import termios
import uuid
from pathlib import Path

import pytest
from waiting import until

import tfcluster

SHELLS = {
    "bash": (["--norc", "-i"], 'eval "$(tfcluster completion bash)"'),
    "zsh": (["-f", "-i"], 'autoload compinit; compinit -uD; eval "$(tfcluster completion zsh)"'),
    "fish": (["--no-config", "-i"], "tfcluster completion fish | source"),
}


@pytest.fixture(scope="module")
def name():
    """Of a running cluster. No other one starts like it."""
    name = f"{uuid.uuid4().hex}-train"
    sleeper = {"command": "sleep 600"}
    with tfcluster.launch({"name": name, "jobs": {"worker": sleeper, "chief": sleeper}}):
        yield name


@pytest.fixture(params=SHELLS)
def complete(request, program, tmp_path):
    """Types these words and a Tab, and returns the words that are then on the line."""
    shell, (options, setup) = request.param, SHELLS[request.param]
    if not shutil.which(shell) and not os.environ.get("CI"):
        pytest.skip(f"needs {shell}")
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {"PATH": path, "HOME": str(tmp_path), "TERM": "xterm", "EDITOR": "", "VISUAL": ""}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    program(shell, *options, env=env, preexec_fn=take_terminal, **streams)
    seen, answer = bytearray(), tmp_path / "answer"

    def enter(keys):
        def answered():
            with contextlib.suppress(BlockingIOError):
                seen.extend(os.read(ours, 65536))
            return answer.exists() and answer.read_text().endswith("\n")

        answer.unlink(missing_ok=True)
        os.write(ours, f"{keys} > answer\r".encode())
        until(answered, explain=lambda: seen.decode(errors="replace"))
        return answer.read_text().strip()

    enter(f"{setup}; echo")
    yield lambda words: enter(f"tfcluster {words}\t\x01echo \x05").removeprefix("tfcluster ")
    os.close(ours)
    os.close(theirs)


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def test_commands_options_files_clusters_and_tasks_are_completed(complete, name, tmp_path):
    (tmp_path / "my spec.yaml").touch()
    (tmp_path / "train.py").touch()
    for typed, expected in [
        ("doc", "doctor"),
        ("bench lat", "bench latency"),
        ("run --wor", "run --workers"),
        ("render x --to=kub", "render x --to=kubernetes"),
        ("check my", "check my spec.yaml"),
        ("run --workers 2 -- python tra", "run --workers 2 -- python train.py"),
        (f"status {name[:16]}", f"status {name}"),
        (f"logs {name} wo", f"logs {name} worker:0"),
        (f"debug {name} chief:", f"debug {name} chief:0"),
        (f"stacks {name}-not wo", f"stacks {name}-not wo"),
    ]:
        assert complete(typed) == expected
