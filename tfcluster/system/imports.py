"""Makes the imports at the start of a process cheaper."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Rests the garbage collector, and then hides from it all that exists.

    An import makes little garbage, and looking for it is a tenth of the time. Later collections
    would also copy, in a forked child, every page of objects that they visit.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


def import_deep(name: str) -> None:
    """Imports a module whose own imports nest deeply, as TensorFlow's do.

    Since 3.11, Python keeps frames in chunks of 16 KB, and maps and unmaps one at each call that
    crosses a chunk's end. This frame is so large that its chunk has room for all those above it.
    """
    importlib.import_module(name)


import_deep.__code__ = import_deep.__code__.replace(co_stacksize=1 << 16)
