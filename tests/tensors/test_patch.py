"""fasteinsum.patch."""

from concurrent.futures import ThreadPoolExecutor

import einops
import pytest
import torch
from torch import einsum as imported_early

import fasteinsum
from common import calls_so_far, each, falls_back, python, slow
from helpers import INTS, MM, TORCH_EINSUM, bf16, both_routes, c64, c128, close, f16, f32, f64, jit, operands


def reaches_us(call):
    a, b = operands(MM)
    before = calls_so_far()
    close(call(a, b), a @ b)
    return calls_so_far() > before


def matmul(a, b):
    return torch.einsum("ij,jk->ik", a, b)


def is_patched():
    return reaches_us(matmul)


CALLERS = {
    "torch.einsum": matmul,
    "imported early": lambda a, b: imported_early(MM, a, b),
    "functional": lambda a, b: torch.functional.einsum(MM, [a, b]),
    "sublist": lambda a, b: torch.einsum(a, [0, 1], b, [1, 2]),
    "einops": lambda a, b: einops.einsum(a, b, "row inner, inner col -> row col"),
    "fx": torch.fx.symbolic_trace(matmul),
}


@each("name", CALLERS)
def test_patch_reaches_every_caller_and_only_while_it_lasts(name):
    assert not reaches_us(CALLERS[name])
    with fasteinsum.patch():
        assert reaches_us(CALLERS[name]) and torch.einsum is TORCH_EINSUM
    assert not reaches_us(CALLERS[name])


def test_patches_nest():
    with fasteinsum.patch():
        with pytest.raises(KeyError), fasteinsum.patch():
            raise KeyError
        fasteinsum.patch(), fasteinsum.unpatch()
        assert is_patched()
    assert not is_patched()
    fasteinsum.patch(), fasteinsum.patch()
    with fasteinsum.patch():
        pass
    assert is_patched()
    fasteinsum.unpatch(), fasteinsum.unpatch()
    assert not is_patched()


def test_threads_patch_and_call_at_once():
    def work(_):
        for _ in range(200):
            with fasteinsum.patch():
                assert matmul(*operands(MM, grad=True)).grad_fn.name().endswith("Einsum>")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert not is_patched()


@falls_back
def test_tracers_and_compilers_work_under_the_patch():
    a, b = operands(MM)
    torch._dynamo.reset()
    with fasteinsum.patch():
        scripted, traced = jit.script(matmul), jit.trace(matmul, (a, b))
        assert "aten::einsum" in str(scripted.graph) and "aten::einsum" in str(traced.graph)
        graph = torch.fx.symbolic_trace(matmul)
        assert sum(node.target is TORCH_EINSUM for node in graph.graph.nodes) == 1
        for fn in (scripted, traced, graph, torch.compile(matmul, backend="aot_eager", fullgraph=True)):
            close(fn(a, b), a @ b)
        close(torch.vmap(matmul, (0, None))(a[None], b)[0], a @ b)


@falls_back
def test_a_default_device_does_not_turn_the_patch_off():
    with fasteinsum.patch(), torch.device("cpu"):
        assert is_patched()


@both_routes
@each("dtype", [torch.uint8, torch.int64, f16, bf16, f32, f64, c64, c128], ids=str)
def test_torch_opinfo_samples(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = [op for op in op_db if op.name == "einsum"]
    differentiable = dtype in (f64, c128)
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable))
    assert samples
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        want = info(sample.input, *sample.args)
        with fasteinsum.patch():
            call = lambda *ops: info(list(ops), *sample.args)
            got = call(*sample.input)
            assert not differentiable or torch.autograd.gradgradcheck(call, sample.input, fast_mode=True)
        slack = 4 * torch.finfo(dtype).eps * want.abs().max().item() if dtype not in INTS else 0
        close(got, want, check_stride=len(sample.input) < 3, rtol=0, atol=slack)


@slow
@each("owner", ["torch.einsum", "torch.einsum = torch.functional.einsum"])
@each(
    "wrapper",
    [
        "lambda *args: plain(*args)",
        "functools.partial(plain)",
        "functools.wraps(plain)(lambda *args: plain(*args))",
    ],
)
def test_another_library_wrapped_torch_einsum_first(wrapper, owner):
    script = f"""
import functools, torch
plain, code, x = torch.einsum, torch.einsum.__code__, torch.ones(3)
{owner} = theirs = {wrapper}
import fasteinsum
with fasteinsum.patch():
    assert torch.einsum("a,a", x, x) == 3 and fasteinsum.cache_info().misses == 1
assert torch.einsum("a,a", x, x) == 3 and fasteinsum.cache_info().hits == 0
assert torch.einsum is theirs and plain.__code__ is code
"""
    python("-c", script)
