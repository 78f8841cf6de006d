"""The patch must not change what a program can do while a product runs, or who else may run it."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

import fasteinsum
from common import calls_so_far, each, falls_back, linux, on_engine, python, slow
from fasteinsum._extension import engine
from helpers import MM, same, whole

CALLS = {
    "mm": lambda a: a @ a,
    "matmul": lambda a: a.view(2, -1, len(a)) @ a.expand(2, -1, -1).clone(),
    "tensordot": lambda a: torch.tensordot(a, a, 1),
    "einsum": lambda a: torch.einsum(MM, a, a),
    "einsum under vmap": lambda a: torch.vmap(lambda row: torch.einsum("j,jk->k", row, a))(a),
    "einsum in backward": lambda a: torch.einsum("ij,jk,kl->il", a.requires_grad_(), a, a).backward(
        a.detach()
    ),
    "bilinear": lambda a: torch.bilinear(a, a[:, :8], a.expand(8, -1, -1).permute(1, 2, 0)[:300], None),
}


@pytest.fixture
def every_product(switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)


@pytest.fixture
def alarm():
    """Calls the handler every millisecond, wherever Python lets it."""

    def start(handler):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)

    before = signal.getsignal(signal.SIGALRM)
    yield start
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


@linux
def test_no_handler_sees_an_update_half_done(alarm, every_product):
    a, target, seen = torch.ones(2500, 2500), torch.zeros(2500, 2500), set()
    corners = target.numpy()[::2499, ::2499]
    alarm(lambda *_: seen.add(corners.max() - corners.min()))
    with fasteinsum.patch(matmul=True), on_engine(4):
        for _ in range(4):
            target.addmm_(a, a)
    assert seen == {0}


@slow
@linux
@each("name", CALLS)
def test_no_handler_runs_within_a_patched_call(name, alarm, every_product):
    a, done, seen = torch.ones(2000, 2000), engine.Progress(), set()
    repeats = 8  # since our own functions poll only ten times a second
    with fasteinsum.patch(matmul=True):
        CALLS[name](a)  # planning may run Python, and so a handler
        engine.count_progress_in(done)
        try:
            alarm(lambda *_: seen.add(done.cycles))
            with on_engine(repeats):
                for _ in range(repeats):
                    CALLS[name](a)
        finally:
            engine.count_progress_in(None)
    # Python runs between the calls, and between forward and backward.
    points_in_a_call = {cycles % (done.cycles // repeats) for cycles in seen}
    assert len(points_in_a_call) <= (2 if "backward" in name else 1)


@linux
@each("name", ["bilinear", "chain under vmap"])
def test_a_handler_has_autograd_while_python_plans(name, alarm, every_product):
    leaf, seen = torch.ones(3, requires_grad=True), set()
    calls = {
        "bilinear": lambda a: torch.bilinear(a, a, a.expand(3, -1, -1), None),
        "chain under vmap": lambda a: torch.vmap(lambda x: torch.einsum("ab,bc,cd", x, x, x))(a[None]),
    }
    with fasteinsum.patch(matmul=True):
        alarm(lambda *_: seen.add(((leaf * 2).requires_grad, torch.ones(3).add_(1)._version)))
        for size in range(20, 80):
            fasteinsum.cache_clear()
            with on_engine():
                calls[name](torch.ones(size, size))
    assert seen == {(True, 1)}


@linux
def test_a_handler_within_our_operator_has_autograd(alarm):
    a, leaf, seen = torch.ones(3000, 3000), torch.ones(3, requires_grad=True), set()
    alarm(lambda *_: seen.add(((leaf * 2).requires_grad, torch.ones(3).add_(1)._version)))
    for _ in range(3):
        torch.ops.fasteinsum.einsum(MM, [a, a])
    assert seen == {(True, 1)}


EXTENSION = """
#include <pthread.h>
int aoti_torch_mm_out(void*, void*, void*), torch_parallel_for(long, long, long, void*, void*);
static void body(long i, long end, void** t) { for (; i < end; ++i) aoti_torch_mm_out(t + 2 + i, t, t + 1); }
int in_pool(void** t) { return torch_parallel_for(0, 2, 1, body, t); }
static void* both(void* t) { body(0, 2, t); return 0; }
int in_thread(void** t) { pthread_t id; pthread_create(&id, 0, both, t); return pthread_join(id, 0); }
"""


@slow
@linux
@pytest.mark.skipif(not shutil.which("cc"), reason="compiles an extension")
@each("setting", ["patch(matmul=True)", "patch(matmul=True, memory_limit=1 << 16)", "profile().__enter__()"])
def test_an_extension_that_keeps_the_gil_can_multiply_in_other_threads(setting, tmp_path):
    torchs = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    command = ["cc", "-shared", "-fPIC", "-o", tmp_path / "x.so", "-Wl,--no-as-needed", torchs, "-xc", "-"]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    script = f"""
import ctypes, faulthandler, torch, fasteinsum
faulthandler.dump_traceback_later(30, exit=True)
torch.set_num_threads(2)
fasteinsum._extension.engine.set_switches(False, takes_every_matmul=True)
fasteinsum.patch(matmul=True), fasteinsum.{setting}
for function in "in_pool", "in_thread":
    fasteinsum.cache_clear()
    tensors = torch.ones(64, 1024), torch.ones(1024, 1024), torch.empty(64, 1024), torch.empty(64, 1024)
    views = [x[0] for x in tensors]  # so that torch itself needs no GIL to count references
    getattr(ctypes.PyDLL("{tmp_path}/x.so"), function)((ctypes.c_void_p * 4)(*(x._cdata for x in tensors)))
    assert tensors[3].eq(1024).all() and (any(fasteinsum.cache_info()[:2]) or "limit" in {setting!r})
"""
    python("-c", script)


RIVALLED = [
    ("mm", lambda a: a @ a),
    ("mm", lambda a: torch.tensordot(a, a, 1)),
    ("mm.out", lambda a: torch.mm(a, a, out=torch.empty_like(a))),
    ("addmm", lambda a: torch.nn.functional.linear(a, a, a[0])),
    ("addmv_", lambda a: a @ a[0]),
    ("bmm", lambda a: a.view(2, 8, 16) @ a.view(2, 16, 8)),
    ("bmm", lambda a: torch.einsum(MM, a, a)),
    ("bmm", lambda a: torch.ops.aten.einsum(MM, [a, a])),
    ("einsum", lambda a: torch.einsum(MM, a, a)),
    ("mul.Tensor", lambda a: torch.einsum("ij,ij->ij", a, a)),
    ("sum.dim_IntList", lambda a: torch.einsum("ij->i", a)),
    ("matmul", lambda a: a.view(2, 8, 16) @ a.view(2, 16, 8)),
    ("tensordot", lambda a: torch.tensordot(a, a, 1)),
    ("_trilinear", lambda a: torch.bilinear(a, a, a.expand(3, -1, -1), None)),
]


class Reached(Exception):
    pass


def reached(*args, **keywords):
    raise Reached


@falls_back
@each("operator, call", RIVALLED, ids=[name for name, _ in RIVALLED])
@each("mode", [torch.enable_grad, torch.inference_mode])
def test_another_librarys_kernel_runs_while_it_is_registered(operator, call, mode, every_product):
    with mode():
        a = whole(16, 16)
        want = call(a)
        with fasteinsum.patch(matmul=True):
            with on_engine():
                call(a)
            with torch.library._scoped_library("aten", "IMPL") as library:
                library.impl(operator, reached, "CPU")
                before = calls_so_far()
                with pytest.raises(Reached):
                    call(a)
                assert calls_so_far() == before
            with on_engine():
                same(call(a), want)


@each(
    "operator, dtype",
    [
        ("mkldnn_convolution", torch.float32),
        ("_slow_conv2d_forward", torch.float64),
        ("bmm", torch.float32),
        ("_safe_softmax", torch.float32),
    ],
)
@pytest.mark.filterwarnings("ignore:.*verriding a previously registered kernel")
def test_a_kernel_within_a_layer_runs_too(operator, dtype, switch):
    def kernel(*_, **__):
        raise LookupError("the other library's")

    switch(aten_on_cpu=False, takes_every_matmul=True)
    image, heads = torch.ones(2, 16, 32, 32, dtype=dtype), torch.ones(2, 2, 2, 64, 8)
    with fasteinsum.patch(matmul=True), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(operator, kernel, "CPU")
        with pytest.raises(LookupError):
            if "conv" in operator:
                torch.conv2d(image, torch.ones(16, 16, 3, 3, dtype=dtype))
            else:
                torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)


@slow
def test_a_kernel_from_before_the_patch_runs_too():
    script = """
import torch, fasteinsum
library, a = torch.library.Library("aten", "IMPL"), torch.ones(2, 64, 64)
library.impl("matmul", lambda a, b: a + 1, "CompositeImplicitAutograd")
library.impl("mm", lambda a, b: a + 2, "CPU")
library.impl("bmm", lambda a, b: a + 3, "BackendSelect")
library.impl("tensordot", lambda a, b, *axes: a + 4, "CompositeImplicitAutograd")
with fasteinsum.patch(matmul=True):
    assert (a @ a).eq(2).all() and a[0, :4].mm(a[0]).eq(3).all() and a.bmm(a).eq(4).all()
    assert torch.tensordot(a, a[0], 1).eq(5).all()
library._destroy()
with fasteinsum.patch(), fasteinsum.profile() as calls:
    torch.tensordot(a, a[0], 1)
assert len(calls.records) == 1
"""
    python("-c", script)


@slow
@linux
def test_threads_keep_to_a_cpuset():
    script = """
import os
count = len(os.sched_getaffinity(0))
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import torch, fasteinsum
torch.set_num_threads(count)  # as a torch without MKL does by itself
a = torch.ones(500, 500)
before = len(os.listdir("/proc/self/task"))
assert fasteinsum.einsum("ij,jk", a, a)[0, 0] == 500 and len(os.listdir("/proc/self/task")) == before
"""
    python("-c", script)
