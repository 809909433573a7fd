"""What Kubernetes does to a container's command, args and env values: `$(NAME)` and `$$`."""

import re
from collections.abc import Mapping

_SPECIAL = re.compile(r"\$\$|\$\(([^)]*)\)")


def expand(text: str, variables: Mapping[str, str]) -> str:
    """A name that is not among `variables` stays as it is written."""

    def value(found: re.Match[str]) -> str:
        return "$" if found[1] is None else variables.get(found[1], found[0])

    return _SPECIAL.sub(value, text)


def escape(text: str) -> str:
    """What expands to `text`, whatever the variables are."""
    return text.replace("$", "$$")
