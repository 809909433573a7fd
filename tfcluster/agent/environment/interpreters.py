"""Finds the Python that a user may have expected a task to run, since tasks run tfcluster's."""

import os
import shutil
import sys


def other_active_python(env: dict[str, str]) -> tuple[str, str] | None:
    """The interpreter of the environment that is active in `env`, and the variable that says so.

    None if that is this process's own.
    """
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        python = os.path.join(env.get(variable, ""), "bin", "python")
        if env.get(variable) and os.path.exists(python):
            return None if _is_ours(python) else (python, variable)
    for name in ("python", "python3"):
        if found := shutil.which(name, path=os.pathsep.join(os.get_exec_path(env))):
            return None if _is_ours(found) else (found, "PATH")
    return None


def _is_ours(python: str) -> bool:
    # The interpreters of all virtual environments are links to the same file.
    same_file = os.path.realpath(python) == os.path.realpath(sys.executable)
    return same_file and _virtual_environment(python) == _virtual_environment(sys.executable)


def _virtual_environment(python: str) -> str | None:
    prefix = os.path.dirname(os.path.realpath(os.path.dirname(python)))
    return prefix if os.path.exists(os.path.join(prefix, "pyvenv.cfg")) else None
