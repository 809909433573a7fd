"""Commands: splitting them, filling their placeholders, and reading `python ...`."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tfcluster.names import index_of, job_of
from tfcluster.spec.roles import ROLES, find_job

_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)
_OPERATOR = re.compile(r"[|&;<>]+|`|\$\(")
_PLACEHOLDER = re.compile(r"\{(job|index|address|(\w+)_hosts)\}")
_NO_SHELL = "but no shell runs it"


class Verbatim(str):
    """A word of a command in which nothing is a placeholder."""


def has_placeholders(command: Sequence[str]) -> bool:
    return any(_PLACEHOLDER.search(word) and not isinstance(word, Verbatim) for word in command)


def split_command(text: str) -> list[str]:
    """Splits as a shell would. Raises ValueError for what only a shell could carry out."""
    text = _QUOTED.sub(_drop_shell_escapes, text).strip()
    _refuse_shell_syntax(text)
    try:
        return shlex.split(text)
    except ValueError:
        raise ValueError(
            "has a quote that is never closed, or ends in a backslash. Close the quote, "
            "or write the command as a list."
        ) from None


def _drop_shell_escapes(quoted: re.Match[str]) -> str:
    """shlex keeps the three escapes that a shell removes: of a line break, `$` and a backtick."""
    if quoted[0].startswith("'"):
        return quoted[0]
    replacements = {"\\\n": ""}
    if quoted[0].startswith('"'):
        replacements |= {"\\$": "$", "\\`": "`"}
    return re.sub(r"(?s)\\.", lambda escape: replacements.get(escape[0], escape[0]), quoted[0])


def _refuse_shell_syntax(text: str) -> None:
    bare = _QUOTED.sub(lambda quoted: "\\" if quoted[0] == "\\ " else "%", text)
    if "'" in bare or '"' in bare:
        return  # With a quote left open, nobody can say what was meant to be inside it.
    if variable := re.match(r"([A-Za-z_]\w*)=", bare):
        raise ValueError(f'starts by setting {variable[1]}, {_NO_SHELL}. Move that to "env:".')
    if operator := _OPERATOR.search(bare):
        raise ValueError(
            f"uses \"{operator[0]}\", {_NO_SHELL}. Wrap the command in sh -c '...', "
            "or quote the argument if it is meant as text."
        )
    if re.search(r"\n[^\s-]", bare):
        raise ValueError(
            f"looks like several commands, one a line, {_NO_SHELL}. Wrap them in sh -c '...', "
            "or end each line that continues with a backslash."
        )
    if re.search(r"\s\\", bare):
        raise ValueError(
            "has a backslash before a space, which would put the space into an argument. "
            "YAML has already joined these lines, so remove the backslash."
        )
    if space := re.search(r"[^\S \t\r\n]|\u200b", bare):
        raise ValueError(
            f"has the invisible character U+{ord(space[0]):04X}, which does not separate "
            "arguments. Use a plain space, or quote it."
        )
    if curly := re.search(r"(?:^|[\s=])([\u2018\u201c\u201e])", bare):
        raise ValueError(f"has the curly quote {curly[1]}, which quotes nothing. Use \" or '.")


def fill_command(
    command: Sequence[str], task: str, addresses: Mapping[str, Sequence[str]]
) -> list[str]:
    """Fills {job}, {index}, {address} and {<job>_hosts} for one task. Other braces stay."""
    job, index = job_of(task), index_of(task)

    def value(placeholder: re.Match[str]) -> str:
        name, listed = placeholder.groups()
        if listed is None:
            return {"job": job, "index": str(index), "address": addresses[job][index]}[name]
        if found := find_job(listed, addresses):
            return ",".join(addresses[found])
        # A job scaled to 0 has left the cluster, but the command may still ask for its hosts.
        return "" if listed.lower() in ROLES else placeholder[0]

    return [
        str(word) if isinstance(word, Verbatim) else _PLACEHOLDER.sub(value, word)
        for word in command
    ]


@dataclass(frozen=True)
class PythonCommand:
    """`python OPTIONS TARGET ARGS`. Each option stands alone: `-uWerror` is `-u -W error`."""

    kind: Literal["script", "module", "code"]
    target: str
    args: tuple[str, ...]
    options: tuple[str, ...]


def parse_python_command(argv: Sequence[str]) -> PythonCommand:
    """Raises ValueError unless `argv` has `python` or `python3` run a script, `-m` or `-c`."""
    if not argv or argv[0] not in ("python", "python3"):
        raise ValueError("it does not start with python or python3")
    words = iter(argv[1:])
    options: list[str] = []

    def value_of(option: str) -> str:
        value = next(words, None)
        if value is None:
            raise ValueError(f"nothing follows {option}")
        return value

    for word in words:
        if word == "--" or not word.startswith("-"):
            script = value_of(word) if word == "--" else word
            return PythonCommand("script", script, tuple(words), tuple(options))
        if word == "--check-hash-based-pycs":
            options += [word, value_of(word)]
            continue
        group = re.fullmatch(r"-(?=.)([bBdEiIOPqRsSuvx]*)(?:([cmWX])(.*))?", word, re.DOTALL)
        if group is None:
            raise ValueError(f"python {word} runs no script, module or code")
        switches, letter, attached = group.groups()
        options += [f"-{switch}" for switch in switches]
        if letter is None:
            continue
        value = attached or value_of(f"-{letter}")
        if letter in "cm":
            return PythonCommand(
                "code" if letter == "c" else "module", value, tuple(words), tuple(options)
            )
        options += [f"-{letter}", value]
    raise ValueError("it names no script, -m module or -c code")
