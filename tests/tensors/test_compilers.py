"""torch.compile, torch.export, fx and TorchScript."""

import contextlib
import io
import pickle

import pytest
import torch

import fasteinsum
from common import calls_so_far, each, falls_back, python, slow
from fasteinsum import einsum
from helpers import MM, TORCH_EINSUM, close, f64, grads, jit, operands, rand, same


def two(a, b):
    return einsum("ij,jk->ik", a, b)


def two_in_a_list(a, b):
    return einsum("ij,jk->ik", [a, b])


def two_by_sublist(a, b):
    return einsum(a, [0, 1], b, [1, 2], [0, 2])


def three(a, b):
    return einsum("ij,jk,k->ik", a, b, torch.ones_like(b[0]))


class Net(torch.nn.Module):
    def __init__(self, fn=two):
        super().__init__()
        self.fn = fn

    def forward(self, a, b):
        return self.fn(a, b)


CALLERS = [two, two_in_a_list, two_by_sublist, three]


def check_is_matmul(fn, sizes, grad=False):
    for i, j, k in sizes:
        a, b = rand(i, j, grad=grad), rand(j, k, grad=grad)
        got = fn(a, b)
        close(got, a @ b)
        if grad:
            close(grads(got, [a, b]), grads(a @ b, [a, b]))


@falls_back
@each("fn", CALLERS)
def test_compile_fullgraph_dynamic(fn):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=True)
    # torch specializes on every size when it asks opt_einsum for a path: not required.
    check_is_matmul(compiled, [(3, 4, 5), (6, 7, 8)][: 1 if fn is three else 2], grad=fn is two)
    assert backend.frame_count == 1


def test_compile_the_function_itself():
    torch._dynamo.reset()
    compiled = torch.compile(einsum, backend="aot_eager", fullgraph=True)
    check_is_matmul(lambda a, b: compiled(MM, a, b), [(3, 4, 5)])


def test_compile_sees_a_write_through_the_view():
    def f(x):  # torch.func.functionalize loses this write, a bug in torch
        x = x.clone()
        einsum("ii->i", x).zero_()
        return x

    torch._dynamo.reset()
    x = rand(3, 3)
    same(torch.compile(f, backend="aot_eager", fullgraph=True)(x), x.clone().fill_diagonal_(0))


def test_eager_calls_do_not_cause_recompilation():
    from torch._dynamo.testing import CompileCounter

    torch._dynamo.reset()
    backend = CompileCounter()
    compiled = torch.compile(two, backend=backend, fullgraph=True, dynamic=True)
    for n in range(3):
        check_is_matmul(compiled, [(3 + 4 * n, 4 + 4 * n, 5 + 4 * n)])
        check_is_matmul(two, [(11 + n, 2, 9)])
    assert backend.frame_count == 1


def test_compiled_autograd_over_an_eager_graph():
    torch._dynamo.reset()
    a, b = operands(MM, grad=True)
    loss = two(a, b).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    close((a.grad, b.grad), torch.autograd.grad((a @ b).sum(), (a, b)))


@falls_back
@each("use_dynamo", [False, True])
def test_export_with_dynamic_dims(use_dynamo):
    i, j = torch.export.Dim("i"), torch.export.Dim("j")
    program = torch.export.export(
        Net(), tuple(operands(MM)), dynamic_shapes=({0: i, 1: j}, {0: j}), strict=use_dynamo
    )
    targets = [n.target for n in program.graph.nodes if n.op == "call_function"]
    assert targets and all(getattr(t, "namespace", None) == "aten" for t in targets)
    check_is_matmul(program.module(), [(3, 4, 5), (9, 7, 5)])


@falls_back
@each("mode", ["real", "fake", "symbolic", "pre_dispatch"])
def test_make_fx(mode):
    from torch.fx.experimental.proxy_tensor import make_fx

    ops = operands(MM)
    two(*ops)
    options = dict(pre_dispatch=True) if mode == "pre_dispatch" else dict(tracing_mode=mode)
    sizes = [(3, 4, 5)] + [(6, 7, 8)] * (mode == "symbolic")
    check_is_matmul(make_fx(two, **options)(*ops), sizes)


@falls_back
@each("fn", CALLERS)
def test_fx_symbolic_trace(fn):
    traced = torch.fx.symbolic_trace(fn)
    assert sum(n.target is TORCH_EINSUM for n in traced.graph.nodes) == 1
    check_is_matmul(traced, [(3, 4, 5), (6, 7, 8)])
    check_is_matmul(pickle.loads(pickle.dumps(traced)), [(3, 4, 5)])


@falls_back
@each("fn", CALLERS)
@each("how", ["trace", "script"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript_survives_saving(how, fn):
    ops = tuple(operands(MM))
    fn(*ops)
    scripted = jit.script(fn) if how == "script" else jit.trace(fn, ops)
    assert "aten::einsum" in str(scripted.graph)
    file = io.BytesIO()
    jit.save(scripted, file)
    file.seek(0)
    check_is_matmul(jit.load(file), [(3, 4, 5), (6, 7, 8)], grad=True)


def patched_three(a, b):
    return torch.einsum("ij,jk,k->ik", a, b, torch.ones_like(b[0]))


def with_options(a, b):
    return einsum("éj,jk,k->ék", a, b, torch.ones_like(b[0], dtype=torch.bool), optimize=False, out_dtype=f64)


@falls_back
@each("fn", [three, patched_three, with_options])
def test_three_operands_keep_their_sizes_symbolic(fn):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")
    with fasteinsum.patch() if fn is patched_three else contextlib.nullcontext():
        compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=True)
        check_is_matmul(compiled, [(3, 4, 5), (6, 7, 8), (20, 2, 9)], grad=True)
        assert backend.frame_count == 1
        for strict in (False, True):
            i, j = torch.export.Dim("i"), torch.export.Dim("j")
            program = torch.export.export(
                Net(fn), tuple(operands(MM)), dynamic_shapes=({0: i, 1: j}, {0: j}), strict=strict
            )
            assert {n.target.namespace for n in program.graph.nodes if n.op == "call_function"} == {"aten"}
            check_is_matmul(program.module(), [(3, 4, 5), (9, 7, 5)])


def test_out_and_memory_limit_under_compile():
    torch._dynamo.reset()
    (a, b), out = operands(MM), rand(3, 5)
    torch.compile(lambda: einsum(MM, a, b, out=out), backend="aot_eager", fullgraph=True)()
    close(out, a @ b)
    close(torch.compile(lambda: einsum(MM, a, b, memory_limit="1MiB"), backend="eager")(), a @ b)


@falls_back
@slow
@each("backend", ["fasteinsum", "inductor"])
def test_our_kernels_stay_in_compiled_code(backend):
    def attend(q, k):
        scores = torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1)
        return torch.tensordot(einsum("bhij,bjhd->bihd", scores, k), k[0], ([2, 3], [1, 2]))

    from torch._dynamo.utils import counters

    torch._dynamo.reset(), counters.clear()
    compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    for length in (5, 7):
        ops = [rand(2, length, 3, 4, grad=True) for _ in range(2)]
        with fasteinsum.patch() if backend == "inductor" else contextlib.nullcontext():
            before = calls_so_far()
            got = compiled(*ops)
            found = grads(got, ops)
        assert calls_so_far() - before == 9
        close([got, found], [want := attend(*ops), grads(want, ops)])
    assert counters["stats"]["unique_graphs"] == 1


@falls_back
def test_code_that_was_compiled_under_the_patch_is_not_served_without_it():
    ops = rand(6, 7), rand(7, 8)
    for patched in (False, True, False):
        torch._dynamo.reset()
        before = calls_so_far()
        with fasteinsum.patch() if patched else contextlib.nullcontext():
            close(torch.compile(lambda a, b: torch.einsum(MM, a, b))(*ops), ops[0] @ ops[1])
        assert calls_so_far() - before == patched


@falls_back
@pytest.mark.filterwarnings("ignore")
@each("name", ["einsum", "tensordot", "pyscf", "ours"])
def test_compiled_code_can_reach_the_patched_numpy(name):
    import numpy
    from pyscf import lib

    a = numpy.ones((3, 3))
    call = {
        "einsum": lambda: numpy.einsum(MM, a, a, order="F"),
        "tensordot": lambda: numpy.linalg.tensordot(a, a, axes=1),
        "pyscf": lambda: lib.einsum(MM, a, a),
        "ours": lambda: einsum(MM, a, a),
    }[name]
    torch._dynamo.reset()
    with fasteinsum.patch(numpy=True):
        tensor, array = torch.compile(lambda x: (x + 1, call()), backend="eager")(torch.zeros(1))
    assert tensor == 1 and type(array) is numpy.ndarray and (array == 3).all()


@slow
def test_code_that_is_compiled_ahead_of_time_loads_without_us(tmp_path):
    if not hasattr(torch.compiler, "load_compiled_function"):
        pytest.skip("this torch has no aot_compile")
    (tmp_path / "model.py").write_text("import torch\ndef f(a): return torch.einsum('ij,jk->ik', a, a)\n")
    start = "import torch, model; a = torch.ones(6, 6)\n"
    save = """import fasteinsum; fasteinsum.patch()
torch._dynamo.config.enable_aot_compile = True
torch.compile(model.f, fullgraph=True).aot_compile(((a,), {})).save_compiled_function("f.pt")"""
    load = "assert torch.compiler.load_compiled_function(open('f.pt', 'rb'))(a).equal(a @ a)"
    for script in save, load:
        python("-c", start + script, cwd=tmp_path)
