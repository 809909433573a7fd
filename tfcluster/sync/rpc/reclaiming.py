"""Frees what a TensorFlow server keeps of finished steps. This reaches into its C++ objects.

Each step has a rendezvous, which the server aborts when it cleans up. Mostly it is gone by then.
But if the thread that ran the step is a moment late, TensorFlow puts it on a list that nothing but
its own tests ever empties (framework/local_rendezvous.h, `aborted_rendezs_`). That costs 900 bytes,
and befalls up to one in ten of the steps that wait for a mutex, a queue or another task.

The list is there so that a lookup by the step's id still finds the error. Lookups go through weak
references, so one that has none, and no other owner, is garbage. Only those are freed here.
"""

import contextlib
import ctypes
import os
import re
import threading
import time
from collections import Counter
from functools import cache, partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfcluster.sync.rpc import builds

_SWITCH = "NO_TFCLUSTER_RECLAIM"  # to rule this out as the cause of a crash
_PERIOD = 2.0
_WORD = 8
_LIST = "_ZN10tensorflow15LocalRendezvous16aborted_rendezs_E"
_MUTEX = "_ZN10tensorflow15LocalRendezvous19aborted_rendezs_mu_E"
_NOTIFY_DELETED = "_ZNK3tsl4core14WeakRefCounted13NotifyDeletedEv"

_Vector = ctypes.c_uint64 * 3  # the start, the end, and the end of its room
_Method = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_starting = threading.Lock()


def keep_reclaiming() -> bool:
    """For a process that hosts a server. False where it cannot be done, and the server grows."""
    if os.environ.get(_SWITCH):
        return False
    with _starting:
        return _start(os.getpid())


@cache
def _start(pid: int) -> bool:
    if builds.identify(Path(tf.sysconfig.get_lib())) not in builds.TESTED:
        return False  # its objects may be laid out otherwise, and a wrong guess corrupts memory
    try:
        aborted = _Aborted()
    except (OSError, AttributeError, ValueError):
        return False

    def run() -> None:
        while True:
            time.sleep(_PERIOD)
            aborted.reclaim()

    threading.Thread(target=run, name="tfcluster-reclaim", daemon=True).start()
    return True


class _Aborted:
    """TensorFlow's list of aborted rendezvous, which `reclaim` swaps for an empty one."""

    def __init__(self) -> None:
        path = os.path.join(tf.sysconfig.get_lib(), builds.LIBRARY)
        library = ctypes.PyDLL(path, os.RTLD_NOLOAD)
        vector, mutex = (ctypes.c_void_p.in_dll(library, name) for name in (_LIST, _MUTEX))
        lock, unlock = _mutex_methods(library)
        copy, size = ctypes.pythonapi["memcpy"], ctypes.c_size_t(ctypes.sizeof(_Vector))
        self._notify_deleted = ctypes.cast(library[_NOTIFY_DELETED], ctypes.c_void_p).value
        self._taken, self._spare = _Vector(), _Vector()
        self._swap = [
            partial(lock, mutex),
            partial(copy, self._taken, vector, size),
            partial(copy, vector, self._spare, size),
            partial(unlock, mutex),
        ]
        self._owned: Counter[int] = Counter()

    def reclaim(self) -> None:
        # No Python code runs between these calls, and they keep the GIL. So the mutex is never
        # held by a thread that waits for the GIL, nor at a fork.
        list(map(partial.__call__, self._swap))
        start, end, room = self._taken
        self._owned.update(_word(at) for at in range(start, end, _WORD))
        self._spare[:] = [start, start, room]
        for rendezvous, references in list(self._owned.items()):
            if self._free(rendezvous, references):
                del self._owned[rendezvous]

    def _free(self, rendezvous: int, references: int) -> bool:
        # Its second base is a WeakRefCounted: a table of methods, a count, and what weak references
        # share. The methods are two destructors and NotifyDeleted.
        counted = rendezvous + _WORD
        methods = _word(counted)
        if _word(methods + 2 * _WORD) != self._notify_deleted:
            return False
        shared = _word(counted + 2 * _WORD)
        if _word(shared + _WORD) != 1 or _word(counted + _WORD) != references:
            return False
        _Method(_word(methods + _WORD))(counted)
        return True


def _mutex_methods(library: ctypes.PyDLL) -> tuple[Any, Any]:
    """TensorFlow's mutex was once its own, and is now Abseil's, whose names carry a release."""
    with contextlib.suppress(AttributeError):
        return library["_ZN3tsl5mutex4lockEv"], library["_ZN3tsl5mutex6unlockEv"]
    options = Path(tf.sysconfig.get_include(), "absl/base/options.h").read_text()
    (release,) = re.findall(r"(?m)^#define ABSL_OPTION_INLINE_NAMESPACE_NAME (\w+)", options)
    mutex = f"_ZN4absl{len(release)}{release}5Mutex"
    with contextlib.suppress(AttributeError):
        return library[f"{mutex}4lockEv"], library[f"{mutex}6unlockEv"]
    return library[f"{mutex}4LockEv"], library[f"{mutex}6UnlockEv"]


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value
