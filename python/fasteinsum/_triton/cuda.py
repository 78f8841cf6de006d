"""An NVIDIA GPU, reached through its driver's library alone."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .recipes import Driver, Platform

_LEAST_CAPABILITY = 80
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute
_RELAXED_CAPTURE = 2  # a CUstreamCaptureMode
_TIMED_CALLS = 7


class Cuda:
    def __init__(self, device: torch.device, library: Any, torch_library: Any) -> None:
        self.device, self._library = device, library
        self._functions: dict[str, int] = {}
        properties = torch.cuda.get_device_properties(device)
        self.capability = 10 * properties.major + properties.minor
        handle, context, version = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(handle), device.index)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        self._call("cuDriverGetVersion", ctypes.byref(version))
        self.identity = f"{properties.name}, sm_{self.capability}, driver {version.value}"
        functions = [
            library.cuCtxGetCurrent,
            library.cuCtxPushCurrent_v2,
            library.cuCtxPopCurrent_v2,
            library.cuCtxGetDevice,
            torch_library.aoti_torch_get_current_cuda_stream,
            library.cuStreamGetCtx,
            library.cuLaunchKernel,
        ]
        addresses = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
        self.driver = Driver(context.value or 0, *addresses)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    def load(self, kernel: Any) -> int:
        """Modules stay loaded, since a captured graph may launch them at any time."""
        if kernel.hash not in self._functions:
            module, function = ctypes.c_void_p(), ctypes.c_void_p()
            self._call("cuCtxPushCurrent_v2", ctypes.c_void_p(self.driver.context))
            try:
                self._call("cuModuleLoadData", ctypes.byref(module), kernel.asm["cubin"])
                self._call(
                    "cuModuleGetFunction", ctypes.byref(function), module, kernel.metadata.name.encode()
                )
                self._call(
                    "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.metadata.shared
                )
            finally:
                self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
            self._functions[kernel.hash] = function.value or 0
        return self._functions[kernel.hash]

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def may_be_timed(self) -> bool:
        """Not if the program has forbidden waiting for the device, nor in a green context."""
        current, of_stream = ctypes.c_void_p(), ctypes.c_void_p()
        with torch.cuda.device(self.device):
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            self._call("cuCtxGetCurrent", ctypes.byref(current))
            if stream:
                self._call("cuStreamGetCtx", stream, ctypes.byref(of_stream))
        is_primary = {current.value, of_stream.value} <= {self.driver.context, None}
        return is_primary and torch.cuda.get_sync_debug_mode() == 0

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Lets this thread allocate and wait while another one captures a graph, which would else fail."""
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self._call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            self._call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def seconds(self, call: Callable[[], None]) -> float:
        """The host's time or the device's, whichever is longer. Each call finds none of its data in L2."""
        stream = torch.cuda.current_stream(self.device)
        l2_bytes = torch.cuda.get_device_properties(self.device).L2_cache_size
        filler = torch.empty(2 * l2_bytes, dtype=torch.uint8, device=self.device)
        on_host, events = [], []
        for _ in range(_TIMED_CALLS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            filler.zero_()
            start.record(stream)
            began = time.perf_counter()
            call()
            on_host.append(time.perf_counter() - began)
            end.record(stream)
            events.append((start, end))
        stream.synchronize()
        return max(
            min(on_host), statistics.median(float(start.elapsed_time(end)) for start, end in events) / 1e3
        )


def obstacle(device: torch.device) -> str | None:
    """Why our kernels cannot run there."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return "they need an NVIDIA GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    major, minor = torch.cuda.get_device_capability(device)
    return None if 10 * major + minor >= _LEAST_CAPABILITY else "they need compute capability 8.0"


@functools.cache
def _cuda_at(index: int) -> Platform | None:
    if obstacle(device := torch.device("cuda", index)):
        return None
    torch_library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
    return Cuda(device, ctypes.CDLL("libcuda.so.1"), torch_library)


def platform_for(device: torch.device) -> Platform | None:
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return None
    return _cuda_at(torch.cuda.current_device() if device.index is None else device.index)
