"""memory_limit=."""

import re

import pytest
import torch

from common import each, linux, python, slow
from fasteinsum import EinsumError, einsum
from fasteinsum._core.units import parse_bytes
from helpers import NAN, both_routes, by_numpy, close, f16, grads, oracle, rand, same, shapes_of, whole

pytestmark = both_routes

CHAIN = "bid,bjd,bje->bie"


def least_limit(eq, *ops, **options):
    with pytest.raises(EinsumError, match="cannot be met") as caught:
        einsum(eq, *ops, memory_limit=0, **options)
    return int(re.search(r"would do is (\d+) bytes", str(caught.value))[1])


@each("eq", [CHAIN, "bid,bjd,bje,bie->", "bii,bjd,bje->ie", "...id,...jd,je->...ie"])
def test_slices_give_the_same_values_and_gradients(eq, device):
    shapes = shapes_of(eq.replace("...", "b"), dict(b=3, i=101, j=77, d=5, e=6))
    ops = [whole(*shape, top=1).to(device).requires_grad_() for shape in shapes]
    got = einsum(eq, *ops, optimize=False, memory_limit="40KiB")
    assert "SlicedEinsum" in got.grad_fn.name()
    want = oracle(eq, *ops)
    same(got, want)
    close(grads(got, ops), grads(want, ops), rtol=1e-4, atol=1e-2)


def test_second_derivatives():
    ops = [rand(2, 12, 2, grad=True) for _ in range(3)]
    call = lambda *xs: einsum(CHAIN, *xs, optimize=False, memory_limit=4000)
    assert "SlicedEinsum" in call(*ops).grad_fn.name()
    assert torch.autograd.gradgradcheck(call, ops, fast_mode=True)


def test_a_refusal_names_the_least_that_would_do():
    ops = [whole(2, 9, 3, dtype=f16) for _ in range(3)]
    least = least_limit(CHAIN, *ops)
    same(einsum(CHAIN, *ops, memory_limit=least), by_numpy(CHAIN, *ops).half())
    with pytest.raises(EinsumError, match=f"is {least} bytes"):
        einsum(CHAIN, *ops, memory_limit=least - 1)


def test_with_out_and_autocast():
    ops = [whole(3, 90, 4, top=1) for _ in range(3)]
    want, options = by_numpy(CHAIN, *ops).float(), dict(optimize=False, memory_limit="20KiB")
    with torch.autocast("cpu"):
        same(einsum(CHAIN, *ops, **options), want.bfloat16())
    for out in (torch.empty(4, 90, 3).permute(2, 1, 0), ops[1]):
        same(einsum(CHAIN, *ops, out=out, **options), want)


PEAK = """
import sys, torch, fasteinsum
def mebibytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) / 1024
def run(ops):
    out = fasteinsum.einsum("bid,bjd,bje->bie", *ops, optimize=False, memory_limit="64MiB")
    return [out, *(torch.autograd.grad(out, ops, ops[0].detach()) if out.requires_grad else ())]
make = lambda n: [torch.ones(16, n, 40, requires_grad=sys.argv[1] == "True") for _ in range(3)]
run(make(100))  # loads the code
ops = make(4096)
open("/proc/self/clear_refs", "w").write("5")
before = mebibytes("VmRSS:")
results = run(ops)
print(mebibytes("VmHWM:") - before - sum(t.nbytes for t in results) / 2**20)
assert results[0].eq(4096 * 40).all()
"""


@slow
@linux
@each("backward", [False, True])
def test_peak_memory_of_the_process(backward, route):
    assert float(python("-c", PEAK, backward, env={"FASTEINSUM_ENGINE": route}).stdout) <= 64


def test_amounts_as_people_write_them():
    texts = ["256MiB", " 256 mib\n", "1.5 GB", "64k", "1_000", 1e6, "2e3"]
    assert list(map(parse_bytes, texts)) == [2**28, 2**28, 1_500_000_000, 64_000, 1000, 10**6, 2000]
    for bad in ["", "lots", "-1", "1,5GB", "5 MiBs", -1, NAN, "1e999"]:
        with pytest.raises(EinsumError, match="no amount of memory"):
            parse_bytes(bad)
