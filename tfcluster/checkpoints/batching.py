"""Groups variables, so that saving and restoring take few steps and bounded memory."""

from collections.abc import Iterator, Mapping

BATCH_BYTES = 256 << 20
"""The most that a batch holds, unless it is one larger variable."""


def batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Takes the bytes of each variable. There is at least one batch, which may be empty."""
    batch: list[str] = []
    total = 0
    for name, size in sizes.items():
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(name)
        total += size
    yield batch
