"""`tfcluster submit`."""

import os
import re
import shlex
import subprocess

import click

from tfcluster.cli import completion, options
from tfcluster.errors import LaunchError

_OPTION = re.compile(r"SBATCH_|SLURM_(CLUSTERS|HINT)$")  # variables that sbatch reads as options


class _EndsInOptions(options.EndsInCommand):
    advice = "The options of sbatch go after --, as in: -- --nodes=2 --time=1:00:00"


@click.command(cls=_EndsInOptions)
@click.argument("path", metavar="SPEC [-- SBATCH OPTIONS]", shell_complete=completion.files)
@options.overrides
@click.pass_context
def submit(context: click.Context, path: str, overrides: tuple[str, ...]) -> int:
    """Queue a spec as a Slurm job.

    \b
    It sends the script that `render --to slurm` prints to sbatch:
        tfcluster submit cluster.yaml -- --nodes=2 --cpus-per-task=8 --time=1:00:00
    With --wait after --, it waits, and its exit status is the run's.
    """
    from tfcluster.backends.sbatch import batch_script, environment_for, implied_options, notices
    from tfcluster.spec import load_spec

    spec, given = load_spec(path, overrides=overrides), options.trailing(context)
    script = batch_script(spec, given)
    for notice in notices(spec) or spec.notices:
        click.echo(f"tfcluster: {notice}", err=True)
    # Printed first, since an error from sbatch makes sense only beside what was asked for.
    asked = [*implied_options(spec, given), *spec.slurm.sbatch, *given]
    click.echo(f"tfcluster: Asking Slurm for {shlex.join(asked)}", err=True)
    env = environment_for(asked, os.environ)
    shown = {**env, "SBATCH_EXPORT": "..."}  # its value may hold secrets
    if variables := [f"{name}={shown[name]}" for name in sorted(env) if _OPTION.match(name)]:
        click.echo(f"tfcluster: Where those do not say, {shlex.join(variables)} applies.", err=True)
    try:
        # The options go on the command line too, since variables outrank #SBATCH lines.
        status = subprocess.run(["sbatch", *asked], input=os.fsencode(script), env=env).returncode
    except OSError as error:
        raise LaunchError(
            f"sbatch could not be run: {error.strerror}. Submit from a login node of the Slurm "
            "cluster, or take the script from `tfcluster render --to slurm` there."
        ) from None
    return status if status >= 0 else 128 - status


COMMANDS = [submit]
