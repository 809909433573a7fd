"""The Tab key, in real shells on a terminal."""

import os
import shutil
import sys
import uuid
from pathlib import Path

import pexpect
import pytest
from effort import THOROUGH
from waiting import TIMEOUT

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


@pytest.fixture
def complete(shell, tmp_path):
    """Types these words and a Tab, and returns the words that are then on the line."""
    options, setup = SHELLS[shell]
    if not shutil.which(shell) and not os.environ.get("CI"):
        pytest.skip(f"needs {shell}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "HOME": str(tmp_path), "TERM": "xterm"}
    terminal = pexpect.spawn(shell, options, cwd=tmp_path, env=env, timeout=TIMEOUT)

    def enter(keys):
        # The sum shows in the output, and not where the terminal repeats what is typed.
        terminal.send(f"{keys}\x01echo \x05 > line; expr 123400 + 56\r")
        terminal.expect_exact("123456\r\n")
        return (tmp_path / "line").read_text().strip().removeprefix("tfcluster ")

    terminal.sendline(setup)
    enter("ready")
    yield lambda words: enter(f"tfcluster {words}\t")
    terminal.close(force=True)


@pytest.mark.parametrize("shell", SHELLS)
def test_commands_options_files_clusters_and_tasks_are_completed(complete, shell, name, tmp_path):
    (tmp_path / "my spec.yaml").touch()
    (tmp_path / "train.py").touch()
    cases = [  # Each shell splits words and inserts files in its own way.
        ("render x --to=kub", "render x --to=kubernetes"),
        ("check my", "check my spec.yaml"),
        ("run --workers 2 -- python tra", "run --workers 2 -- python train.py"),
        (f"debug {name} chief:", f"debug {name} chief:0"),
        (f"stacks {name}-not wo", f"stacks {name}-not wo"),
    ]
    if shell == "bash" or THOROUGH:  # These are plain words, which the same code finds for all.
        cases += [
            ("doc", "doctor"),
            ("bench lat", "bench latency"),
            ("run --wor", "run --workers"),
            (f"status {name[:16]}", f"status {name}"),
            (f"logs {name} wo", f"logs {name} worker:0"),
        ]
    for typed, expected in cases:
        assert complete(typed) == expected
