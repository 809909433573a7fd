"""Writes YAML in which text stays text for kubectl too."""

import math
import re
from typing import Any

import yaml

Manifest = dict[str, Any]

# PyYAML leaves `y`, `1e3` and `0o7` bare, which kubectl reads as a boolean and as numbers.
_SAFELY_BARE = re.compile(
    r"(?!(y|n|yes|no|on|off|true|false|null)\Z)(-{0,2}[a-z]|/)[-\w./]*(:[-\w./]+)?",
    re.ASCII | re.IGNORECASE,
)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    quote = "'" if text.isascii() and text.isprintable() else '"'
    style = None if _SAFELY_BARE.fullmatch(text) else quote
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def dump(manifests: list[Manifest]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=math.inf)
