"""`tfcluster check`."""

import json
import os

import click

from tfcluster.cli import completion, options
from tfcluster.errors import SpecError
from tfcluster.names import list_tasks
from tfcluster.system.programs import check_program


@click.command(cls=options.EndsInCommand)
@click.argument("path", required=False, metavar="SPEC [-- ARGS]", shell_complete=completion.files)
@options.overrides
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of YAML.")
@click.option("--schema", is_flag=True, help="Print the JSON Schema of specs instead.")
@click.pass_context
def check(
    context: click.Context,
    path: str | None,
    overrides: tuple[str, ...],
    as_json: bool,
    schema: bool,
) -> None:
    """Check a spec and print it with every default filled in. Starts nothing.

    What follows -- counts as it does for `run`: more arguments, or the command of a TFJob.
    """
    import yaml

    from tfcluster.spec import by_host, json_schema, load_spec, place_tasks

    if schema:
        click.echo(json.dumps(json_schema(), indent=2))
        return
    command = options.trailing(context)
    if path is None and len(command) == 1:  # `check -- SPEC`, as a careful script writes it
        path = command.pop()
    if path is None:
        raise click.UsageError("Give a spec before any --, or --schema.")
    spec = load_spec(path, overrides=overrides, extra_args=command)
    if as_json:
        click.echo(json.dumps(spec.to_data(), indent=2))
    else:
        click.echo(yaml.safe_dump(spec.to_data(), sort_keys=False, allow_unicode=True), nl=False)
    for notice in spec.notices:
        click.echo(f"tfcluster: {notice}", err=True)
    # Only warnings, since a spec is often checked on another machine than it runs on.
    try:
        if spec.backend == "ssh":
            for host, tasks in by_host(place_tasks(spec)).items():
                click.echo(f"tfcluster: On {host}: {list_tasks(tasks)}", err=True)
    except SpecError as error:
        click.echo(f"tfcluster: Warning: {error}", err=True)
    for name, job in spec.jobs.items():
        try:
            if job.command:
                env = {**os.environ, **spec.env, **job.env}
                check_program(f"{name}:0", job.command[0], str(spec.workdir), env)
        except SpecError as error:
            click.echo(f"tfcluster: Warning: {path}: {error}", err=True)


COMMANDS = [check]
