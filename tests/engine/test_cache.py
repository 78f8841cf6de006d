"""The plan cache."""

import gc
import itertools
import random
import string
import sys

import numpy as np
import opt_einsum
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import fasteinsum
from common import each, linux, python, slow
from fasteinsum import einsum
from helpers import MM, both_routes, close, f32, operands, rand, same, shapes_of, warm, whole

pytestmark = both_routes


def test_same_objects_with_new_contents_and_metadata():
    a, b = rand(4, 4), rand(4, 4)
    for change in [
        lambda: None,
        lambda: b.mul_(2),
        lambda: b.data.add_(1),  # invisible to the version counter
        lambda: b.numpy().__imul__(3),
        lambda: a.t_(),
        lambda: a.set_(rand(6, 4)),
        lambda: setattr(b, "data", rand(4, 7)),
    ]:
        change()
        close(einsum(MM, a, b), a @ b)


def test_same_numbers_split_differently_between_operands():
    for sa, sb in [((2, 2, 2), (2,)), ((2, 2), (2, 2)), ((2,), (2, 2, 2))]:
        a, b = rand(*sa), rand(*sb)
        close(einsum("...i,...i->...", a, b), (a * b).sum(-1))


def test_sublist_changed_in_place():
    x, out = rand(3, 3), [0]
    close(einsum(x, [0, 1], out), x.sum(1))
    out[0] = 1
    close(einsum(x, [0, 1], out), x.sum(0))


def test_thousands_of_short_lived_equations():
    x, v = whole(3, 3), whole(3)
    x.requires_grad_()
    early = einsum("ij,j->i", x, v)  # its backward has to outlive any eviction
    y = x.detach()
    want = [y @ v, v @ y]
    for n, (p, q) in enumerate(itertools.permutations(string.ascii_letters, 2)):
        assert torch.equal(einsum(f"{p}{q},{(q, p)[n % 2]}", y, v), want[n % 2])
    same(torch.autograd.grad(early.sum(), x)[0], v.expand(3, 3))


@each("eq", ["ij,ij->", MM, "ij,jk,kl->il"])
def test_repeated_calls_give_the_same_bits(eq):
    ops = [rand(*s, dtype=f32) for s in shapes_of(eq, dict(i=23, j=61, k=29, l=13))]
    first = einsum(eq, *ops)
    assert all(torch.equal(einsum(eq, *ops), first) for _ in range(30))


def test_random_state_is_untouched():
    eq = "ab,bc,cd,de,ef,fg,gh,ha->"
    ops = [rand(3, 3)] * 8
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]
    einsum(eq, *ops)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    np.testing.assert_equal(np.random.get_state()[1:3], before[2])


@each("grad", [False, True])
def test_no_tensor_is_kept_alive(grad):
    eq = "ij,jk,kl->il"
    gc.disable()
    try:
        ops = [t * 1 for t in operands(eq, grad=grad)]
        out = einsum(eq, *ops)
        refs = [StorageWeakRef(t.untyped_storage()) for t in [*ops, out]]
        if grad:
            out.sum().backward()
        del ops
        assert all(r.expired() for r in refs[:-1])
        del out
        assert refs[-1].expired()
    finally:
        gc.enable()


def test_statistics_work_like_functools():
    a, b = operands(MM)
    fasteinsum.cache_clear()
    for _ in range(3):
        einsum(MM, a, b)
    einsum(MM, b.T, a.T)
    hits, misses, maxsize, currsize = fasteinsum.cache_info()
    assert (hits, misses, currsize) == (2, 2, 2)
    fasteinsum.cache_clear()
    assert fasteinsum.cache_info() == (0, 0, maxsize, 0)


@slow
def test_cache_is_bounded():
    maxsize, x = fasteinsum.cache_info().maxsize, torch.ones(5000)
    for n in range(maxsize + 50):
        assert einsum("i,i", x[:n], x[:n]).item() == n
    assert fasteinsum.cache_info().currsize == maxsize


def test_neither_a_repeat_nor_a_new_size_of_two_operands_runs_python():
    three, (a, b) = operands("ij,jk,kl"), operands(MM)
    warm("ij,jk,kl", *three), warm(MM, a, b)
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        einsum("ij,jk,kl", *three), einsum(MM, a[:2], b)
    finally:
        sys.setprofile(None)
    assert set(called) == {"einsum", "is_dynamo_compiling"}


@slow
@linux
def test_cache_clear_returns_every_threads_scratch():
    """Scratch memory follows the size of L2, so that is given."""
    script = """
import torch, fasteinsum
def mebibytes():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmRSS")).split()[1]) >> 10
torch.set_num_threads(64)
engine = fasteinsum._extension.engine
engine.set_switches(aten_on_cpu=False, processor=engine.machine() | {"l2": 1 << 20})
w = torch.ones(512, 512, 64, dtype=torch.bfloat16)
before = mebibytes()
fasteinsum.einsum("ikd,jkd->ijd", w, w)
held = mebibytes()
fasteinsum.cache_clear()
print(held - before, mebibytes() - before)
"""
    held, left = map(int, python("-c", script, env={"FASTEINSUM_ENGINE": "native"}).stdout.split())
    assert held > 32 + 24 and left < 24  # the result has 32, and scratch memory has a bound


def test_cache_clear_empties_pythons_caches():
    x = torch.ones(9, 9)
    einsum("ij,jk,kl", x, x, x, memory_limit="1MB", optimize=opt_einsum.DynamicProgramming())
    fasteinsum.tensordot(x, x)
    modules = [module for name, module in sys.modules.items() if name.startswith("fasteinsum._")]
    caches = [f for module in modules for f in vars(module).values() if hasattr(f, "cache_parameters")]
    caches = [f for f in caches if f.cache_info().maxsize]  # the others hold no more than a few values
    assert sum(f.cache_info().currsize > 0 for f in caches) >= 4
    fasteinsum.cache_clear()
    assert not any(f.cache_info().currsize for f in caches)
