"""Checks what a benchmark is asked for. Every refusal is a SpecError that names the option."""

import difflib
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

from tfcluster.errors import SpecError

Values = int | str | Iterable[int | str]
"""One value, a list of them, or a text with commas."""

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(value: object, option: str = "size") -> int:
    """Bytes. A KB is 1,000 of them and a KiB 1,024."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise SpecError(f'{option}: "{value}" is not a size. Write it like 4B, 64KB or 1GB.')
    number, prefix, binary = match.groups()
    size = Decimal(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower())
    if size < 4 or size != int(size) or int(size) % 4:
        raise SpecError(
            f'{option}: "{value}" is no whole number of float32 values. Use a multiple of 4 bytes.'
        )
    return int(size)


def sizes(option: str, values: Values) -> list[int]:
    return sorted({parse_size(item, option) for item in _items(option, values)})


def count(option: str, value: object, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value)) or int(str(value)) < least:
        raise SpecError(f'{option}: "{value}" is not a whole number from {least}.')
    return int(str(value))


def counts(option: str, values: Values, least: int = 1) -> list[int]:
    return sorted({count(option, item, least) for item in _items(option, values)})


def choices(option: str, values: Values, known: Sequence[str]) -> list[str]:
    """The chosen ones, in the order of `known`."""
    chosen = [item.lower() for item in _items(option, values)]
    for item in chosen:
        if item not in known:
            close = difflib.get_close_matches(item, known, 1)
            hint = f' Did you mean "{close[0]}"?' if close else ""
            raise SpecError(f'{option}: "{item}" is not one of {", ".join(known)}.{hint}')
    return [item for item in known if item in chosen]


def number(option: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not least <= value <= most:
        raise SpecError(f"{option}: {value!r} is not a number from {least:g} to {most:g}.")
    return float(value)


def _items(option: str, values: Values) -> list[str]:
    listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    items = [item.strip() for value in listed for item in str(value).split(",") if item.strip()]
    if not items:
        raise SpecError(f"{option} is empty. Give a value, or several with commas between them.")
    return items
