"""What a check found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """With a warning clusters run, but worse than they could. With a problem some cannot run."""

    level: Literal["ok", "skipped", "warning", "problem"]
    text: str
    advice: str = ""
