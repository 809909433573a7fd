"""Where results are written. The checks come before a run, so that none is wasted."""

import os
import tempfile
from pathlib import Path

from tfcluster.system.writing import writing


def check_file(path: Path) -> None:
    """Leaves a file that exists as it is, and creates none."""
    with writing(path):
        if not path.exists():
            target = path.resolve()  # a link may name a file that is yet to be made
            target.touch()
            target.unlink()
        elif not path.is_fifo():  # closing a pipe would end its reader
            path.open("a").close()


def check_folder(path: Path) -> None:
    """The folder and its parents need not exist yet."""
    with writing(path):
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        os.rmdir(tempfile.mkdtemp(dir=nearest))
