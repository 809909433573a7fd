"""From a spec file's bytes to its text, however an editor saved it."""

import codecs
import difflib
import re
from pathlib import Path

from tfcluster.errors import SpecError
from tfcluster.spec import limits

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# Without a mark, YAML tells encodings apart by the zero bytes of the first character.
_ZEROS = {
    rb"\0\0\0[^\0]": "utf-32-be",
    rb"[^\0]\0\0\0": "utf-32-le",
    rb"\0[^\0]": "utf-16-be",
    rb"[^\0]\0": "utf-16-le",
}


def read_text(path: Path) -> str:
    """Bytes that do not decode become U+FFFD, which does no harm in a comment."""
    raw = _read_bytes(path)
    text = raw.decode(_encoding(raw), errors="replace")
    if "\0" in text or text.count("\ufffd") > len(text) / 4:
        raise SpecError(f"{path}: This is not a text file. Check that it is the right one.")
    text = re.sub(r"\r\n?", "\n", text)
    # Files joined with `cat` have a byte order mark at the start of each part.
    return re.sub("(?m)^\ufeff+", "", text)


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    return next((name for zeros, name in _ZEROS.items() if re.match(zeros, raw)), "utf-8")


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
