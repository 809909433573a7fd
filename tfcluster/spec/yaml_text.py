"""From YAML text to a tree in which every scalar is still the text that was typed.

PyYAML's own values would lose that text (`010` becomes 8, and `no` False), the lines, and the first
of two equal keys. So only its parser is used, and each setting reads its own text.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from tfcluster.errors import SpecError
from tfcluster.spec.tree import (
    Budget,
    Entry,
    Key,
    Null,
    canonical_name,
    identity,
    is_extension,
    is_native,
    shown,
    spec_error,
)

Locate = Callable[[int], str]
"""Names a line, counted from 1, for the start of a message."""

_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_QUOTE_IT = "Put the value in quotes"
# As pasted from a web page: in the indentation, or after a key's colon.
_ODD_SPACE = re.compile(r" *(?:[\w-]+:)?[\xa0\u2000-\u200b\u202f\u3000]")
_HINTS = {
    "'`'": "Remove any Markdown fence (```), or put the value in quotes.",
    r"'\\t'": "Indent with spaces, not tabs.",
    "mapping values are not allowed": f'Check the indentation. {_QUOTE_IT} if it contains ": ".',
    "could not find expected ':'": 'Write "key: value", with a space after the colon.',
    "undefined alias": f"Define the anchor above its use. {_QUOTE_IT} if the * is text.",
    "duplicate anchor": "Give each anchor its own name.",
    "escape": "Use single quotes around text with backslashes.",
    "quoted scalar": "Close the quote.",
    "flow (sequence|mapping)": "Close the bracket, and quote items that contain { } [ ] or commas.",
    "cannot start any token": f"{_QUOTE_IT}.",
    "": f"Check the indentation. {_QUOTE_IT} as a whole if it starts with a quote or a brace.",
}


def tree_from_yaml(text: str, locate: Locate, key: Key = ()) -> Entry:
    """The tree of `text`, which is the value of `key`."""
    documents = _documents(text, locate)
    node = next(documents, None)
    if node is None:
        return Entry(Null(), locate(1))
    if second := next(documents, None):
        raise SpecError(
            f"{locate(_line(second))}: A second YAML document starts here. "
            'Remove the "---" above it, or keep one spec in each file.'
        )
    return _Expander(locate).expand(node, key, locate(_line(node)), depth=0)


def manifests_from_yaml(text: str, locate: Locate) -> list[Entry]:
    """Each document, with its keys as they are, if the first is a Kubernetes object. Else none."""
    documents = _documents(text, locate)
    first = next(documents, None)
    if not isinstance(first, yaml.MappingNode):
        return []
    if not any(name.value in ("apiVersion", "kind") for name, _ in first.value):
        return []
    expander = _Expander(locate, keep_case=True)
    return [expander.expand(node, (), locate(_line(node)), 0) for node in (first, *documents)]


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _is_plain(node: yaml.Node, *texts: str) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value in texts


class _Parser(yaml.BaseLoader):
    def __init__(self, text: str, locate: Locate) -> None:
        super().__init__(text)
        self._locate = locate
        self._budget = Budget()
        self._depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._budget.spend(self._locate(self.line + 1), (), self._depth, None)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def scan_to_next_token(self: Any) -> None:
        # YAML forbids tabs only as indentation, but PyYAML refuses them between all tokens.
        while True:
            yaml.BaseLoader.scan_to_next_token(self)
            blanks = 0
            while self.peek(blanks) in " \t":
                blanks += 1
            if not blanks:
                return
            indents = not self.buffer[self.pointer - self.column : self.pointer].strip()
            if indents and not self.flow_level and self.peek(blanks) not in "#\n\0":
                return
            self.forward(blanks)


def _documents(text: str, locate: Locate) -> Iterator[yaml.Node]:
    try:
        parser = _Parser(text, locate)
    except yaml.reader.ReaderError as error:
        origin = locate(text.count("\n", 0, error.position) + 1)
        raise SpecError(
            f"{origin}: The character U+{error.character:04X} is not allowed in YAML. Remove it."
        ) from None
    try:
        while parser.check_node():
            node = parser.get_node()
            if node is not None and not _is_plain(node, ""):
                yield node
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, locate) from None
    except (ValueError, OverflowError):
        raise SpecError(
            f"{locate(parser.line + 1)}: This is not valid YAML: a number in an escape or a "
            f"directive is out of range. {_HINTS['escape']}"
        ) from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, locate: Locate) -> SpecError:
    problem = ", ".join(filter(None, [error.context, error.problem]))
    # What is left open is noticed lines later, and its start is the place to look.
    left_open = re.search("quoted scalar|simple key|flow (sequence|mapping)", problem)
    mark = error.context_mark if left_open else error.problem_mark
    line = mark.line if mark else 0
    lines = text.split("\n")
    odd = [n for n, near in enumerate(lines[: line + 2]) if _ODD_SPACE.match(near)]
    if odd:
        hint = f"Line {odd[0] + 1} has a non-breaking or other special space. Use plain spaces."
    else:
        hint = next(hint for pattern, hint in _HINTS.items() if re.search(pattern, problem))
    return SpecError(f"{locate(line + 1)}: This is not valid YAML: {problem[:200]}. {hint}")


class _Expander:
    """Copies an alias at each use, so that an override changes one place only."""

    def __init__(self, locate: Locate, keep_case: bool = False) -> None:
        self._locate, self._keep_case = locate, keep_case
        self._budget = Budget()

    def expand(self, node: yaml.Node, key: Key, origin: str, depth: int) -> Entry:
        self._budget.spend(origin, key, depth, node.value)
        if node.tag not in _TAGS:
            problem = f"has the YAML tag {shown(node.tag)}, which a spec cannot use."
            raise spec_error(origin, key, f"{problem} {_QUOTE_IT} if the ! is text.")
        if isinstance(node, yaml.MappingNode):
            return Entry(self._mapping(node, key, depth), origin)
        if isinstance(node, yaml.SequenceNode):
            items = [
                self.expand(item, (*key, i), self._locate(_line(item)), depth + 1)
                for i, item in enumerate(node.value)
            ]
            return Entry(items, origin)
        text = _decoded(node.value, key, origin)
        if is_native(key) and _is_plain(node, text):
            return Entry(_typed(text), origin)
        return Entry(Null(text) if _is_plain(node, *_NULLS) else text, origin)

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Entry]:
        lines: dict[str, int] = {}
        entries: dict[str, tuple[str, Entry]] = {}
        for name_node, value_node in node.value:
            origin = self._locate(_line(name_node))
            if not isinstance(name_node, yaml.ScalarNode):
                problem = f"has a list or a mapping as a key. {_QUOTE_IT} if its braces are text."
                raise spec_error(origin, key, problem)
            written = _decoded(name_node.value, key, origin)
            self._budget.spend(origin, key, depth, written)
            name = written if self._keep_case else canonical_name(key, written)
            same = self._identity(key, written)
            if same in lines:
                advice = 'Write "<<: [*first, *second]".' if name == "<<" else "Keep one."
                problem = f"is given twice: it is also on line {lines[same]}. {advice}"
                raise spec_error(origin, (*key, written), problem)
            lines[same] = _line(name_node)
            if _is_plain(name_node, "<<"):
                for merged, entry in self._merged(value_node, key, origin, depth):
                    entries.setdefault(self._identity(key, merged), (merged, entry))
            elif not is_extension(key, name):
                entries[same] = (name, self.expand(value_node, (*key, name), origin, depth + 1))
        return dict(entries.values())

    def _identity(self, key: Key, name: str) -> str:
        return name if self._keep_case else identity(key, name)

    def _merged(
        self, node: yaml.Node, key: Key, origin: str, depth: int
    ) -> list[tuple[str, Entry]]:
        pairs: list[tuple[str, Entry]] = []
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                problem = 'can only merge mappings. Write it like "<<: *defaults".'
                raise spec_error(origin, (*key, "<<"), problem)
            pairs += self.expand(source, key, origin, depth + 1).value.items()
        return pairs


def _typed(text: str) -> object:
    """An unquoted value as Kubernetes would read it. File modes are written like 0440."""
    if re.fullmatch("0o?[0-7]{1,20}", text):
        return int(text, 8)
    if re.fullmatch("0|-?[1-9][0-9]{0,18}", text):
        return int(text)
    return None if text in _NULLS else {"true": True, "false": False}.get(text.lower(), text)


def _decoded(text: str, key: Key, origin: str) -> str:
    if "\ufffd" in text:
        raise spec_error(origin, key, "has bytes that are not UTF-8. Save the file as UTF-8.")
    # JSON writes a character beyond U+FFFF as two escapes, which PyYAML leaves apart.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
