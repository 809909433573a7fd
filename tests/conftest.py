import json
import os
import runpy
import signal
import sys
import textwrap

import fake_nvml
import pytest
from effort import THOROUGH
from programs import SITE, TFCLUSTER, Program

from tfcluster.system.imports import lasting_imports


def pytest_configure():
    if SITE not in (path := os.environ.get("PYTHONPATH", "")):  # xdist's workers inherit it
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SITE, path]))
        runpy.run_path(f"{SITE}/sitecustomize.py")
    # Or each launcher would read the entry points of every installed package, and find none.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    # Or OpenBLAS's idle threads would spin for a tenth of a second after each import of numpy.
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
    # Programs inherit that a signal is ignored, as under nohup, but they do not inherit a handler.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_imports():
        return (yield)


def has_slow_fixture(item):
    """A fixture is shared between tests only because it is slow to make, as a cluster is."""
    return any(
        name in ("program", "site", "start")
        or (fixture.scope != "function" and not fixture.func.__module__.startswith("_pytest"))
        for name, (*_, fixture) in item._fixtureinfo.name2fixturedefs.items()
    )


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    for item in filter(has_slow_fixture, items):
        item.add_marker("slow")
    if not THOROUGH:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture
def program(tmp_path):
    """Starts a program in the test's folder."""
    started = []

    def start(*argv, folder=tmp_path, **options):
        started.append(Program(argv, folder, **options))
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.fixture
def script(tmp_path):
    """Writes a script that has the usual modules and `me`, its task's name. Returns its command."""

    def write(body, name="script.py"):
        head = "import json, os, signal, socket, subprocess, sys, time\n"
        head += "me = os.environ.get('TFCLUSTER_TASK')\n"
        (tmp_path / name).write_text(head + textwrap.dedent(body))
        return f"python {name}"

    return write


@pytest.fixture
def run_spec(program, tmp_path):
    """Starts `tfcluster run` on a spec with these jobs and settings."""

    def run(jobs, *args, environ=None, popen=None, prefix=(), **settings):
        (tmp_path / "spec.yaml").write_text(json.dumps({"jobs": jobs, **settings}))
        return program(*prefix, *TFCLUSTER, "run", "spec.yaml", *args, env=environ, **popen or {})

    return run


@pytest.fixture
def run_python(program, script):
    """Starts a user's program."""
    return lambda body, **options: program(sys.executable, script(body).split()[1], **options)


@pytest.fixture(scope="session")
def gpu_host(tmp_path_factory):
    """Turns made-up GPUs into the variables of a host that has them."""
    return fake_nvml.build(tmp_path_factory.mktemp("driver"))
