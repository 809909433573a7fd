"""The builds of TensorFlow that the whole suite has passed on, with reclaiming.py at work.

A version does not say how C++ objects are laid out, since a vendor's or a nightly build can carry
the same one. So a build is known by its core library's hash, which pip recorded as it installed it.

On a build that is not listed, tests/sync/rpc/test_reclaiming.py skips and prints the hash to add.
"""

import re
from pathlib import Path

LIBRARY = "libtensorflow_framework.so.2"

# PyPI's `tensorflow` for x86_64 Linux. Before 2.21, each Python's wheel has a library of its own.
TESTED = {
    "qfYC-wDqQzYhKoNeF6kWgKX46j1cGVN74qFzI9pZ5Xk",  # 2.16.1, Python 3.10
    "N7063w_eQi_sbyG9DtQotqslacyPHXyiQdgZNZb9OYM",  # 2.17.1, Python 3.11
    "BByBsKkOJAI_jsO6jz4EYAUNHL4OJYUUqhsLe8d1SQw",  # 2.18.1, Python 3.12
    "MQHrDxng6E6CdT20rW1ulUg9K7dbCbsYtLjDxAGsWpw",  # 2.19.1, Python 3.12
    "sD3WiEGHOuFh5dT54yMmIz45kk6WIZnvrT6GJ3y6xUQ",  # 2.20.0, Python 3.11
    "mIR8bwRIMIFZ9tP_VeE6npKXhZjH-7NM3mOq3zXG_oQ",  # 2.21.0
    "79-PvquXf1xiBxuyCD1I20B7UvyPg1PIEjd3j3SHD6c",  # 2.22.0
    "y1uwlTYmZt9I5Fe8pARp4k324jbDlsvYvZfLzNzu4oI",  # 2.22.1
}

_ENTRY = re.compile(rf"(?m)^tensorflow/{re.escape(LIBRARY)},sha256=([\w-]+),(\d+)$")


def identify(package: Path) -> str | None:
    """The hash of the library in TensorFlow's folder. None if it is not known for certain.

    Hashing the file itself would take seconds. Its size shows if another was copied over it.
    """
    try:
        size = (package / LIBRARY).stat().st_size
        # Several distributions, such as tensorflow-cpu and tf-nightly, install to this folder.
        records = package.parent.glob("*.dist-info/RECORD")
        records = (path for path in records if re.search("tensorflow|^tf", path.parent.name))
        entries = [entry for path in records for entry in _ENTRY.findall(path.read_text("utf-8"))]
    except (OSError, ValueError):
        return None
    hashes = {digest for digest, recorded_size in entries if int(recorded_size) == size}
    return hashes.pop() if len(hashes) == 1 else None
