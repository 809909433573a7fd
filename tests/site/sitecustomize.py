"""Halves the time of importing TensorFlow, in every Python that the tests start.

Keras imports scikit-learn, SciPy and matplotlib if they are there, and here they are, for the
examples and the plots. They are hidden during that import only, which gives the Keras of a plain
`pip install tfcluster`. The garbage collector also rests, since the import makes little garbage.

A test that is about the import itself sets TEST_FULL_IMPORT=1. `make quick` sets
TEST_NO_TENSORFLOW=1, so that a test which would slow it down fails there.
"""

import gc
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

_OPTIONAL = ("matplotlib", "pandas", "scipy", "sklearn")


class _LeanLoader(SourceFileLoader):
    def exec_module(self, module):
        if os.environ.get("TEST_NO_TENSORFLOW"):
            raise RuntimeError(f"`make quick` imports no {self.name}. Mark this test as slow.")
        hidden = [name for name in _OPTIONAL if name not in sys.modules]
        collecting = gc.isenabled()
        sys.modules.update(dict.fromkeys(hidden))
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            for name in hidden:
                del sys.modules[name]
            if collecting:
                gc.freeze()
                gc.enable()

    # As `import_deep` of tfcluster/system/imports.py does, which says why.
    exec_module.__code__ = exec_module.__code__.replace(co_stacksize=1 << 16)


class LeanImports:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("tensorflow", "keras") or os.environ.get("TEST_FULL_IMPORT"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LeanLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, LeanImports)
