"""Functions and their results as bytes. These pickles only ever cross our own pipes."""

import contextlib
import functools
import linecache
import marshal
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tfcluster.errors import NotPicklable
from tfcluster.protocol.payloads.pieces import Pieces

# cloudpickle's list of modules to send by value is global. We add to it only while we pickle.
_registry_lock = threading.RLock()
_CACHED = type(functools.cache(len))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Pieces) -> None:
        super().__init__(file, protocol=5)
        self.latest: object = None
        """The object that was looked at last, which after a failure is the one at fault."""

    def reducer_override(self, obj: object) -> Any:
        self.latest = obj
        if isinstance(obj, CodeType):
            # cloudpickle drops the file's name, which tracebacks and AutoGraph both need.
            return _load_code, (marshal.dumps(obj), _unsaved_source(obj.co_filename))
        return super().reducer_override(obj)


class _CallPickler(_Pickler):
    def __init__(self, file: Pieces, cleanup: contextlib.ExitStack) -> None:
        super().__init__(file)
        self._cleanup = cleanup

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, ModuleType) and _goes_by_value(obj):
            contents = {k: v for k, v in vars(obj).items() if not _is_internal(k, v)}
            return ModuleType, (obj.__name__,), contents
        if isinstance(obj, functools.cached_property):  # which holds a lock before Python 3.12
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        if isinstance(obj, _CACHED):  # which pickle would send by name
            module = sys.modules.get(obj.__module__)
            if obj.__module__ == "__main__" or not module or _goes_by_value(module):
                return _cache_again, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, (FunctionType, type)):
            module = sys.modules.get(obj.__module__)
            if (
                isinstance(module, ModuleType)
                and _goes_by_value(module)
                and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(module)
                self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(obj)


class _ResultPickler(_Pickler):
    def reducer_override(self, obj: object) -> Any:
        # As arrays, so that the caller needs no TensorFlow to read them.
        tf = sys.modules.get("tensorflow")
        if tf and isinstance(obj, (tf.Tensor, tf.Variable)):
            import numpy as np

            self.latest = obj
            return np.asarray, (np.array(tf.convert_to_tensor(obj)),)
        return super().reducer_override(obj)


def pack_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[bytes]:
    """Raises NotPicklable, naming the argument or variable at fault."""
    try:
        return _pack((function, args, kwargs))
    except NotPicklable as error:
        where = next((name for name, part in _parts(function, args, kwargs) if _fails(part)), "it")
        raise NotPicklable(
            f"{name_of(function)} cannot be sent to the cluster: {where} {error}. "
            "Create that object inside the function, and keep it in task.state."
        ) from error.__cause__


def pack_result(value: object) -> list[bytes]:
    """The pieces may share memory with `value`, so send them before it can change."""
    file = Pieces(copy=False)
    try:
        _dump(_ResultPickler(file), value)
    except NotPicklable as error:
        raise NotPicklable(
            f"The result {error}. Return plain data, and keep that object in task.state."
        ) from None
    return file.pieces


def name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)
    return f"{getattr(function, '__name__', type(function).__name__)}()"


def _unsaved_source(filename: str) -> list[str]:
    """The text of a notebook's cell, which a task cannot read from any file."""
    return [] if os.path.exists(filename) else linecache.getlines(filename)


def _load_code(data: bytes, source: list[str]) -> Any:
    code = marshal.loads(data)
    if source:
        linecache.cache[code.co_filename] = (len(source), None, source, code.co_filename)
    return code


def _pack(value: object) -> list[bytes]:
    file = Pieces(copy=True)
    with _registry_lock, contextlib.ExitStack() as cleanup:
        _dump(_CallPickler(file, cleanup), value)
    return file.pieces


def _dump(pickler: _Pickler, value: object) -> None:
    try:
        pickler.dump(value)
    except Exception as error:
        kind = type(pickler.latest)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        raise NotPicklable(f"is or holds a {name}, which cannot be pickled ({error})") from error


def _fails(value: object) -> bool:
    try:
        _pack(value)
    except NotPicklable:
        return True
    return False


def _parts(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, object]]:
    yield from ((f"argument {number}", value) for number, value in enumerate(args, 1))
    yield from ((f'argument "{name}"', value) for name, value in kwargs.items())
    if isinstance(function, FunctionType):
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield f'its variable "{name}"', cell.cell_contents
        for name in _names(code):
            if name in function.__globals__:
                yield f'the global "{name}"', function.__globals__[name]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _cache_again(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_internal(name: str, value: object) -> bool:
    special = name.startswith(("@", "__")) and name != "__file__"
    return special or type(value).__module__.startswith("_pytest.")


def _goes_by_value(module: ModuleType) -> bool:
    # A module that launches a cluster as it is imported would do so again in each task.
    importing = getattr(vars(module).get("__spec__"), "_initializing", False)
    return importing or _cannot_be_imported(module)


@functools.lru_cache(maxsize=4096)
def _cannot_be_imported(module: ModuleType) -> bool:
    """Whether a task could not import the module, or would lose pytest's asserts by doing so."""
    file, top = vars(module).get("__file__"), module.__name__.partition(".")[0]
    if not file or top in ("__main__", "tfcluster") or "-packages" in file:
        return False
    if "@pytest_ar" in vars(module):
        return True
    specs = (finder.find_spec(top, None) for finder in sys.meta_path if _can_find(finder))
    found = next(filter(None, specs), None)
    return found is None or (top == module.__name__ and found.origin not in (file, "frozen"))


def _can_find(finder: object) -> bool:
    return hasattr(finder, "find_spec")
