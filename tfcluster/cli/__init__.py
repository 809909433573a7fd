"""The `tfcluster` command. Commands import what they need as they run, so --help is quick."""

import sys

import click

import tfcluster
from tfcluster.cli.bench import bench
from tfcluster.cli.check import check
from tfcluster.cli.run import run
from tfcluster.errors import SpecError, TFClusterError


@click.group(commands=[run, check, bench], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tfcluster.__version__, prog_name="tfcluster")
def program() -> None:
    """Run distributed TensorFlow like a single script."""


def main() -> None:
    try:
        sys.exit(program.main(prog_name="tfcluster", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    except TFClusterError as error:
        click.echo(f"tfcluster: {error}", err=True)
        sys.exit(2 if isinstance(error, SpecError) else 1)
