"""What Kubernetes does to a container's command, args and env values: `$(NAME)` and `$$`."""

import re
from collections.abc import Mapping

_SPECIAL = re.compile(r"\$\$|\$\(([^)]*)\)")


def expand(text: str, variables: Mapping[str, str]) -> str:
    """A name that is not among `variables` stays as it is written."""

    def value(found: re.Match[str]) -> str:
        return "$" if found[1] is None else variables.get(found[1], found[0])

    end = _end_of_references(text)
    return _SPECIAL.sub(value, text[:end]) + text[end:].replace("$$", "$")


def references(text: str) -> list[str]:
    """The name in each `$(NAME)`."""
    matches = _SPECIAL.finditer(text, 0, _end_of_references(text))
    return [found[1] for found in matches if found[1] is not None]


def escape(text: str) -> str:
    """What expands to `text`, whatever the variables are."""
    return text.replace("$", "$$")


def _end_of_references(text: str) -> int:
    """Searches stop here, or a long run of "$(" that is never closed would take quadratic time."""
    return text.rfind(")") + 1
