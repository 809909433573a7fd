"""Installs the probe in a fresh interpreter, then steps aside for the real sitecustomize."""

import importlib.machinery
import importlib.util
import os
import sys


def _boot() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)

    path = os.path.join(os.path.dirname(here), "probe.py")
    spec = importlib.util.spec_from_file_location("_tfcluster_probe", path)
    if spec and spec.loader:
        probe = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(probe)
        probe.install()
        probe.report_uncaught_exceptions()

    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        real = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(real)


if __name__ == "sitecustomize":
    _boot()
