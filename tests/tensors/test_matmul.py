"""patch(matmul=True)."""

import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import fasteinsum
from common import calls_so_far, each, falls_back, on_engine, python, slow, slow_cases
from helpers import (
    NAN,
    SCALING_KERNELS,
    Operators,
    bf16,
    c64,
    c128,
    close,
    f16,
    f32,
    f64,
    grads,
    rand,
    same,
    takes,
    whole,
)

patch = functools.partial(fasteinsum.patch, matmul=True)


@pytest.fixture(autouse=True)
def _native(switch):
    switch(aten_on_cpu=False)


@pytest.fixture
def every_product(switch, _native):
    switch(aten_on_cpu=False, takes_every_matmul=True)


def is_taken(call):
    with fasteinsum.profile() as recorded:
        call()
    return any(not record.fallback for record in recorded.records)


def poses():
    return whole(60, 1, 4, 4), whole(1, 50, 4, 4)


def test_only_the_flag_turns_it_on_and_unpatch_turns_it_off():
    a, b = poses()
    with fasteinsum.patch():
        assert not is_taken(lambda: a @ b)
    patch()
    try:
        assert is_taken(lambda: a @ b)
    finally:
        fasteinsum.unpatch()
    assert not is_taken(lambda: a @ b)


def test_patching_never_disturbs_another_threads_product(threads):
    threads(1)
    a, is_done = torch.ones(2, 2, 2), threading.Event()

    def work():
        while not is_done.is_set():
            assert (a @ a).sum() == 16

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        for _ in range(300):
            with patch():
                time.sleep(0)
        is_done.set()
        working.result()
    # The race was with the removal of a kernel, and is too rare to wait for.
    assert "torch/overrides/" in torch._C._dispatch_dump("aten::matmul")


def test_a_product_that_is_left_to_torch_counts_as_no_call():
    a, before = whole(8, 2, 2), calls_so_far()
    with patch():
        with pytest.raises(RuntimeError):
            a @ a[:3]
        assert not is_taken(lambda: whole(4, 4) @ whole(4, 4))
    assert calls_so_far() == before


@falls_back
def test_a_profile_shows_that_torch_ran_a_checkpointed_einsum(every_product):
    x = rand(4, 5, 6, grad=True)
    block = lambda x: torch.einsum("ikc,jkc->ijc", x.sin(), x.cos())
    with patch(), fasteinsum.profile(compare=True) as recorded:
        for _ in range(3):
            checkpoint(block, x, use_reentrant=False).sum().backward()
    einsums = [record for record in recorded.records if record.equation == "ikc,jkc->ijc"]
    assert einsums and all("saved-tensor hooks" in record.fallback for record in einsums)


def test_a_comparison_leaves_a_checkpoint_alone(every_product):
    x = rand(4, 5, 5, grad=True)
    block = lambda x: (x.sin() @ x.cos()).sin().sum()
    want = torch.autograd.grad(block(x), x)
    with patch(), fasteinsum.profile(compare=True), on_engine():
        close(torch.autograd.grad(checkpoint(block, x, use_reentrant=False), x), want)


def test_without_the_flag_linear_layers_keep_torchs_bits():
    x, w = rand(6, 40, 50, dtype=f32, grad=True), rand(30, 50, dtype=f32, grad=True)
    outcomes = lambda: [y := linear(x, w), grads(y, [x, w])]
    want, before = outcomes(), calls_so_far()
    with patch():
        pass
    with fasteinsum.patch():
        same(outcomes(), want)
    assert calls_so_far() == before


def test_a_linear_layer_and_both_its_gradients_are_ours(every_product):
    x, w, bias = (whole(*shape).requires_grad_() for shape in [(6, 40, 50), (30, 50), (30,)])
    outcomes = lambda: [y := linear(x, w, bias), torch.autograd.grad(y, [x, w, bias], y.detach().sign())]
    want = outcomes()
    with patch(), on_engine(3):
        got = outcomes()
    same(got, want)
    assert got[0].grad_fn.name() == want[0].grad_fn.name()


@each("dtype", [f32, *slow_cases(f64, f16, bf16, c64)], ids=str)
@each("kernel", [None, "aten", *(kernel for kernel in SCALING_KERNELS if "by operand" not in kernel)])
def test_every_kernel_adds_a_bias(kernel, dtype, switch):
    """A GEMM "by operand" is for a result whose rows are not contiguous, and that gets no bias."""
    chosen = {"aten_leads": True} if kernel == "aten" else {"kernel": kernel}
    switch(aten_on_cpu=False, takes_every_matmul=True, **chosen)
    ran = 0
    for rows, terms, columns in itertools.product([1, 5, 37], [7, 70, 600], [1, 3, 20, 277]):
        x, w, bias = (
            whole(*s, dtype=dtype, top=1) for s in [(rows, terms), (columns, terms), (2 * columns,)]
        )
        whole_one = whole(rows, columns, dtype=dtype)
        addends = bias[::2], bias[:columns], bias[0], whole_one[:, :1], whole_one, whole_one.T.contiguous().T
        for weights, addend, factors in itertools.product(
            [w.T, w.T.contiguous()], addends, [{}, dict(beta=2, alpha=-1)]
        ):
            want = torch.addmm(addend, x, weights, **factors)
            try:
                with patch(), on_engine():
                    same(torch.addmm(addend, x, weights, **factors), want)
                ran += 1
            except RuntimeError as refusal:
                assert kernel in str(refusal)
    assert ran or not takes(kernel, dtype)


@each("dtype, terms", [(f16, (60000, 60000)), (bf16, (256, 1))], ids=str)
@each("in_place", [False, True])
def test_sums_that_repeat_are_not_rounded_before_their_addend(dtype, terms, in_place, every_product):
    rows = torch.ones(1, 1, 2, dtype=dtype).expand(8, 9, 2)
    weights = torch.tensor(terms, dtype=dtype)[:, None].repeat(8, 1, 5)
    addend = torch.full((8, 9, 5), -terms[0], dtype=dtype)
    with patch(), on_engine():
        got = addend.baddbmm_(rows, weights) if in_place else addend.baddbmm(rows, weights)
    assert (got == terms[1]).all()


def test_a_profile_names_the_line_of_a_linear_layer(every_product):
    with patch(), fasteinsum.profile() as profile:
        torch.nn.Linear(40, 30)(rand(6, 40, dtype=f32))
    assert "test_matmul.py" in str(profile) and "TorchScript" not in str(profile)


def test_a_bias_in_slices(every_product):
    x, w, bias = (
        whole(900, 700, dtype=bf16, top=1),
        whole(500, 700, dtype=bf16, top=1),
        whole(500, dtype=bf16),
    )
    want = linear(x.float(), w.float(), bias.float()).to(bf16)
    with patch(memory_limit="200KiB"), on_engine():
        same(linear(x, w, bias), want)


@each("mode", [torch.no_grad, torch.inference_mode])
@each("shapes", [[(9, 40), (40, 33)], [(9, 40), (40,)], [(2, 9, 40), (2, 40, 33)]], ids=str)
def test_out_and_in_place(shapes, mode, every_product):
    plain, added = {(2, 2): ("mm", "addmm"), (2, 1): ("mv", "addmv"), (3, 3): ("bmm", "baddbmm")}[
        tuple(map(len, shapes))
    ]
    with mode():
        a, b = (whole(*shape) for shape in shapes)
        want = a @ b
        outs = [torch.full_like(want, NAN) for _ in range(3)] + [want.clone()]
        with patch(), on_engine(4):
            getattr(torch, plain)(a, b, out=outs[0])
            getattr(torch, added)(want, a, b, beta=0.5, alpha=0.5, out=outs[1])
            getattr(outs[2], added + "_")(a, b, beta=0)
            getattr(outs[3], added + "_")(a, b, beta=2, alpha=-1)
        with patch():  # which leaves a negative beta to torch, for the signs of zeros
            same(getattr(want.clone(), added + "_")(a, b, beta=-1, alpha=2), want)
    same(outs, [want] * 4)
    assert mode is torch.inference_mode or [out._version for out in outs] == [1] * 4


def test_an_out_that_overlaps_is_left_to_torch(every_product):
    a, before = whole(20, 20), calls_so_far()
    want = torch.mm(x := a.clone(), x, out=x)
    with patch():
        same(torch.mm(a, a, out=a), want)
    assert calls_so_far() == before


def test_a_write_through_data_is_seen(every_product):
    layer, x = torch.nn.Linear(64, 200), rand(3, 64, dtype=f32)
    with patch(), on_engine(2):
        layer(x)
        layer.weight.data.zero_()
        same(layer(x), layer.bias.expand(3, -1))


def test_torch_keeps_float32_whose_precision_is_lowered():
    x, w = whole(4, 1024), whole(1024, 1024)
    may_lower = torch.backends.cpu.get_cpu_capability() == "AVX512"
    torch.set_float32_matmul_precision("medium")
    try:
        with patch():
            assert not (may_lower and is_taken(lambda: linear(x, w)))
    finally:
        torch.set_float32_matmul_precision("highest")


@each("dtype", [f32, *slow_cases(f64, c128, bf16, torch.int32)], ids=str)
@each("name", ["matmul", "bmm", "baddbmm", "__rmatmul__", "mm", "addmm", "mv", "addmv", "linear", "bilinear"])
def test_torch_opinfo_samples(name, dtype, every_product):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(op for op in op_db if op.name.removeprefix("nn.functional.") == name)
    differentiable = dtype in (f64, c128) and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable))
    is_torchs = (dtype == torch.int32 and "add" in name) or (
        name == "bilinear" and not dtype.is_floating_point
    )
    with on_engine(0 if is_torchs else 2):
        for sample in samples + [sample.noncontiguous() for sample in samples]:
            call, ops = functools.partial(info, **sample.kwargs), (sample.input, *sample.args)
            want = call(*ops)
            with patch():
                got = call(*ops)
                if differentiable:
                    assert torch.autograd.gradcheck(call, ops, fast_mode=True, check_forward_ad=True)
                    assert torch.autograd.gradgradcheck(call, ops, fast_mode=True)
            slack = (
                4 * torch.finfo(dtype).eps * want.abs().max().item()
                if want.numel() and dtype != torch.int32
                else 0
            )
            close(got, want, check_stride=want.numel() > 1 and 1 not in want.shape, rtol=0, atol=slack)


@each(
    "call",
    [
        lambda: whole(2, 3, 1) @ whole(2, 4, 5),
        lambda: whole(2, 3, 4) @ whole(3, 4, 5),
        lambda: whole(2, 3, 4) @ whole(2, 4, 5).double(),
        lambda: whole(2, 3, 4).bool() @ whole(2, 4, 5).bool(),
        lambda: whole() @ whole(2, 4, 5),
        lambda: torch.bmm(whole(1, 3, 4), whole(2, 4, 5)),
        lambda: torch.addmm(whole(7), whole(3, 4), whole(4, 5)),
        lambda: torch.mv(whole(3, 4), whole(1)),
        lambda: torch.mm(whole(3, 4), whole(4, 5), out=whole(3, 5).double()),
        lambda: whole(5).addmm_(whole(3, 4), whole(4, 5)),
        lambda: torch.baddbmm(whole(7), whole(2, 3, 4), whole(2, 4, 5)),
    ],
)
def test_errors_are_torchs(call, every_product):
    with pytest.raises(RuntimeError) as theirs:
        call()
    with patch(), pytest.raises(type(theirs.value)) as ours:
        call()
    assert str(ours.value) == str(theirs.value)


def with_mode(a, b):
    with Operators() as mode:
        return a @ b, len(mode.calls)


SETTINGS = {
    "autocast": torch.autocast("cpu")(torch.matmul),
    "inference": torch.inference_mode()(torch.matmul),
    "out": lambda a, b: torch.matmul(a, b, out=torch.empty(0)),
    "vmap": torch.vmap(torch.matmul, (0, None)),
    "jacobian": lambda a, b: torch.func.jacrev(torch.matmul)(a[:2], b[:, :2]),
    "jvp": lambda a, b: torch.func.jvp(torch.matmul, (a, b), (a, b)),
    "TorchScript": lambda a, b: torch.jit.CompilationUnit("def f(a, b):\n  return a @ b\n").f(a, b),
    "a mode": with_mode,
    "beta of 0": lambda a, b: torch.baddbmm(torch.tensor(NAN), a[:50, 0], b[0], beta=0),
    "an empty axis": lambda a, b: a[..., :0] @ b[..., :0, :],
}


@each("setting", SETTINGS)
def test_the_same_under(setting, every_product):
    ops = poses()
    want = SETTINGS[setting](*ops)
    with patch():
        close(SETTINGS[setting](*ops), want, rtol=0, atol=0, check_stride=True)


@slow
@falls_back
def test_compile_and_export_with_dynamic_sizes(every_product):
    class Product(torch.nn.Module):
        def forward(self, a, b):
            return (a @ b).sin()

    a, b = (x.requires_grad_() for x in poses())
    want, dynamic = Product()(a, b), ({0: torch.export.Dim("n", min=2)}, None)
    with patch():
        compiled = torch.compile(Product(), fullgraph=True, dynamic=True, backend="aot_eager")
        close(grads(compiled(a, b), [a, b]), grads(want, [a, b]))
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(whole(9, 1, 4, 4).requires_grad_(), b)
        exported = torch.export.export(Product(), (a, b), dynamic_shapes=dynamic).run_decompositions()
    assert "matmul" not in str(exported.graph)
    close(exported.module()(a[:9], b), want[:9])


def test_our_own_aten_steps_do_not_come_back(switch):
    switch(aten_on_cpu=False, aten_leads=True, takes_every_matmul=True)
    a, b = whole(5, 6, 7), whole(5, 7, 8)
    want = a @ b
    with patch(), fasteinsum.profile() as recorded:
        same(a @ b, want)
    assert [(record.kernel, record.count) for record in recorded.records] == [("bmm", 1)]


def test_a_comparison_shows_the_users_line_and_torchs_result():
    a, b = poses()
    with patch(), fasteinsum.profile(compare=True) as recorded:
        a @ b
    (row,) = (line for line in str(recorded).splitlines()[2:-2] if "marked ?" not in line)
    assert "test_matmul.py" in row and "0.0e+00" in row and "TorchScript" not in row


@slow
def test_the_command_line():
    code = "import torch; torch.ones(60, 1, 4, 4) @ torch.ones(50, 4, 4)"
    assert (
        "need matmul=True" in python("-m", "fasteinsum", "run", "--profile", "--no-matmul", "-c", code).stderr
    )
    for option in [], ["--matmul"]:
        assert "...ij,...jk" in python("-m", "fasteinsum", "run", "--profile", *option, "-c", code).stderr
    assert "fasteinsum runs" in python("-m", "fasteinsum", "explain", "@", "60x1x4x4", "50x4x4").stdout


SMALL = dict(vocab_size=99, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48)


@pytest.mark.integration
@each("family", ["bert", "gpt2", "llama", "opt", "bloom"])
def test_a_training_step_of_a_transformer(family, every_product):
    import transformers

    config = transformers.AutoConfig.for_model(
        family, **SMALL, **dict(num_key_value_heads=2) if family == "llama" else {}
    )
    model = (
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").double().train()
    )
    tokens = torch.randint(99, (3, 17))

    def step():
        torch.manual_seed(0)
        loss = model(tokens, labels=tokens).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    want = step()
    with patch(), on_engine(4):
        close(step(), want, rtol=1e-5, atol=1e-7)
