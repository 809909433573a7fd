"""`make package`. Each case installs TensorFlow anew, which is why `make test` leaves this out."""

import os
import re
import shutil
import sys

import pytest
from package.building import build_wheel, first_example
from programs import ROOT


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_runs_the_readme_and_the_starter(program, tmp_path, request, source):
    def run(name, *args):
        env = {"PATH": f"{venv / 'bin'}{os.pathsep}{os.defpath}", "PYTHONPATH": ""}
        return program(venv / "bin" / name, *args, folder=work, env=env).finish(0, 1200).screen

    venv, work = tmp_path / "new environment", tmp_path / "work"
    work.mkdir()
    request.addfinalizer(lambda: shutil.rmtree(venv))
    program(sys.executable, "-m", "venv", venv).finish(0, 300)
    wanted = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run("pip", "install", "--no-compile", wanted)
    assert run("python", "-c", "import tfcluster; print(tfcluster.__file__)").startswith(str(venv))

    (work / "example.py").write_text(first_example())
    run("python", "example.py")
    run("tfcluster", "init")
    screen = run("tfcluster", "run", "cluster.yaml")
    assert float(re.search(r"held-out accuracy: (\S+)", screen)[1]) > 0.9
    assert "Problems: 0." in run("tfcluster", "doctor")
