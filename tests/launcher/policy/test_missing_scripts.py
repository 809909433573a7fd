"""What real interpreters and shells say when a script is not there is recognized."""

import os
import shlex
import subprocess
import sys

import pytest

from tfcluster.launcher.policy.missing_scripts import script_is_missing
from tfcluster.launcher.policy.records import Attempt


@pytest.fixture
def is_missing(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "start.sh").write_text("cd /no/app && python train.py")
    (tmp_path / "main.py").write_text("import only_in_the_image")

    def is_missing(command):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        done = subprocess.run(
            shlex.split(command),
            cwd=tmp_path,
            env={**os.environ, "PATH": path, "LC_ALL": "C"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        assert done.returncode
        return script_is_missing(Attempt(code=done.returncode), done.stdout)

    return is_missing


@pytest.mark.parametrize(
    "command",
    [
        "python train.py",
        "python -u /no/app/train.py --lr 1",
        "python empty",
        "python -m trainer",
        "python -m trainer.task",
        "python main.py",
        "env A=1 python ../no/train.py",
        "env /no/app/run",
        "sh -c 'APP=/no/app; exec python $APP/train.py'",
        "sh -c 'python train.py; code=$?; echo done; exit $code'",
        *[
            f"{shell} {rest}"
            for shell in ("sh", "bash")
            for rest in ("run.sh", "start.sh", "-c ./run.sh", "-ec '. ./env.sh; true'")
        ],
    ],
)
def test_however_the_path_is_written(is_missing, command):
    assert is_missing(command)


@pytest.mark.parametrize(
    "command",
    [
        "sh -c 'exit 2'",
        "python -c 'open(\"checkpoint\")'",
        "sh -c 'cat checkpoint'",
        "sh -c 'python optional.py; kill -KILL $$'",
        "sh -c 'python optional.py; seq 5; exit 1'",
    ],
)
def test_other_failures_may_pass_with_a_restart(is_missing, command):
    assert not is_missing(command)
