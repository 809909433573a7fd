import zipfile

from package.building import build_wheel
from programs import ROOT


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    wheel = zipfile.ZipFile(build_wheel(tmp_path))
    (entry_points,) = (name for name in wheel.namelist() if name.endswith("/entry_points.txt"))
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [path for path in ROOT.glob("tfcluster/**/*") if path.is_file()]
    assert shipped == {str(p.relative_to(ROOT)) for p in files if "__pycache__" not in p.parts}
    assert {"tfcluster/py.typed", "tfcluster/task/boot/sitecustomize.py"} <= shipped
    assert b"tfcluster = tfcluster.cli:main" in wheel.read(entry_points)
    assert b"tfcluster = tfcluster.pytest_plugin" in wheel.read(entry_points)
