"""A resident task in a fresh interpreter: `python .../resident.py [server]`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    sys.path.insert(0, str(Path(__file__).parents[3]))  # this very tfcluster
    from tfcluster.task import resident

    del sys.path[0]
    resident.serve(server=len(sys.argv) > 1)
