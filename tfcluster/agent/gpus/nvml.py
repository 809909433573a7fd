"""Lists this host's GPUs.

NVML is asked in a process of its own, since a call into a hung driver never returns and cannot
be interrupted. That process has the tasks' environment, and so loads the driver that they will.
"""

import contextlib
import ctypes
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfcluster.errors import LaunchError
from tfcluster.system.linux import die_with

# Without persistence mode, each GPU takes a second or so to wake. A longer wait would outlast the
# heartbeat, and a remote host would be reported as lost.
_TIMEOUT = 15.0


class NoDriver(LaunchError):
    """As on any host without an NVIDIA GPU."""


class NoBindings(LaunchError):
    """There is a driver, but no Python package to ask it with."""


class Gpu(NamedTuple):
    """A whole GPU, or one MIG instance of it."""

    number: int  # of the card, in PCI bus order
    uuid: str
    model: str
    free: int | None  # bytes; a GPU that uses the host's memory does not say
    exclusive: bool = False  # it admits one process at a time
    instance: int | None = None
    fault: str = ""  # why no task can use it

    @property
    def label(self) -> str:
        return str(self.number) if self.instance is None else f"{self.number}:{self.instance}"


class Inventory(NamedTuple):
    cards: list[Gpu]
    instances: list[Gpu]
    unreadable: list[str]  # the error of each card that could not be read, and so has no number


def read_inventory(environ: Mapping[str, str], timeout: float = _TIMEOUT) -> Inventory:
    """Raises LaunchError, with advice, if NVML cannot be asked."""
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, str(os.getpid())],
        cwd=Path(__file__).resolve().parents[3],
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        raise LaunchError(
            f"The NVIDIA driver did not answer in {timeout:g} s. If nvidia-smi hangs too, "
            "the host needs a restart."
        ) from None
    finally:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the kernel
            process.communicate(timeout=1)
    last = output.strip().rpartition("\n")[2]
    try:
        answer = json.loads(last)
    except ValueError:
        why = last or f"exit status {process.returncode}"
        raise LaunchError(f"NVML crashed ({why}). See whether nvidia-smi works.") from None
    if isinstance(answer, dict):
        kinds = {kind.__name__: kind for kind in (NoDriver, NoBindings, LaunchError)}
        raise kinds[answer["kind"]](answer["text"])
    cards, instances, unreadable = answer
    return Inventory([Gpu(*gpu) for gpu in cards], [Gpu(*gpu) for gpu in instances], unreadable)


def _ask_driver() -> Inventory:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        raise NoDriver(
            "This host has no NVIDIA driver (libnvidia-ml.so.1 was not found). Install one, or "
            "start the container with `--gpus all`."
        ) from None
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        raise NoBindings(
            "The package nvidia-ml-py is missing. Install it with `pip install nvidia-ml-py`."
        ) from None
    try:
        nvml.nvmlInit()
        return _list_gpus(nvml)
    except nvml.NVMLError_LibRmVersionMismatch:
        text = "The NVIDIA driver and its libraries differ in version. Restart the host."
    except nvml.NVMLError as error:
        text = f"The NVIDIA driver does not work ({error}). See what nvidia-smi says."
    raise LaunchError(text)


def _list_gpus(nvml: Any) -> Inventory:
    found, handles = Inventory([], [], []), []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            pci = _if_supported(nvml, nvml.nvmlDeviceGetPciInfo, handle)
            handles.append(((pci.domain, pci.bus, pci.device) if pci else (), handle))
        except nvml.NVMLError_NoPermission:
            pass  # another job's, which CUDA does not count either
        except nvml.NVMLError as error:
            found.unreadable.append(str(error))
    # NVML promises no order of its own.
    for number, (_, handle) in enumerate(sorted(handles, key=lambda pair: pair[0])):
        try:
            card = _describe(nvml, handle, number)
            if (_if_supported(nvml, nvml.nvmlDeviceGetMigMode, handle) or [False])[0]:
                found.instances.extend(_instances(nvml, handle, number))
                card = card._replace(fault="it is in MIG mode, and has no instance")
        except nvml.NVMLError as error:
            card = Gpu(number, "", "", None, fault=str(error))
        found.cards.append(card)
    return found


def _instances(nvml: Any, card: Any, number: int) -> Iterator[Gpu]:
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with contextlib.suppress(nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission):
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
            yield _describe(nvml, handle, number)._replace(instance=slot)


def _describe(nvml: Any, handle: Any, number: int) -> Gpu:
    memory = _if_supported(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    mode = _if_supported(nvml, nvml.nvmlDeviceGetComputeMode, handle)
    return Gpu(
        number,
        nvml.nvmlDeviceGetUUID(handle),
        nvml.nvmlDeviceGetName(handle),
        memory.free if memory else None,
        exclusive=mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        fault="its compute mode is Prohibited" if mode == nvml.NVML_COMPUTEMODE_PROHIBITED else "",
    )


def _if_supported(nvml: Any, query: Any, handle: Any) -> Any:
    """None where this driver, this kind of GPU or this user gets no answer to the query."""
    try:
        return query(handle)
    except (
        nvml.NVMLError_NotSupported,
        nvml.NVMLError_FunctionNotFound,
        nvml.NVMLError_InvalidArgument,
        nvml.NVMLError_NoPermission,
    ):
        return None


if __name__ == "__main__":
    die_with(int(sys.argv[1]))  # an agent that waits for a hung driver is stopped by SIGKILL
    try:
        print(f"\n{json.dumps(_ask_driver())}")
    except LaunchError as failure:
        print(f"\n{json.dumps({'kind': type(failure).__name__, 'text': str(failure)})}")
