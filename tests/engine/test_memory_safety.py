"""Tensors on which a kernel that trusts its pointers would crash."""

import ctypes
import itertools
import math
import mmap

import pytest
import torch

from common import each, falls_back, linux
from fasteinsum import einsum
from helpers import (
    MM,
    bf16,
    both_routes,
    by_numpy,
    c64,
    f32,
    f64,
    in_child,
    operands,
    oracle,
    same,
    shapes_of,
    warm,
    whole,
)

pytestmark = both_routes


@linux
@each("eq", [MM, "ij,ij->ij", "ij->i"])
@falls_back
def test_zero_tensor_has_no_data(eq):
    """Autograd makes these: plain type, CPU, elements, and a null data pointer."""

    def body():
        ops = operands(eq, f32)
        warm(eq, *ops)
        got = einsum(eq, torch._efficientzerotensor(ops[0].shape), *ops[1:])
        same(got.clone(), torch.zeros_like(oracle(eq, *ops)))

    in_child(body)


@linux
@each("nbytes", [0, 8])
def test_shrunken_storage_raises(nbytes):
    """FSDP frees parameters this way and leaves their shape as it was."""

    def body():
        a, b = operands(MM)
        warm(MM, a, b)
        a.untyped_storage().resize_(nbytes)
        with pytest.raises(RuntimeError):
            einsum(MM, a, b)

    in_child(body)


@linux
@each("dtype", [bf16, f32, f64, c64], ids=str)
def test_no_read_outside_and_no_write_inside_operands(dtype):
    """Operands sit in read-only pages and touch an unreadable one."""

    def body():
        protect = ctypes.CDLL(None).mprotect
        protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        page, room = mmap.PAGESIZE, 1 << 16
        pools = []
        for _ in range(2):
            raw = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=dtype)
            pool = raw[page // dtype.itemsize : (page + room) // dtype.itemsize]
            pool.copy_(whole(len(pool), dtype=dtype))
            assert protect(raw.data_ptr(), room + 2 * page, 0) == 0
            assert protect(pool.data_ptr(), room, mmap.PROT_READ) == 0
            pools.append(pool)
        products = itertools.product(
            [MM, "ij,kj->ik", "ji,jk->ik", "ij,j->i", "ji,j->i", "ij,ij->i", "i,j->ij", "ij->j"],
            [(1, 1, 1), (3, 5, 7), (7, 3, 17), (17, 33, 9), (35, 19, 67)],
        )
        # Short axes are read through windows, which reach past the elements that they need.
        short = itertools.product(
            ["ij,ij->i", "ijk,ik->ij", "ijk,ikj->ijk", "ijk,ijk->ik", "ij->i"],
            [(i, j, j) for i in (50, 401, 512) for j in (2, 3, 4)],
        )
        for (eq, sizes), at_end in itertools.product([*products, *short], (False, True)):
            ops = [
                (p[-math.prod(s) :] if at_end else p[: math.prod(s)]).view(s)
                for p, s in zip(pools, shapes_of(eq, dict(zip("ijk", sizes))))
            ]
            same(einsum(eq, *ops), by_numpy(eq, *ops).to(dtype))

    in_child(body)


@linux
def test_offsets_beyond_32_bits():
    def body():
        step, no_reserve = (1 << 31) + 5, 0x4000
        try:  # address space only: two pages get touched
            region = mmap.mmap(-1, 4 * (step + 8), mmap.MAP_PRIVATE | mmap.MAP_ANON | no_reserve)
        except OSError:
            raise AssertionError("this test needs 8 GiB of address space") from None
        a = torch.frombuffer(region, dtype=f32).as_strided((2, 3), (step, 1))
        a.copy_(torch.arange(1.0, 7).view(2, 3))
        for eq, b in [(MM, whole(3, 4)), ("ji,jk->ik", whole(2, 4)), ("ij,ij->ij", whole(2, 3))]:
            same(einsum(eq, a, b), by_numpy(eq, a, b).float())

    in_child(body)
