"""Calls on more threads than a test machine has."""

import pytest
import torch

import fasteinsum
from common import each, linux, on_engine, python
from fasteinsum import einsum
from helpers import MM, close, rand


@pytest.fixture(autouse=True)
def _native(switch):
    switch(aten_on_cpu=False)


@each("count", [3, 16, 37])
@each("m, k, n", [(301, 70, 523), (7, 600, 2000), (2000, 600, 9), (60, 40_000, 70), (3, 300_000, 2)])
def test_results_on_many_threads(m, k, n, count, threads):
    a, b, total = rand(m, k), rand(k, n), rand(m, n)
    want = a @ b
    threads(count)
    with on_engine():
        close(einsum(MM, a, b), want)
    close(einsum(MM, a, b, out=total.clone(), alpha=2, beta=-1), 2 * want - total)


@each("transposed", [False, True])
def test_a_plain_complex_product_is_right_whoever_runs_it(transposed):
    a, b, total = (rand(130, 130, dtype=torch.complex128) for _ in range(3))
    a = a.T if transposed else a
    close(einsum("ij,jk->ki", a, b), (a @ b).T)
    close(einsum(MM, a, b.conj()), a @ b.conj())
    close(einsum(MM, a, b, out=total.clone().T, alpha=2j, beta=0.5), 2j * a @ b + 0.5 * total.T)


def test_under_a_limit_fewer_threads_come_before_slices(threads):
    threads(128)
    planned = fasteinsum.plan(MM, (3072, 3072), (3072, 3072), memory_limit="8MiB")
    assert planned.peak_bytes <= 8 * 2**20 and "slices" not in str(planned)


PACKING_AND_PARTIAL_SUMS = """
import torch, fasteinsum
def firm_mib():
    kib = dict(line.split()[:2] for line in open("/proc/self/smaps_rollup"))
    return int(kib["Anonymous:"]) - int(kib["LazyFree:"]) >> 10
torch.set_num_threads(192)
torch.ones(1 << 24).sum()
square, (left, right) = torch.rand(3072, 3072), torch.rand(2, 200, 60_000)
before = firm_mib()
fasteinsum.einsum("ij,jk", square, square)
fasteinsum.einsum("ij,kj", left, right)
print(firm_mib() - before)
"""


@linux
def test_the_scratch_memory_of_different_calls_does_not_add_up():
    assert int(python("-c", PACKING_AND_PARTIAL_SUMS, env={"MALLOC_MMAP_THRESHOLD_": "131072"}).stdout) <= 64


RESULTS_AFTER_LARGE_SCRATCH = """
import torch, fasteinsum
torch.set_num_threads(64)
square, row = torch.rand(3072, 3072), torch.rand(1800)
def offered_mib():
    fasteinsum.einsum("i,j", row, row)
    return int(dict(line.split()[:2] for line in open("/proc/self/smaps_rollup"))["LazyFree:"]) >> 10
fasteinsum.einsum("ij,jk", square, square)
first, *_, last = (offered_mib() for _ in range(40))
print(first - last)
"""


@linux
def test_scratch_memory_that_is_no_longer_needed_makes_room_for_a_result():
    """A block that is offered to the system after each call takes twice as long to write."""
    assert int(python("-c", RESULTS_AFTER_LARGE_SCRATCH).stdout) >= 8
