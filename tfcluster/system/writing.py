"""The error for a path, given by the user, that cannot be written."""

import contextlib
import os
from collections.abc import Iterator

from tfcluster.errors import SpecError


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(
            f"{path} cannot be written: {error.strerror}. Choose another path."
        ) from None
