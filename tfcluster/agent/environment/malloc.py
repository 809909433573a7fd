"""The allocator of a task.

TensorFlow gets a new buffer for every tensor that it receives. glibc hands each large one back to
the kernel, so every transfer pays for fresh pages, which costs about as much as the transfer.
"""

import ctypes.util
import functools
import sys
from pathlib import Path

from tfcluster.errors import SpecError

# Buffers of up to 32 MiB, which is glibc's limit and twice a variable's block, stay in the process.
_KEEP_FREED = [
    f"glibc.malloc.mmap_threshold={32 << 20}",
    f"glibc.malloc.trim_threshold={1 << 30}",
    f"glibc.malloc.top_pad={64 << 20}",
]
# From this size on, memcpy bypasses the cache, and so need not read what it overwrites. In a
# virtual machine glibc sizes the default by the whole processor's cache: hundreds of megabytes.
_STREAM_COPIES = f"glibc.cpu.x86_non_temporal_threshold={8 << 20}"

RECEIVING_THREADS = "TF_GRPC_WORKER_CACHE_THREADS"


def malloc_variables(choice: str, inherited: dict[str, str]) -> dict[str, str]:
    """Raises SpecError if tcmalloc is asked for and not there."""
    user_tunables = inherited.get("GLIBC_TUNABLES", "")
    user_tuned = "glibc.malloc." in user_tunables or any(n.startswith("MALLOC_") for n in inherited)
    if choice == "system" or (choice == "auto" and user_tuned):
        return {}
    tunables = [_STREAM_COPIES, *(_KEEP_FREED if choice == "auto" else [])]
    tunables.append(user_tunables)  # the last setting of a name wins
    variables = {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}
    if choice == "tcmalloc":
        variables["LD_PRELOAD"] = f"{_tcmalloc()} {inherited.get('LD_PRELOAD', '')}".strip()
    return variables


def ps_variables(inherited: dict[str, str]) -> dict[str, str]:
    """Only the thread that made a buffer reuses it, so each that receives would keep a full set."""
    keeps_freed = _KEEP_FREED[0] in inherited.get("GLIBC_TUNABLES", "")
    return {RECEIVING_THREADS: "1"} if keeps_freed else {}


@functools.cache
def _tcmalloc() -> str:
    for name in ("tcmalloc_minimal", "tcmalloc"):
        beside_python = sorted(Path(sys.prefix, "lib").glob(f"lib{name}.so*"))  # as conda has it
        if found := next(map(str, beside_python), None) or ctypes.util.find_library(name):
            return found
    raise SpecError(
        "The spec asks for `malloc: tcmalloc`, which is not installed. Install it (on Debian, "
        "libtcmalloc-minimal4), or use `malloc: auto`."
    )
