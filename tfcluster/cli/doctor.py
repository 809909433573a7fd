"""`tfcluster doctor`."""

import json
import textwrap

import click

_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "problem": "red"}
_INDENT = " " * 25


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long the tiny cluster may take to start, and for each step.",
)
def doctor(as_json: bool, timeout: int) -> int:
    """Try out this host, and say what to do about each problem.

    The exit status is 1 if there is a problem, and 0 if there are at most warnings.
    """
    from tfcluster.doctor import examine

    findings = []
    for check, finding in examine(timeout):
        findings.append({"check": check, **finding._asdict()})
        if not as_json:
            level = click.style(f"{finding.level:9}", fg=_COLOURS[finding.level])
            advice = f"\nTo do: {finding.advice}" if finding.advice else ""
            text = textwrap.indent(finding.text + advice, _INDENT).lstrip()
            click.echo(f"{level}{check:16}{text}")
    levels = [finding["level"] for finding in findings]
    if as_json:
        click.echo(json.dumps({"format": 1, "findings": findings}, indent=2))
    else:
        click.echo(f"\nProblems: {levels.count('problem')}. Warnings: {levels.count('warning')}.")
    return int("problem" in levels)


COMMANDS = [doctor]
