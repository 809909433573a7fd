"""`tfcluster submit`."""

import os
import shlex
import subprocess

import click

from tfcluster.cli import completion, options
from tfcluster.errors import LaunchError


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
    from tfcluster.backends.sbatch import batch_script, implied_options, notices
    from tfcluster.spec import load_spec

    spec, given = load_spec(path, overrides=overrides), options.trailing(context)
    script = batch_script(spec, given)
    for notice in notices(spec) or spec.notices:
        click.echo(f"tfcluster: {notice}", err=True)
    # Said first, since a refusal by sbatch makes sense only beside what was asked for.
    asked = [*implied_options(spec, given), *spec.slurm.sbatch, *given]
    click.echo(f"tfcluster: Asking Slurm for {shlex.join(asked)}", err=True)
    try:
        # The options go on the command line too, where they outrank SBATCH_* variables.
        status = subprocess.run(["sbatch", *given], input=os.fsencode(script)).returncode
    except OSError as error:
        raise LaunchError(
            f"sbatch could not be run: {error.strerror}. Submit from a login node of the Slurm "
            "cluster, or take the script from `tfcluster render --to slurm` there."
        ) from None
    return status if status >= 0 else 128 - status


COMMANDS = [submit]
