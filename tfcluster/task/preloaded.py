"""Runs a `python ...` command in a forked process, as the interpreter itself would."""

import builtins
import os
import pkgutil
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from tfcluster.task import probe


def run(kind: str, target: str, args: list[str]) -> None:
    try:
        if kind == "code":
            _begin("", ["-c", *args])
            _execute(target, "<string>")
        elif kind == "module":
            _begin(os.getcwd(), ["-m", *args])
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            _run_script(target, args)
    except SystemExit:
        raise
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        probe.report(error)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _run_script(script: str, args: list[str]) -> None:
    path = os.path.abspath(script)
    if script.endswith(".pyc") or pkgutil.get_importer(path):  # a folder or a zip file
        sys.argv[:] = [script, *args]
        runpy.run_path(script, run_name="__main__")
        return
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        print(f"{sys.executable}: can't open file {path!r}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
    _begin(os.path.dirname(os.path.realpath(path)), [script, *args])
    _execute(source, path, __file__=path, __loader__=SourceFileLoader("__main__", path))


def _begin(folder: str, argv: list[str]) -> None:
    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)


def _execute(source: str | bytes, filename: str, **attributes: object) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(attributes, __builtins__=builtins)
    exec(compile(source, filename, "exec", dont_inherit=True), vars(main))
