"""`tfcluster up`, `ls` and `down`."""

import contextlib
import json
from pathlib import Path

import click

from tfcluster.cli import completion, options

_EXIT_TIMEOUT = 5.0
_KILL_MARGIN = 20.0  # what each of the three stages of a shutdown may take beyond timeouts.stop


@click.command(cls=options.EndsInCommand)
@click.argument("path", metavar="SPEC [-- ARGS]", shell_complete=completion.files)
@options.overrides
@options.run_dir
@options.as_json
@click.pass_context
def up(
    context: click.Context,
    path: str,
    overrides: tuple[str, ...],
    run_dir: Path | None,
    as_json: bool,
) -> int:
    """Start a cluster in the background, and print its addresses."""
    from tfcluster.launcher.detached import start_detached
    from tfcluster.spec import load_spec

    spec = load_spec(path, overrides=overrides, extra_args=options.trailing(context))
    code, name, addresses = start_detached(spec, run_dir)
    if name and as_json:
        click.echo(json.dumps({"name": name, "cluster": addresses}))
    elif name:
        click.echo("\n".join(f"{job}: {','.join(tasks)}" for job, tasks in addresses.items()))
        advice = f"See `tfcluster status {name}`, and end it with `tfcluster down {name}`."
        click.echo(f"tfcluster: {name} is up. {advice}", err=True)
    return code


@click.command()
@options.as_json
def ls(as_json: bool) -> None:
    """List your running clusters on this machine."""
    from tfcluster.cli.tables import clusters_table, show
    from tfcluster.client.control import running_clusters

    clusters = list(running_clusters())
    if as_json:
        click.echo(json.dumps(clusters, indent=2))
    elif clusters:
        show(clusters_table(clusters))
    else:
        click.echo("No cluster is running.", err=True)


@click.command()
@click.argument("name", shell_complete=completion.clusters)
def down(name: str) -> int:
    """Stop a cluster, and wait until nothing of it is left."""
    import psutil

    from tfcluster.client.control import ControlClient
    from tfcluster.system.processes import wait_for_exit

    with ControlClient(name) as control:
        about = control.ask("describe")
        launcher = None
        if about["started_by"] != "launch":  # else it is the user's program, which does not exit
            with contextlib.suppress(psutil.Error):
                launcher = psutil.Process(about["pid"])
        control.ask("down")
        ended = control.receive(3 * (about["timeouts"]["stop"] + _KILL_MARGIN))
    if launcher:
        wait_for_exit(launcher, _EXIT_TIMEOUT)
    failed = getattr(ended, "status", "") in ("failed", "timed_out", "killed")
    where = f" Logs and summary: {about['folder']}" if about["folder"] else ""
    click.echo(f"tfcluster: {name} is down{', after a failure' * failed}.{where}", err=True)
    return int(failed)


COMMANDS = [up, ls, down]
