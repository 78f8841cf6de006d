"""Stands in for CUDA's driver. It reads the launcher's parameters as the compiled kernel declares them,
and runs the kernel on the CPU, in Triton's interpreter, with every access and every hint checked."""

import contextlib
import ctypes
import importlib.util
import threading
import types
from ctypes import POINTER, c_int, c_int32, c_size_t, c_uint, c_void_p
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from fasteinsum._triton import cuda, kernels, recipes

CONTEXT, STREAM = 0xC0, 0x57


def interpreted_kernels():
    spec = importlib.util.spec_from_file_location("interpreted_kernels", kernels.__file__)
    with mock.patch("triton.jit", interpreter.InterpretedFunction):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


KERNELS = interpreted_kernels()


def check_hint(handle, name, values):
    """As Triton's axis analysis reads them: divisibility is that of the first in each contiguous group."""
    data = np.atleast_1d(handle.data).astype(np.int64)
    if name == "tt.constancy":
        assert (data.reshape(-1, values[0]) == data[:: values[0], None]).all(), "a false hint of constancy"
    elif name == "tt.contiguity":
        assert (np.diff(data.reshape(-1, values[0])) == 1).all(), "a false hint of contiguity"
        handle.promise[1] = values[0]
    elif name == "tt.divisibility":
        handle.promise = [values[0], 1, data]
        return handle.promise


@contextlib.contextmanager
def language_restored():
    """The interpreter rewrites the language as it goes, and the compiler needs it back."""
    owners = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base
    before = [dict(vars(owner)) for owner in owners]
    try:
        yield
    finally:
        for owner, names in zip(owners, before):
            for name, value in list(vars(owner).items()):
                if name not in names:
                    delattr(owner, name)
                elif value is not names[name]:
                    setattr(owner, name, names[name])


@contextlib.contextmanager
def checked(ranges):
    """Loads must stay within the first two ranges of addresses, and stores within the third."""
    builder, promises = interpreter.InterpreterBuilder, []
    load, store, dot = builder.create_masked_load, builder.create_masked_store, builder.create_dot

    def dot_as_the_hardware_does(self, a, b, total, precision, *rest):
        cut = lambda x: interpreter.TensorHandle((x.data.view("u4") >> 13 << 13).view("f4"), x.dtype)
        return dot(self, *(map(cut, (a, b)) if precision.name == "TF32" else (a, b)), total, precision, *rest)

    def check(pointers, mask, allowed):
        used = np.broadcast_to(pointers.data, np.broadcast_shapes(pointers.data.shape, mask.data.shape))[
            mask.data
        ]
        assert np.logical_or.reduce([(used >= r.start) & (used < r.stop) for r in allowed]).all(), (
            "out of bounds"
        )

    def checked_load(self, pointers, mask, *rest):
        return check(pointers, mask, ranges[:2]) or load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        return check(pointers, mask, ranges[2:]) or store(self, pointers, value, mask, *rest)

    with (
        language_restored(),
        mock.patch.object(builder, "create_masked_load", checked_load),
        mock.patch.object(builder, "create_masked_store", checked_store),
        mock.patch.object(builder, "create_dot", dot_as_the_hardware_does),
        mock.patch.object(
            interpreter.TensorHandle, "set_attr", lambda *hint: promises.append(check_hint(*hint))
        ),
        # The library's own kernels were made for the compiler.
        mock.patch.multiple(
            tl, **{name: interpreter.InterpretedFunction(getattr(tl, name).fn) for name in ("cdiv", "zeros")}
        ),
        mock.patch.object(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine)),
    ):
        yield
    for multiple, group, data in filter(None, promises):
        assert (data[::group] % multiple == 0).all(), "a false hint of alignment"


def interpret(part, addresses, numbers=None, grid=None):
    launch = part.launch
    spans = [launch.step.span(side) for side in (0, not launch.step.unary)] + [
        launch.step.span(2) * launch.grid[1]
    ]
    tensors, ranges = [], []
    for address, span, dtype in zip(addresses, spans, (part.reads, part.reads, part.writes)):
        assert address % 16 == 0
        ranges.append(range(address, address + span * dtype.itemsize))
        memory = (ctypes.c_char * len(ranges[-1])).from_address(address)
        tensors.append(torch.frombuffer(memory, dtype=torch.int64 if dtype.is_complex else dtype))
    with checked(ranges):
        getattr(KERNELS, launch.kernel)[grid or launch.grid[:2]](
            *tensors, *(numbers or launch.numbers), *part.constants()
        )


def nest(flat, like):
    return tuple(nest(flat, item) if isinstance(item, tuple) else next(flat) for item in like)


class Library:
    """The driver's functions, as C function pointers."""

    def __init__(self):
        self.thread, self.images, self.launches, self.errors = threading.local(), [], [], []
        self.streams_context, self.capture_mode = CONTEXT, 0
        self.parts = {}  # by cubin
        self.before_launch = lambda part, numbers: numbers
        out = POINTER(c_size_t)
        for name, arguments in dict(
            cuDeviceGet=[POINTER(c_int), c_int],
            cuDevicePrimaryCtxRetain=[out, c_int],
            cuDriverGetVersion=[POINTER(c_int)],
            cuCtxGetCurrent=[out],
            cuCtxPushCurrent_v2=[c_size_t],
            cuCtxPopCurrent_v2=[out],
            cuCtxGetDevice=[POINTER(c_int)],
            cuStreamGetCtx=[c_size_t, out],
            cuThreadExchangeStreamCaptureMode=[POINTER(c_int)],
            cuModuleLoadData=[out, c_size_t],
            cuModuleGetFunction=[out, c_size_t, ctypes.c_char_p],
            cuFuncSetAttribute=[c_size_t, c_int, c_int],
            cuLaunchKernel=[c_size_t, *[c_uint] * 7, c_size_t, POINTER(c_void_p), c_void_p],
            aoti_torch_get_current_cuda_stream=[c_int32, out],
        ).items():
            function = ctypes.CFUNCTYPE(c_int, *arguments)(self.guarded(getattr(self, "_" + name)))
            # As in a real library, a caller gets no help with the arguments' types.
            setattr(self, name, ctypes.cast(function, ctypes.CFUNCTYPE(c_int)))

    def guarded(self, function):
        def call(*arguments):
            try:
                function(*arguments)
            except BaseException as error:
                self.errors.append(error)
                return 1
            return 0

        return call

    @property
    def contexts(self):
        return vars(self.thread).setdefault("contexts", [])

    def _cuDeviceGet(self, handle, index):
        handle[0] = index

    def _cuDevicePrimaryCtxRetain(self, context, handle):
        context[0] = CONTEXT

    def _cuDriverGetVersion(self, version):
        version[0] = 13000

    def _cuCtxGetCurrent(self, context):
        context[0] = self.contexts[-1] if self.contexts else 0

    def _cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent_v2(self, context):
        context[0] = self.contexts.pop()

    def _cuCtxGetDevice(self, device):
        device[0] = 0

    def _cuStreamGetCtx(self, stream, context):
        context[0] = self.streams_context

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.capture_mode = self.capture_mode, mode[0]

    def _aoti_torch_get_current_cuda_stream(self, index, stream):
        stream[0] = STREAM

    def _cuModuleLoadData(self, module, image):
        assert self.contexts == [CONTEXT]
        self.images.append(
            next(
                cubin
                for cubin in self.parts
                if ctypes.string_at(image, 64) == cubin[:64] and ctypes.string_at(image, len(cubin)) == cubin
            )
        )
        module[0] = len(self.images)

    def _cuModuleGetFunction(self, function, module, name):
        assert name.decode() in ("tiles", "stream")
        function[0] = module

    def _cuFuncSetAttribute(self, function, attribute, value):
        assert (attribute, value) == (8, self.parts[self.images[function - 1]][0].metadata.shared)

    def _cuLaunchKernel(self, function, x, y, z, threads, one, another, shared, stream, parameters, extra):
        kernel, parts = self.parts[self.images[function - 1]]
        assert self.contexts == [CONTEXT] and (z, one, another, stream, extra) == (1, 1, 1, STREAM, None)
        assert f".reqntid {threads}" in kernel.asm["ptx"] and shared == kernel.metadata.shared
        sizes = {32: ctypes.c_int32, 64: ctypes.c_int64}
        values = [
            sizes[bits].from_address(parameters[n]).value
            for n, bits in enumerate(recipes.parameter_bits(kernel))
        ]
        # One kernel serves steps of many sizes.
        part = next(p for p in parts if nest(iter(values[3:]), p.launch.numbers) == p.launch.numbers)
        flat = iter(values[3:])
        numbers = nest(flat, part.launch.numbers)
        assert not any(flat), "scratch pointers are null"
        self.launches.append(part.launch)
        interpret(part, values[:3], self.before_launch(part, numbers), (x, y))


def install(monkeypatch):
    """Returns a platform whose clock says that each of our launches takes `ours`, and ATen 1."""
    library, compile_part = Library(), recipes.Part.compile

    def compile_and_note(part, capability):
        kernel = compile_part(part, capability)
        library.parts.setdefault(kernel.asm["cubin"], (kernel, []))[1].append(part)
        return kernel

    def seconds(call):
        assert library.capture_mode == 2, "waiting would break another thread's capture"
        before = len(library.launches)
        call()
        return platform.ours if len(library.launches) > before else 1.0

    properties = types.SimpleNamespace(name="stand-in", major=9, minor=0)
    with mock.patch("torch.cuda.get_device_properties", lambda device: properties):
        platform = cuda.Cuda(torch.device("cuda", 0), library, library)
    vars(platform).update(
        library=library,
        ours=0.5,
        seconds=seconds,
        is_capturing=lambda: False,
        may_be_timed=lambda: True,
        free_bytes=lambda: 1 << 30,
    )
    monkeypatch.setattr(recipes.Part, "compile", compile_and_note)
    monkeypatch.setattr(cuda, "platform_for", lambda device: platform)
    return platform
