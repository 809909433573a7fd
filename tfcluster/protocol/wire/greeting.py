"""The line with which an agent on another host begins, after whatever a login shell has printed.

Its form must never change, since it is how two versions find out that they differ.
"""

import functools
import hashlib
import re
import sys
from dataclasses import astuple, dataclass
from pathlib import Path

import tfcluster

_MARK = "tfcluster agent here:"
_LINE = re.compile(rf"{_MARK} (\S+) (\S+) (\S+)\n".encode())


@dataclass(frozen=True)
class Greeting:
    version: str
    build: str
    """A digest of the source, since two clones with one version number may still differ."""
    python: str

    def line(self) -> bytes:
        return f"\n{_MARK} {' '.join(astuple(self))}\n".encode()


@functools.cache
def own_greeting() -> Greeting:
    digest = hashlib.blake2b(digest_size=4)
    for path in sorted(Path(tfcluster.__file__).parent.rglob("*.py")):
        if path.stem.isidentifier() and not path.parent.name.startswith("."):  # no editor's copy
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return Greeting(tfcluster.__version__, digest.hexdigest(), "{}.{}".format(*sys.version_info))


def find_greeting(output: bytes) -> Greeting | None:
    found = _LINE.search(output)
    return Greeting(*(word.decode(errors="replace") for word in found.groups())) if found else None
