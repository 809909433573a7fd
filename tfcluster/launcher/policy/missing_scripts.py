"""Tells from a failure that the command's script or module is not on this host.

The command line cannot be checked beforehand: a shell, `env` or another script may stand before
the path, and an earlier step may create the file.
"""

import re

from tfcluster.launcher.policy.records import Attempt, exception_line

_COMMAND_NOT_FOUND = 127  # the exit code of shells, and of env, nohup and timeout
_LINES_TO_READ = 3  # a wrapper may print a little after its child has failed
_NOT_THERE = re.compile(
    # Python, for a script, a folder, -m and an import.
    r"\S.*: can't open file .*No such file"
    r"|\S.*: can't find '__main__' module"
    r"|\S*python[\d.]*: .*No module named"
    r"|(ModuleNotFoundError|ImportError): .*No module named"
    # A shell, for its script, `source` and `cd`.
    r"|(\S*sh|\S+: (line )?\d+): .*(No such file|can't cd to)"
)


def script_is_missing(attempt: Attempt, last_output: str) -> bool:
    if attempt.traceback:
        return bool(_NOT_THERE.match(exception_line(attempt.traceback)))
    if attempt.signal_name:
        return False
    lines = last_output.splitlines()[-_LINES_TO_READ:]
    return attempt.code == _COMMAND_NOT_FOUND or any(map(_NOT_THERE.match, lines))
