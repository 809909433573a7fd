"""NVIDIA's own driver, called directly, so that tests need no CUDA build of TensorFlow."""

import ctypes
import uuid


def _call(name, *args):
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*args):
        raise OSError(f"{name} returned {status}")


def visible():
    """The UUIDs of the GPUs that CUDA shows to this process, without their `GPU-` or `MIG-`."""
    try:
        _call("cuInit", 0)
    except OSError:
        return []
    count, raw, found = ctypes.c_int(), ctypes.create_string_buffer(16), []
    _call("cuDeviceGetCount", ctypes.byref(count))
    for device in range(count.value):
        _call("cuDeviceGetUuid_v2", raw, device)
        found.append(str(uuid.UUID(bytes=raw.raw)))
    return found


def fill(size, value):
    """Has the first GPU fill that many bytes, which it keeps, and returns the last of them."""
    context, address, last = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_ubyte()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxSetCurrent", context)
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    _call("cuMemsetD8_v2", address, ctypes.c_ubyte(value), ctypes.c_size_t(size))
    end = ctypes.c_uint64(address.value + size - 1)
    _call("cuMemcpyDtoH_v2", ctypes.byref(last), end, ctypes.c_size_t(1))
    return last.value
