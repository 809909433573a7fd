"""Where results are written. The checks come before a run, so that none is wasted."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfcluster.errors import SpecError


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(
            f"{path} cannot be written: {error.strerror}. Choose another path."
        ) from None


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
