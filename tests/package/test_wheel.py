import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from package.building import build_wheel
from programs import ROOT

# The script's calls have none of these packages' types, and reading them is half of mypy's time.
SKIPPED = """
[mypy]
[mypy-pytest.*,_pytest.*,pydantic.*,pydantic_core.*,rich.*,click.*,psutil.*,yaml.*,matplotlib.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return zipfile.ZipFile(build_wheel(tmp_path_factory.mktemp("wheel")))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    (entry_points,) = (name for name in wheel.namelist() if name.endswith("/entry_points.txt"))
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [path for path in ROOT.glob("tfcluster/**/*") if path.is_file()]
    assert shipped == {str(p.relative_to(ROOT)) for p in files if "__pycache__" not in p.parts}
    assert {"tfcluster/py.typed", "tfcluster/task/boot/sitecustomize.py"} <= shipped
    assert b"tfcluster = tfcluster.cli:main" in wheel.read(entry_points)
    assert b"tfcluster = tfcluster.pytest_plugin" in wheel.read(entry_points)


def test_a_typed_script_passes_mypy_strict_against_the_wheel(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")  # mypy takes what is on PYTHONPATH for installed
    shutil.copy(Path(__file__).with_name("typed_script.py"), tmp_path)
    (tmp_path / "mypy.ini").write_text(SKIPPED)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "typed_script.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
