"""Whether a command's program is there."""

import os
import shutil

from tfcluster.errors import SpecError


def check_program(task: str, program: str, workdir: str, env: dict[str, str]) -> None:
    """Raises SpecError unless `program` can be run."""
    if program == "python" or "{" in program:  # ours, or not known until the ports are
        return
    if os.sep not in program:
        folders = [os.path.join(workdir, folder) for folder in os.get_exec_path(env)]
        if shutil.which(program, path=os.pathsep.join(folders)):
            return
        problem, advice = "it is not on the PATH", "Install it, or give its path."
        if os.path.isfile(os.path.join(workdir, program)):
            advice = f'Write "{"python " if program.endswith(".py") else "./"}{program}".'
    elif not os.path.isfile(path := os.path.join(workdir, program)):
        problem, advice = f"there is no file {os.path.normpath(path)}", "Check `workdir`."
    elif not os.access(path, os.X_OK):
        problem, advice = "it is not executable", "Use chmod +x, or put its interpreter first."
    else:
        return
    raise SpecError(f'{task} cannot run "{program}": {problem}. {advice}')
