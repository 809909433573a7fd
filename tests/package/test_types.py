"""The classes that users are handed, as a script sees them. test_wheel.py has the type checker."""

import subprocess
import sys

import tfcluster
from tfcluster import errors


def test_no_public_class_imports_tensorflow():
    script = "from tfcluster import *; from tfcluster import ClusterFactory; import sys; "
    script += "print(*{'tensorflow', 'keras'} & sys.modules.keys(), Variable, Replica, Lock)"
    shown = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert shown.startswith("<class 'tfcluster.sync.variable.Variable'> ")


def test_every_error_is_exported():
    defined = [each for each in vars(errors).values() if isinstance(each, type)]
    names = {each.__name__ for each in defined if issubclass(each, errors.TFClusterError)}
    assert "PeerLost" in names
    assert names <= set(tfcluster.__all__)
