"""Describes one member's call, so that members can find out whether theirs fit together."""

import functools
import hashlib
import json
import math
from collections.abc import Iterator, Set
from typing import Any

import numpy as np

from tfcluster.collectives.values.nesting import Branch, Leaf, Tree
from tfcluster.names import list_tasks

DIGEST_BYTES = 16
_CONTAINERS = {"dict": dict, "list": list}


class Signature:
    """`operation` is the call as a user would write it, without the value."""

    def __init__(self, operation: str, tree: Tree) -> None:
        self.operation, self.tree = operation, tree
        self._nodes = dict(_walk(tree, "x"))
        leaves = {path: node for path, node in self._nodes.items() if isinstance(node, Leaf)}
        self.leaves = list(leaves.values())
        self.sizes = [math.prod(leaf.shape) for leaf in self.leaves]
        self.order = sorted(range(len(leaves)), key=list(leaves).__getitem__)
        """The leaves' order on the wire, which does not depend on the order of a dict's keys."""
        whole = json.dumps([operation, self.outline(any_length=False)]).encode()
        self.digest = hashlib.blake2b(whole, digest_size=DIGEST_BYTES).digest()

    def outline(self, any_length: bool) -> list[tuple[str, str]]:
        """Each part's path and what it is, with containers before their contents."""
        return sorted((path, _describe(node, any_length)) for path, node in self._nodes.items())

    def encode(self) -> bytes:
        return json.dumps([self.operation, _to_json(self.tree)]).encode()


@functools.lru_cache(maxsize=256)
def signature_of(operation: str, tree: Tree) -> Signature:
    return Signature(operation, tree)


@functools.lru_cache(maxsize=256)
def decode_signature(data: bytes) -> Signature:
    operation, tree = json.loads(data)
    return Signature(operation, _from_json(tree))


def find_mismatch(calls: dict[str, Signature], any_length: bool, may_pass_none: Set[str]) -> str:
    """Says how two sides differ, given each member's call. Empty if all fit."""
    operations = {member: f"called {call.operation}" for member, call in calls.items()}
    if found := _two_sides(operations):
        return found
    operation = next(iter(calls.values())).operation
    outlines = {
        member: dict(call.outline(any_length))
        for member, call in calls.items()
        if call.tree is not None or member not in may_pass_none
    }
    # Up to the first difference all have the same containers, and so the same paths.
    for path in next(iter(outlines.values()), ()):
        if found := _two_sides({m: f"gave {outline[path]}" for m, outline in outlines.items()}):
            return f"as {path} of {operation}, {found}"
    return ""


def _two_sides(deeds: dict[str, str]) -> str:
    sides: dict[str, list[str]] = {}
    for member, deed in deeds.items():
        sides.setdefault(deed, []).append(member)
    texts = [f"{list_tasks(members)} {deed}" for deed, members in sides.items()]
    return ", but ".join(texts[:2]) if len(texts) > 1 else ""


def _walk(tree: Tree, path: str) -> Iterator[tuple[str, Tree]]:
    yield path, tree
    if isinstance(tree, Branch):
        for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
            yield from _walk(child, f"{path}[{_spell(key)}]")


def _spell(key: Any) -> str:
    """Keys that are equal, such as 1, 1.0 and True, are spelled alike."""
    is_whole = isinstance(key, int) or (isinstance(key, float) and key.is_integer())
    return json.dumps(int(key) if is_whole else key, ensure_ascii=False)


def _describe(node: Tree, any_length: bool) -> str:
    if node is None:
        return "None"
    if isinstance(node, Leaf):
        if any_length and node.shape:
            return f"{node.dtype.name} of shape ({', '.join(['n', *map(str, node.shape[1:])])})"
        return f"{node.dtype.name} of shape {node.shape}"
    if node.container is dict or node.keys:
        kind = "dict" if node.container is dict else "named tuple"
        return f"a {kind} with the keys [{', '.join(sorted(map(_spell, node.keys)))}]"
    return f"a {'list' if node.container is list else 'tuple'} of {len(node.children)}"


def _to_json(tree: Tree) -> Any:
    if isinstance(tree, Leaf):
        return [tree.kind, tree.dtype.name, tree.shape]
    if tree is None:
        return None
    name = tree.container.__name__ if tree.container in (dict, list) else "tuple"
    return [name, tree.keys, [*map(_to_json, tree.children)]]


def _from_json(node: Any) -> Tree:
    if node is None:
        return None
    kind, first, second = node
    if kind in ("dict", "list", "tuple"):
        return Branch(_CONTAINERS.get(kind, tuple), tuple(first), tuple(map(_from_json, second)))
    if first == "bfloat16":
        import ml_dtypes  # noqa: F401  Importing it teaches numpy the name.
    return Leaf(kind, np.dtype(first), tuple(second))
