"""`tfcluster completion`, and what the Tab key offers for the commands' arguments."""

import os

import click
from click import shell_completion
from click.shell_completion import CompletionItem

from tfcluster.errors import TFClusterError
from tfcluster.names import task_name

_VARIABLE = "_TFCLUSTER_COMPLETE"
_TIMEOUT = 1.0  # short, since the user's prompt hangs this long on a suspended launcher

_BASH = """\
%(complete_func)s() {
    local line=${COMP_LINE:0:COMP_POINT} kind value
    local word=${line##* }
    local kept=${word%%"$2"}  # bash replaces only what follows the last : or =
    COMPREPLY=()
    while IFS=, read -r kind value; do
        case $kind in
            plain) printf -v value %%q "${value#"$kept"}"; COMPREPLY+=("$value") ;;
            dir) compopt -o dirnames ;;
            file) compopt -o default ;;
        esac
    done < <(env COMP_LINE="$line" %(complete_var)s=bash_complete "${1/#\\~/$HOME}")
}
complete -F %(complete_func)s %(prog_name)s
"""


class _WholeWords(shell_completion.ShellComplete):
    """For `--to=sl` click offers `slurm`, which a shell would put in place of the whole word."""

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        items = super().get_completions(args, incomplete)
        option, equals, _ = incomplete.partition("=")
        for item in items:
            if equals and option.startswith("-") and item.type == "plain":
                item.value = f"{option}={item.value}"
        return items


class _Zsh(_WholeWords, shell_completion.ZshComplete):
    pass


class _Fish(_WholeWords, shell_completion.FishComplete):
    pass


class _Bash(_WholeWords, shell_completion.BashComplete):
    """Splits the command line itself, since bash would split `worker:0` into three words."""

    source_template = _BASH

    def get_completion_args(self) -> tuple[list[str], str]:
        # The added letter makes a word of what is being typed, even if that is nothing yet.
        words = shell_completion.split_arg_string(os.environ["COMP_LINE"] + "x")
        return words[1:-1], words[-1][:-1]


_SHELLS: dict[str, type[_WholeWords]] = {"bash": _Bash, "zsh": _Zsh, "fish": _Fish}
for _completer in _SHELLS.values():
    shell_completion.add_completion_class(_completer)


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that sets up the Tab key in a shell.

    \b
    In ~/.bashrc:                 eval "$(tfcluster completion bash)"
    In ~/.zshrc, after compinit:  eval "$(tfcluster completion zsh)"
    In fish's config.fish:        tfcluster completion fish | source
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "tfcluster", _VARIABLE).source())


def files(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def clusters(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from tfcluster.protocol import directory

    found = []
    for name in directory.names():
        if name.startswith(typed) and (connection := directory.dial(name)):
            connection.close()
            found.append(name)
    return found


def tasks(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """The tasks of the cluster that the argument `name` gives."""
    from tfcluster.client.control import ControlClient

    try:
        with ControlClient(context.params["name"]) as control:
            jobs = control.ask("describe", timeout=_TIMEOUT)["jobs"]
    except TFClusterError:
        return []
    names = [task_name(job, index) for job, count in jobs.items() for index in range(count)]
    return [name for name in names if name.startswith(typed)]


COMMANDS = [completion]
