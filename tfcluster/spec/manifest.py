"""A place in a Kubernetes object, which knows its key and its line."""

import difflib
import re
from collections.abc import Collection

from tfcluster.errors import SpecError
from tfcluster.spec.tree import Entry, Key, is_null, shown, spec_error


class Field:
    """Falsy if it is absent or null. Its readers raise SpecError if the value has another type."""

    def __init__(self, entry: Entry, key: Key = ()) -> None:
        self.value, self.origin, self.key = entry.value, entry.origin, key

    def __bool__(self) -> bool:
        return not is_null(self.value)

    def __getitem__(self, name: str) -> "Field":
        return Field(self._mapping().get(name, Entry(None, self.origin)), (*self.key, name))

    def error(self, problem: str) -> SpecError:
        return spec_error(self.origin, self.key, problem)

    def names(self) -> list[str]:
        return list(self._mapping())

    def others(self, known: Collection[str]) -> list[str]:
        """The names besides these. One that is nearly one of these is taken for a typo."""
        rest = [name for name in self.names() if name not in known]
        lowered = {name.lower(): name for name in known}
        for name in rest:
            if close := difflib.get_close_matches(name.strip().lower()[:64], lowered, 1, 0.85):
                raise self[name].error(f'is not a field. Did you mean "{lowered[close[0]]}"?')
        return rest

    def items(self) -> list["Field"]:
        if self and not isinstance(self.value, list):
            raise self.error(f'must be a list, with lines like "- item", not {self._shown()}.')
        return [Field(item, (*self.key, i)) for i, item in enumerate(self.value if self else ())]

    def text(self) -> str:
        if isinstance(self.value, dict | list):
            raise self.error(f"must be text, not {self._shown()}. Put it in quotes.")
        return str(self.value) if self else ""

    def count(self, least: int = 0) -> int:
        if not re.fullmatch("[0-9]{1,18}", self.text().strip()) or int(self.text()) < least:
            raise self.error(f"must be a whole number, {least} or more, not {self._shown()}.")
        return int(self.text())

    def choice(self, *choices: str) -> str:
        """In any case. The first is the default."""
        written = self.text().strip().lower() or choices[0].lower()
        for choice in choices:
            if written == choice.lower():
                return choice
        raise self.error(f"must be {' or '.join(map(shown, choices))}, not {self._shown()}.")

    def _mapping(self) -> dict[str, Entry]:
        if self and not isinstance(self.value, dict):
            raise self.error(
                f'must be a mapping, with lines like "key: value", not {self._shown()}.'
            )
        return self.value if self else {}

    def _shown(self) -> str:
        return shown(self.value)
