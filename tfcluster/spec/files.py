"""From a spec file's bytes to its text, however an editor saved it."""

import difflib
import json
import re
from pathlib import Path

from tfcluster.errors import SpecError
from tfcluster.spec import limits


def read_text(path: Path) -> str:
    """Bytes that do not decode become U+FFFD, which does no harm in a comment."""
    raw = _read_bytes(path)
    # YAML and JSON have the same rule for telling UTF-8, UTF-16 and UTF-32 apart.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    if "\0" in text or text.count("\ufffd") > len(text) / 4:
        raise SpecError(f"{path}: This is not a text file. Check that it is the right one.")
    text = re.sub(r"\r\n?", "\n", text)
    # Files joined with `cat` have a byte order mark at the start of each part.
    return re.sub("(?m)^\ufeff+", "", text)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(limits.FILE_BYTES + 1)
    except FileNotFoundError:
        raise SpecError(f"{path}: There is no such file. {_nearby(path)}") from None
    except IsADirectoryError:
        raise SpecError(f"{path}: This is a folder. Name a file in it.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecError(f"{path}: The file cannot be read: {reason}.") from None
    if len(raw) > limits.FILE_BYTES:
        raise SpecError(
            f"{path}: The file is larger than {limits.FILE_BYTES // 1024} KiB, which is the "
            "limit. Check that it is the right file."
        )
    return raw


def _nearby(path: Path) -> str:
    try:
        specs = [p.name for p in path.parent.iterdir() if p.suffix in (".yaml", ".yml", ".json")]
    except OSError:
        specs = []
    close = difflib.get_close_matches(path.name, specs, n=1, cutoff=0.7)
    return f'Did you mean "{path.with_name(close[0])}"?' if close else "Check the path."
