"""What a check found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A warning means that clusters run worse than they could, a problem that some cannot run."""

    level: Literal["ok", "skipped", "warning", "problem"]
    text: str
    advice: str = ""
