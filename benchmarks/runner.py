"""The command line that every set of benchmarks has."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn, TypeVar

from benchmarks.figure import Figure

T = TypeVar("T")


def run_groups(
    parser: argparse.ArgumentParser,
    groups: Mapping[str, Callable[[T], Iterable[Figure]]],
    argument: Callable[[argparse.Namespace], T],
) -> NoReturn:
    """Prints the figures of the groups that were asked for. Fails if a target is missed."""
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; default: all")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(groups):
        parser.error(f"no such group: {', '.join(unknown)}")
    missed = 0
    for name in options.groups or groups:
        print(f"# {name}", flush=True)
        for figure in groups[name](argument(options)):
            print(figure, flush=True)
            missed += figure.missed
    sys.exit(f"{missed} targets were missed." if missed else 0)
