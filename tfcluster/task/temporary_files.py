"""Lists the temporary files that Python would remove at exit, for the agent to remove instead.

A task that is killed runs no exit handlers, and nor does a resident one. So each such file gets a
link in the folder that TFCLUSTER_LEFTOVERS names, until the process has removed the file itself.
A file that nobody meant to remove, as from `mkdtemp` or with `delete=False`, is never listed.

Like the probe that loads it, this file imports nothing of tfcluster and never raises.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

# The prefixes of the files that TensorFlow and multiprocessing remove by handlers of their own.
_AUTOGRAPH, _MULTIPROCESSING = "__autograph_generated_file", "pymp-"

_unlisters: weakref.WeakKeyDictionary[object, Callable[[], object]] = weakref.WeakKeyDictionary()
_links_by_remover: dict[object, list[str]] = {}
_file_types: set[type] = set()
_recently_made: deque[str] = deque(maxlen=1000)


def install() -> None:
    # Importing tempfile now would put its own imports, such as random, before the user's modules.
    if "tempfile" in sys.modules:
        _wrap(sys.modules["tempfile"])
    else:
        sys.meta_path.insert(0, _WrapOnImport())
    _after(atexit, "register", _on_exit_handler)
    _after(atexit, "unregister", _on_exit_handler_dropped)


class _WrapOnImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "tempfile" else None
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            _after(spec.loader, "exec_module", lambda _, module: _wrap(module))
        return spec


def _wrap(tempfile: Any) -> None:
    _after(tempfile, "NamedTemporaryFile", _on_file)
    _after(tempfile, "mkstemp", lambda made, *_, **__: _recently_made.append(made[1]))
    _after(tempfile, "mkdtemp", _on_folder)
    _after(tempfile.TemporaryDirectory, "__init__", _on_directory_object)
    _after(tempfile.TemporaryDirectory, "cleanup", _on_removed)


def _after(owner: object, name: str, then: Callable[..., None]) -> None:
    """Has `then` called with the result and the arguments of each call of this function."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with contextlib.suppress(Exception):
            then(result, *args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def _on_file(file: Any, *args: object, **kwargs: object) -> None:
    _recently_made.append(file.name)
    if kwargs.get("delete", args[7] if len(args) > 7 else True):
        if type(file) not in _file_types:
            _file_types.add(type(file))
            _after(type(file), "close", _on_removed)
            _after(type(file), "__exit__", _on_removed)
        _list_while_in_use(file)
    elif os.path.basename(file.name).startswith(_AUTOGRAPH):
        _list(file.name)
        _list(importlib.util.cache_from_source(file.name))  # which even a normal exit leaves


def _on_folder(path: str, *_: object, **kwargs: object) -> None:
    _recently_made.append(path)
    if kwargs.get("prefix") == _MULTIPROCESSING:
        _list(path)


def _on_directory_object(_: None, directory: Any, *__: object, **kwargs: object) -> None:
    if kwargs.get("delete", True):
        _list_while_in_use(directory)


def _on_removed(_: object, owner: object, *__: object) -> None:
    _unlisters.pop(owner)()


def _on_exit_handler(_: object, handler: object, path: str, *__: object, **___: object) -> None:
    # A name that the program chose may be a marker of a crash, or be used again by another.
    removers = os.remove, os.unlink, getattr(sys.modules.get("shutil"), "rmtree", None)
    if handler in removers and os.fspath(path) in _recently_made:
        _links_by_remover.setdefault(handler, []).append(_list(path))


def _on_exit_handler_dropped(_: None, handler: object) -> None:
    for link in _links_by_remover.pop(handler, ()):
        _unlist(link)


def _list_while_in_use(owner: Any) -> None:
    """Unlists it once it is dropped, since a program may then reuse the name for its results."""
    _unlisters[owner] = weakref.finalize(owner, _unlist, _list(owner.name))


def _list(path: str) -> str:
    folder = os.environ["TFCLUSTER_LEFTOVERS"]  # if that is empty, mkdir raises
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    if os.lstat(folder).st_uid != os.geteuid():
        raise PermissionError(folder)
    link = os.path.join(folder, f"{os.environ['TFCLUSTER_TASK']}.{os.urandom(8).hex()}")
    os.symlink(os.path.abspath(path), link)
    return link


def _unlist(link: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(link)
