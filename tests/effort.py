"""`make test THOROUGH=1` runs long tests at full size, and cases that mostly repeat others."""

import os

THOROUGH = bool(os.environ.get("THOROUGH"))


def scaled(quick, thorough):
    return thorough if THOROUGH else quick
