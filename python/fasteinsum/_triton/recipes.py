"""Compiles a launch, and describes it for csrc/torch/devices/triton.h."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from .launches import RESULT, SIDES, Launch

_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.complex64: "*i64",
}


class Driver(NamedTuple):
    """The device's primary context, and the addresses of the functions that a launch calls."""

    context: int
    get_context: int
    push_context: int
    pop_context: int
    get_device: int
    get_stream: int
    get_streams_context: int
    launch: int


class KernelCall(NamedTuple):
    function: int
    programs: int
    pieces: int
    threads: int
    shared_bytes: int
    numbers: list[int]
    null_pointers: int  # for scratch memory that Triton offers every kernel, and ours do not use


class Recipe(NamedTuple):
    name: str
    driver: Driver
    calls: list[KernelCall]  # a second one adds the pieces of a cut sum
    partial_bytes: int


class Platform(Protocol):
    """A device, as far as the tuner needs one."""

    identity: str
    capability: int
    driver: Driver

    def load(self, kernel: Any) -> int: ...
    def is_capturing(self) -> bool: ...
    def may_be_timed(self) -> bool: ...
    def beside_captures(self) -> AbstractContextManager[None]: ...
    def free_bytes(self) -> int: ...
    def seconds(self, call: Any) -> float: ...


class Part(NamedTuple):
    """One kernel of a launch, with the dtypes that it reads and writes."""

    launch: Launch
    reads: torch.dtype
    writes: torch.dtype

    def constants(self) -> tuple[Any, ...]:
        import triton.language as tl

        launch, step = self.launch, self.launch.step
        layouts = [launch.layout(side) for side in SIDES]
        widths = [max([x.width for x in layouts if x.axis == axis], default=1) for axis in range(3)]
        # A tuple's items must be constants themselves, or the interpreter passes and the compiler fails.
        left, right, result, masks, block, conjugated = (
            tuple(map(tl.constexpr, items)) for items in (*layouts, widths, launch.block, step.conjugated)
        )
        types = (
            tl.int64 if launch.is_wide else tl.int32,
            tl.float64 if step.dtype == torch.float64 else tl.float32,
        )
        own = (launch.variant,) if launch.kernel == "tiles" else (step.unary, bool(step.summed))
        return left, right, result, masks, block, *types, step.dtype.is_complex, conjugated, *own

    def compile(self, capability: int) -> Any:
        """With a signature of our own, so that Triton makes no constants of sizes. This needs no GPU."""
        import triton
        from triton.backends.compiler import GPUTarget

        from . import kernels

        def types(value: Any) -> Any:
            return (
                tuple(map(types, value)) if isinstance(value, tuple) else "i64" if launch.is_wide else "i32"
            )

        launch, constants = self.launch, self.constants()
        kernel = getattr(kernels, launch.kernel)
        pointers = [_POINTERS[dtype] for dtype in (self.reads, self.reads, self.writes)]
        signature = [*pointers, *types(launch.numbers), *["constexpr"] * len(constants)]
        source = triton.compiler.ASTSource(
            kernel,
            dict(zip(kernel.arg_names, signature, strict=True)),
            dict(zip(kernel.arg_names[-len(constants) :], constants, strict=True)),
            {(side,): [["tt.divisibility", 16]] for side in SIDES},
        )
        options = {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": True}
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.store_binary_only = False  # parameter_bits reads the PTX
            return triton.compile(source, GPUTarget("cuda", capability, 32), options)

    def call(self, platform: Platform) -> KernelCall:
        kernel, numbers = self.compile(platform.capability), list(_flat(self.launch.numbers))
        # How many pointers follow ours depends on Triton's version, so the compiled code is asked.
        bits, ours = parameter_bits(kernel), [64] * 3 + [64 if self.launch.is_wide else 32] * len(numbers)
        scratch = [getattr(kernel.metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile")]
        if bits != ours + [64] * (len(bits) - len(ours)) or any(scratch):
            raise RuntimeError("this version of Triton calls its kernels in a way that we do not know")
        threads, nulls = 32 * kernel.metadata.num_warps, len(bits) - len(ours)
        return KernelCall(
            platform.load(kernel), *self.launch.grid[:2], threads, kernel.metadata.shared, numbers, nulls
        )


def _flat(values: tuple[Any, ...]) -> Iterator[int]:
    for value in values:
        yield from _flat(value) if isinstance(value, tuple) else [value]


def parameter_bits(kernel: Any) -> list[int]:
    declaration = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    return [int(bits) for bits in re.findall(r"\.param \.[bus](\d+)", declaration)]


def parts_of(launch: Launch) -> list[Part]:
    dtype = launch.step.dtype
    if launch.grid[1] == 1:
        return [Part(launch, dtype, dtype)]
    wide = torch.promote_types(dtype, torch.float32)
    return [Part(launch, dtype, wide), Part(launch.total(), wide, dtype)]


def recipe_for(launch: Launch, platform: Platform) -> Recipe:
    parts = parts_of(launch)
    partials = launch.grid[1] * launch.step.span(RESULT) * parts[0].writes.itemsize if len(parts) > 1 else 0
    return Recipe(launch.name, platform.driver, [part.call(platform) for part in parts], partials)
