"""Without any limit, a patched call needs at most 64 MiB more than the original."""

import numpy as np
import pytest
import torch

import fasteinsum
from common import each, linux, on_engine, python, slow
from helpers import close, grads, numpy_oracle, oracle, rand

EXTRA = """
import re, sys, numpy as np, fasteinsum
from numpy.lib.stride_tricks import sliding_window_view as windows
def mebibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
make = eval("lambda n: " + sys.argv[1])
fasteinsum.patch(numpy=True)
for n in 100, int(sys.argv[2]):  # the first loads the code
    equation, *operands = make(n)
    open("/proc/self/clear_refs", "w").write("5")
    before = mebibytes("VmRSS")
    result = np.einsum(equation, *operands)
print(mebibytes("VmHWM") - before - result.nbytes / 2**20, result.flat[0], fasteinsum.cache_info().misses)
"""

# Each with the size of its long axis, and the factor by which a result exceeds that.
WHERE_NUMPY_NEEDS_NONE = {
    "an outer product that is summed": ('("ni,nj,nk->ijk", *[np.ones((n, 30))] * 3)', 30_000, 1),
    "windows to convert": ('("nk,k->k", windows(np.ones(n + 399, "u2"), 400), np.ones(400))', 100_000, 1),
    "a product of windows": ('("nj,nj,nj->j", *[windows(np.ones(n + 499), 500)] * 3)', 50_000, 1),
    "a mask": ('("nj,nj->", np.ones((n, 512), "f8"), np.ones((n, 512), bool))', 25_000, 512),
    "a broadcast": ('("nj,nj->j", np.broadcast_to(np.int8(1), (n, 256)), np.ones((n, 256)))', 50_000, 1),
}


@slow
@linux
@each("growth", [1, 10])
@each("case", WHERE_NUMPY_NEEDS_NONE)
def test_peak_memory_stays_flat(case, growth):
    call, size, factor = WHERE_NUMPY_NEEDS_NONE[case]
    extra, first, plans = map(float, python("-c", EXTRA, call, size * growth).stdout.split())
    assert extra <= 64 and first == size * growth * factor and plans >= 2


def test_slices_that_repeat_no_work_are_taken_and_printed():
    planned = fasteinsum.plan("ni,nj,nk->ijk", *[(2_000_000, 30)] * 3)
    assert planned.peak_bytes < 64 << 20 and "slices" in str(planned)
    assert planned.flops < 1.1 * 2 * 2_000_000 * 30**3


def test_a_patched_call_gives_up_work_to_save_memory():
    """Any pair of these makes 128 MiB, and NumPy's own loop needs none."""
    x, y = np.random.default_rng(0).normal(size=(2, 256, 256))
    with fasteinsum.patch(numpy=True), on_engine():
        got = np.einsum("ij,jk,kl,li,ik,jl->", x, y, x, y, x[:1], y[:, :1])
    want = numpy_oracle("ij,jk,kl,li,k,j->", x, y, x, y, x[0], y[:, 0], optimize=True)
    np.testing.assert_allclose(got, want, rtol=1e-9)


def test_the_patch_caps_every_call():
    ops = [rand(2, 300, 4, grad=True) for _ in range(3)]
    equation = "bid,bjd,bje,bij->bie"
    ops.append(rand(2, 300, 300))
    want = oracle(equation, *ops)
    with fasteinsum.patch(numpy=True, memory_limit="1GiB"), fasteinsum.patch(memory_limit="600KiB"):
        got = torch.einsum(equation, *ops)
        of_arrays = np.einsum(equation, *[x.detach().numpy() for x in ops])
    assert "SlicedEinsum" in got.grad_fn.name()
    close((got, torch.from_numpy(of_arrays), grads(got, ops)), (want, want, grads(want, ops)))
    with fasteinsum.patch():
        assert "SlicedEinsum" not in torch.einsum(equation, *ops).grad_fn.name()


def test_a_cap_that_cannot_be_met_is_refused():
    with fasteinsum.patch(numpy=True, memory_limit=0), pytest.raises(ValueError, match="cannot be met"):
        np.einsum("ij,jk,kl->il", *np.ones((3, 9, 9)))


@slow
@linux
def test_a_loop_whose_shapes_change_holds_little_more_than_torchs():
    script = """
import random, re, torch, fasteinsum
torch.set_num_threads(1)
def resident_after(steps):
    rng = random.Random(1)
    for _ in range(steps):
        x = torch.ones([rng.randint(1, most) for most in (40, 150, 8, 32)], requires_grad=True)
        torch.einsum("bnhd,bmhd,bmhe->bnhe", x, x, x).sum().backward()
        torch.einsum("bnhd,bmhd->bhnm", x, x).sum().backward()
    return int(re.search(r"VmRSS:.*?([0-9]+)", open("/proc/self/status").read())[1]) // 1024
theirs = resident_after(300)
fasteinsum.patch()
print(resident_after(2000) - theirs)
"""
    assert int(python("-c", script).stdout) <= 256 + 64


HELD = """
import sys, threading, numpy, torch, fasteinsum
if sys.argv[1] == "patched":
    fasteinsum.patch(numpy=True, matmul=True)
{}
kib = dict(line.split()[:2] for line in list(open("/proc/self/smaps_rollup"))[1:])
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
print(int(kib["Anonymous:"]) - int(kib["LazyFree:"]) >> 10, peak >> 10, sum(fasteinsum.cache_info()[:2]))
"""
PROGRAMS = {
    "freed results": """
results = [torch.einsum("ij,jk->ik", torch.ones(7000, 16), torch.ones(16, 1024)) for _ in range(9)]
del results
""",
    "freed arrays": """
results = [numpy.einsum("ij,jk->ik", numpy.ones((800, 4)), numpy.ones((4, 1024))) for _ in range(40)]
del results
""",
    "results in larger blocks": """
kept, row = [], numpy.ones(1024, "f")
for _ in range(50):
    numpy.einsum("i,j", numpy.ones(11000, "f"), row)
    kept.append(numpy.einsum("i,j", numpy.ones(9000, "f"), row))
""",
    "a long addend": """
fasteinsum._extension.engine.set_switches(False, takes_every_matmul=True)
torch.addmv(torch.ones(40_000_000), torch.ones(40_000_000, 2), torch.ones(2))
""",
    "threads": """
x, w, done = torch.ones(1500, 1200), torch.ones(1200, 1200), threading.Barrier(25)
def work():
    with turn:
        torch.einsum("ij,jk,kl->il", x, w, w[:, :1100])
    done.wait(), threading.Event().wait()
turn = threading.Lock()
for _ in range(24):
    threading.Thread(target=work, daemon=True).start()
done.wait()
""",
}


@slow
@linux
@each("name", PROGRAMS)
def test_the_patch_holds_at_most_64_mib_that_the_system_cannot_take_back(name):
    plain, patched = (
        list(map(int, python("-c", HELD.format(PROGRAMS[name]), way).stdout.split()))
        for way in ("plain", "patched")
    )
    assert patched[2] > 0 and patched[0] <= plain[0] + 64
    assert "freed" in name or patched[1] <= plain[1] + 64
