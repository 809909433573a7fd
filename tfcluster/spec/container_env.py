"""The environment of a TFJob's container, as far as its own file tells."""

import base64
import functools
import os

from tfcluster.spec import limits
from tfcluster.spec.expansion import expand, references
from tfcluster.spec.manifest import Field
from tfcluster.spec.tree import Budget, Entry

_SOURCES = {"secret": "Secret", "configMap": "ConfigMap"}


class ContainerEnv:
    """`objects` are the other objects of the file, among them maybe Secrets and ConfigMaps."""

    def __init__(self, container: Field, objects: list[Field]) -> None:
        self.entries: dict[str, Entry] = {}
        self.unknown: list[str] = []
        """What only a cluster could supply. Tasks inherit such a variable, if it is set here."""
        self._objects = objects
        self._values: dict[str, str] = {}
        self._budget, self._data = Budget(), functools.cache(self._read_data)
        for source in container["envFrom"].items():
            self._add_all(source)
        for variable in container["env"].items():
            self._add(variable)

    def expand(self, field: Field) -> str:
        """Bounded, since variables that each use the last one twice would fill the memory."""
        text = field.text()
        if sum(len(self._values.get(name, "")) for name in references(text)) > limits.CHARACTERS:
            raise field.error(
                f"expands to more than {limits.CHARACTERS:,} characters. Check its $(NAME)s."
            )
        expanded = expand(text, self._values)
        self._budget.spend(field.origin, field.key, 0, expanded)
        return expanded

    def _add_all(self, source: Field) -> None:
        for word, kind in _SOURCES.items():
            if reference := source[f"{word}Ref"]:
                name = reference["name"].text()
                if (data := self._data(kind, name)) is None:
                    self.unknown.append(f"those of {kind} {name}")
                for key, value in (data or {}).items():
                    self._set(source["prefix"].text() + key, value, source)

    def _add(self, variable: Field) -> None:
        if not (name := variable["name"].text()):
            raise variable.error("needs a name, as in \"- {name: SEED, value: '7'}\".")
        variable.others(("name", "value", "valueFrom"))
        if not variable["valueFrom"]:
            self._set(name, self.expand(variable["value"]), variable)
            return
        for word, kind in _SOURCES.items():
            reference = variable["valueFrom"][f"{word}KeyRef"]
            data = self._data(kind, reference["name"].text()) if reference else None
            if data and (key := reference["key"].text()) in data:
                self._set(name, data[key], variable)
                return
        self.unknown.append(name)
        self.entries.pop(name, None)
        self._values.pop(name, None)
        if name in os.environ:
            self._values[name] = os.environ[name]

    def _set(self, name: str, value: str, place: Field) -> None:
        self._budget.spend(place.origin, place.key, 0, name)
        self._values[name], self.entries[name] = value, Entry(value, place.origin)

    def _read_data(self, kind: str, name: str) -> dict[str, str] | None:
        for found in self._objects:
            if (found["kind"].text(), found["metadata"]["name"].text()) == (kind, name):
                read = _decoded if kind == "Secret" else Field.text
                stored, plain = found["data"], found["stringData"]
                data = {key: read(stored[key]) for key in stored.names()}
                return data | {key: plain[key].text() for key in plain.names()}
        return None


def _decoded(field: Field) -> str:
    try:
        return os.fsdecode(base64.b64decode("".join(field.text().split()), validate=True))
    except ValueError:
        raise field.error("is not base64. Encode it, or move it to stringData.") from None
