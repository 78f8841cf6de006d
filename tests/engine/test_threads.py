"""Threads, forks and pickles."""

import copy
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from common import each, linux, python, slow
from fasteinsum import einsum
from helpers import MM, bf16, both_routes, by_numpy, close, f32, operands, oracle, whole

pytestmark = both_routes


def test_threads_with_different_thread_local_state():
    eq = "bij,jk,kl->bli"
    jobs = []
    for _ in range(4):
        cases = [[whole(2, i, 5, top=1), whole(5, 6, top=1), whole(6, 7, top=1)] for i in range(2, 42)]
        jobs.append([(ops, by_numpy(eq, *ops)) for ops in cases])
    start = threading.Barrier(4)

    def work(n):
        state = [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
        for ops, _ in jobs[n]:
            ops[0].requires_grad_()
        start.wait(10)
        with state[n]():
            for ops, want in jobs[n]:
                got = einsum(eq, *ops)
                assert torch.equal(got.double(), want)
                assert got.dtype == (bf16 if n == 3 else f32)
                assert (got.requires_grad, got.is_inference()) == (n in (0, 3), n == 2)
                if n == 0:
                    want = (ops[1] @ ops[2]).sum(1).expand_as(ops[0])
                    assert torch.equal(torch.autograd.grad(got.sum(), ops[0])[0], want)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_threads_sharing_one_plan():
    """Fails if scratch memory belongs to the plan and the GIL is released."""
    eq = "ilj,kj,km->mil"
    jobs = [[whole(33, 5, 65), whole(47, 65), whole(47, 35)] for _ in range(4)]
    jobs = [(ops, oracle(eq, *ops)) for ops in jobs]
    with ThreadPoolExecutor(4) as pool:
        run = lambda job: all(torch.equal(einsum(eq, *job[0]), job[1]) for _ in range(100))
        assert all(pool.map(run, jobs))


class Products(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, n):
        return einsum(MM, torch.ones(70, 70 - n), torch.ones(70 - n, 70)).mean().item()


@linux
def test_forked_dataloader_workers():
    assert Products()[0] == 70  # the parent has started its threads, if it has any
    loader = torch.utils.data.DataLoader(
        Products(), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=30
    )
    assert list(loader) == [70, 69, 68, 67]


def test_function_and_results_pickle():
    a, b = operands(MM)
    assert pickle.loads(pickle.dumps(einsum)) is einsum
    assert copy.deepcopy(einsum) is einsum
    assert einsum.__name__ == "einsum"
    close(pickle.loads(pickle.dumps(einsum(MM, a, b))), a @ b)


@slow
@linux
@each("imported", ["before", "after"])
def test_a_forked_child_runs_what_torch_would(imported):
    script = f"""
import os, signal, torch
torch.set_num_threads(2)
x = torch.ones(3000, 3)
def call():
    import fasteinsum
    assert fasteinsum.einsum("bi,bj->bij", x, x).all()
call() if {imported == "before"} else torch.ones(1 << 20).sin()
if os.fork() == 0:
    signal.alarm(60)
    call()
    if {imported == "before"}:  # nor have we spoilt torch's threads
        torch.ones(1 << 20).sin()
    os._exit(0)
assert os.wait()[1] == 0
call()
"""
    python("-c", script)


@slow
@linux
def test_our_threads_use_every_core_when_openmp_binds_its_own():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    script = """
import os, numpy, torch, fasteinsum
torch.set_num_threads(2)
before, a = set(os.listdir("/proc/self/task")), numpy.ones((600, 600))
fasteinsum.einsum("ij,jk", a, a)
(ours,) = set(os.listdir("/proc/self/task")) - before
print(len(os.sched_getaffinity(int(ours)) - os.sched_getaffinity(0)))
"""
    assert int(python("-c", script, env={"OMP_PROC_BIND": "true"}).stdout) > 0
