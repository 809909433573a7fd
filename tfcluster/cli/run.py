"""`tfcluster run`."""

from pathlib import Path

import click

from tfcluster.cli import completion, options
from tfcluster.system.imports import lasting_imports


@click.command(cls=options.EndsInCommand)
@click.argument("paths", nargs=-1, metavar="[SPEC] [-- ARGS]", shell_complete=completion.files)
@options.overrides
@options.run_dir
@click.option("--ps", type=click.IntRange(0), metavar="N", help="Parameter servers.  [default: 0]")
@click.option("--workers", type=click.IntRange(0), metavar="N", help="Workers.  [default: 1]")
@click.option("--chief", is_flag=True, help="Add a chief.")
@click.option("--evaluator", is_flag=True, help="Add an evaluator.")
@click.option("--on", metavar="JOBS", help="Jobs that run the command.  [default: all but ps]")
@click.option("--preload", is_flag=True, help="Fork the command with TensorFlow imported.")
@click.option("--pdb", is_flag=True, help="Open the debugger at an uncaught exception.")
@click.option("--tmux", is_flag=True, help="Give each task a tmux window.")
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a Chrome/Perfetto timeline of all tasks to this file.",
)
@click.pass_context
def run(
    context: click.Context,
    paths: tuple[str, ...],
    overrides: tuple[str, ...],
    run_dir: Path | None,
    ps: int | None,
    workers: int | None,
    chief: bool,
    evaluator: bool,
    on: str | None,
    preload: bool,
    pdb: bool,
    tmux: bool,
    trace: Path | None,
) -> int:
    """Start a cluster, and stop it when its work is done.

    \b
    From a spec, with more arguments for its commands after --:
        tfcluster run cluster.yaml -- --epochs 3
    Without a spec:
        tfcluster run --ps 1 --workers 2 --chief --on chief -- python train.py
    """
    with lasting_imports():
        from tfcluster.launcher.foreground import run_in_foreground
        from tfcluster.spec import load_spec, spec_from_flags

    command = options.trailing(context)
    has_job_flags = chief or evaluator or preload or (ps, workers, on) != (None, None, None)
    if len(paths) > 1 or (paths and paths[0].endswith(".py")):
        example = " ".join(paths if len(paths) > 1 else ("python", *paths))
        raise click.UsageError(f"Give one spec, or a command after --, as in: -- {example}")
    if paths and has_job_flags:
        raise click.UsageError(
            "--ps, --workers, --chief, --evaluator, --on and --preload are for runs without a "
            "spec. Change a spec with --set, as in: --set jobs.worker.replicas=8"
        )
    if paths:
        spec = load_spec(paths[0], overrides=overrides, extra_args=command)
    elif command or has_job_flags:
        spec = spec_from_flags(
            ps=ps or 0,
            workers=1 if workers is None else workers,
            chief=chief,
            evaluator=evaluator,
            on=None if on is None else on.replace(",", " ").split(),
            preload=preload,
            command=command,
            overrides=overrides,
        )
    else:
        raise click.UsageError("Give a spec, or a command after --, as in: -- python train.py")
    return run_in_foreground(spec, run_dir, pdb=pdb, tmux=tmux, trace=trace)


COMMANDS = [run]
