"""A spec as written, from any source, with the place that each value came from."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tfcluster.errors import SpecError
from tfcluster.spec import limits
from tfcluster.spec.roles import canonical_job

Key = tuple[str | int, ...]


class Null(str):
    """A YAML null that remembers its spelling, since in `env` and `command` it is only text."""


@dataclass
class Entry:
    """`value` is a dict of entries, a list of entries, or a scalar."""

    value: Any
    origin: str

    def data(self) -> Any:
        if isinstance(self.value, dict):
            return {name: entry.data() for name, entry in self.value.items()}
        if isinstance(self.value, list):
            return [entry.data() for entry in self.value]
        return self.value

    def error(self, key: Key, problem: str) -> SpecError:
        """An error at `key`, or at the nearest thing around it that was written."""
        entry = self
        for part in key:
            try:
                child = entry.value[part]
            except (LookupError, TypeError):
                break
            if not isinstance(child, Entry):
                break
            entry = child
        return spec_error(entry.origin, key, problem)


def spec_error(origin: str, key: Key, problem: str) -> SpecError:
    """`problem` continues a sentence whose subject is the key."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{legible(part)}" for part in key)
    message = f"{''.join(parts).removeprefix('.') or 'The spec'} {problem}"
    return SpecError(f"{origin}: {message}" if origin else message)


def legible(text: str, most: int = limits.NAME_BYTES) -> str:
    """The text unquoted, if that keeps a message short and on one line, or else as `shown`."""
    return text if text.isprintable() and 0 < len(text) <= most else shown(text)


def shown(value: object) -> str:
    """A value as a message names it: short, on one line, with invisible characters escaped."""
    if is_null(value):
        return "empty" if not value else "null"
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if isinstance(value, str):
        text = value if len(value) <= 60 else value[:57] + "..."
        return json.dumps(text, ensure_ascii=not text.isprintable())
    return repr(value)[:60]


def did_you_mean(word: str, known: Iterable[str], otherwise: str) -> str:
    close = difflib.get_close_matches(word.lower()[: limits.NAME_BYTES], list(known), n=1)
    return f'Did you mean "{close[0]}"?' if close else otherwise


def is_null(value: object) -> bool:
    return value is None or isinstance(value, Null)


def is_env(key: Key) -> bool:
    return key == ("env",) or (len(key) == 3 and key[0] == "jobs" and key[2] == "env")


def pod_key(key: Key) -> Key | None:
    """What follows the `kubernetes` of the spec, of its launcher or of a job, in this key."""
    if key[:1] == ("kubernetes",):
        return key[2:] if key[1:2] == ("launcher",) else key[1:]
    return key[3:] if key[:1] == ("jobs",) and key[2:3] == ("kubernetes",) else None


def is_native(key: Key) -> bool:
    """Whether the value goes to Kubernetes as it is written, which cares for case and types."""
    return (pod_key(key) or ())[:1] in (("volumes",), ("pod",), ("container",))


def has_free_names(key: Key) -> bool:
    """Whether the keys of this mapping are the user's, with their case and their dots."""
    resources = (("resources", "requests"), ("resources", "limits"))
    return is_env(key) or pod_key(key) in (("labels",), ("annotations",), *resources)


def canonical_name(parent: Key, name: str) -> str:
    if has_free_names(parent) or is_native(parent) or parent[1:] == ("address",):
        return name
    return canonical_job(name) if parent == ("jobs",) else name.lower()


def identity(parent: Key, name: str) -> str:
    """Two keys of one mapping are the same key if this is equal."""
    return name if has_free_names(parent) or is_native(parent) else name.lower()


def is_extension(parent: Key, name: str) -> bool:
    """Top-level `x-*` keys only hold anchors."""
    return not parent and name.lower().startswith("x-")


class Budget:
    """Counts values as they are copied, which stops alias bombs and cycles early."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def spend(self, origin: str, key: Key, depth: int, value: object) -> None:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if depth > limits.DEPTH:
            excess = f"is nested more than {limits.DEPTH} levels deep, or contains itself"
        elif self._values > limits.VALUES:
            excess = f"takes the spec past its limit of {limits.VALUES:,} values"
        elif self._characters > limits.CHARACTERS:
            excess = f"takes the spec past its limit of {limits.CHARACTERS:,} characters"
        else:
            return
        raise spec_error(origin, key[:3], f"{excess}. Check its aliases, or move data to a file.")


def tree_from_python(data: object, origin: str = "", key: Key = ()) -> Entry:
    budget = Budget()

    def copy(value: object, key: Key) -> Entry:
        budget.spend(origin, key, len(key), value)
        if isinstance(value, list | tuple | range):
            return Entry([copy(item, (*key, i)) for i, item in enumerate(value)], origin)
        if isinstance(value, os.PathLike):
            return Entry(os.fsdecode(value), origin)
        if isinstance(value, int) and value.bit_length() > 1000:
            raise spec_error(origin, key, "is too large a number.")
        if not isinstance(value, Mapping):
            return Entry(value, origin)
        entries: dict[str, Entry] = {}
        seen: set[str] = set()
        for written, item in value.items():
            if not isinstance(written, str):
                raise spec_error(origin, key, f"has the key {shown(written)}. Use a string.")
            name = canonical_name(key, written)
            if identity(key, name) in seen:
                problem = "is given twice (case does not count). Keep one."
                raise spec_error(origin, (*key, written), problem)
            seen.add(identity(key, name))
            if not is_extension(key, name):
                entries[name] = copy(item, (*key, name))
        return Entry(entries, origin)

    return copy(data, key)
