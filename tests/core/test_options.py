"""out= and out_dtype=."""

import pytest
import torch

from common import each
from fasteinsum import EinsumError, einsum
from helpers import (
    MM,
    bf16,
    both_routes,
    by_numpy,
    close,
    f16,
    f32,
    grads,
    meta,
    operands,
    rand,
    same,
    shapes_of,
    steps_of,
    whole,
)

pytestmark = both_routes


def on(device, *shapes, dtype=f32):
    return [whole(*shape, dtype=dtype).to(device) for shape in shapes]


OUTS = {
    "contiguous": lambda x: x.flatten()[: 18 * 20].view(18, 20),
    "transposed": lambda x: x.flatten()[: 18 * 20].view(20, 18).T,
    "with gaps": lambda x: x[1:37:2, 3:43:2],
}


@each("eq", [MM, "ij,jk,k->ik", "ij,lk->ik"])
@each("name", OUTS)
def test_out_writes_its_own_elements_and_no_others(name, eq, device):
    ops = on(device, *shapes_of(eq, dict(i=18, j=33, k=20, l=2)))
    memory, want = torch.full((2, 50, 50), 77.0, device=device)
    out = OUTS[name](memory)
    assert einsum(eq, *ops, out=out) is out and out._version > 0
    OUTS[name](want).copy_(by_numpy(eq, *ops).float())
    same(memory, want)


def test_out_may_overlap_an_operand(device):
    for eq, count in [(MM, 2), ("ij,ji->ij", 2), ("ij->ji", 1), ("ij,jk,kl->il", 3)]:
        (x,) = on(device, (40, 40))
        want = by_numpy(eq, *[x] * count).float()
        same(einsum(eq, *[x] * count, out=x).cpu(), want)


def test_out_that_shares_a_buffer_but_not_a_storage():
    array = whole(41, 40).numpy()
    x, out = torch.from_numpy(array[:40]), torch.from_numpy(array[1:])
    want = x @ x
    same(einsum(MM, x, x, out=out), want)


def test_out_is_resized_if_empty_and_cast_if_wider(device):
    a, b = on(device, (3, 4), (4, 5), dtype=f16)
    same(einsum(MM, a, b, out=torch.empty(0, device=device)), a.float() @ b.float())


def test_unfit_out_is_refused():
    a, b = operands(MM)
    for out in [rand(5, 3), rand(3, 5).long(), rand(5).expand(3, 5), rand(3, 5, grad=True)]:
        with pytest.raises(RuntimeError):
            einsum(MM, a, b, out=out)


def test_out_is_differentiable():
    a, b = operands(MM, grad=True)
    close(grads(einsum(MM, a, b, out=rand(3, 5)), [a, b]), grads(a @ b, [a, b]))


@each("dtype", [f16, bf16], ids=str)
@each("eq", ["bid,bjd->bij", "bid,bid->bid", "bid->b", "bid,bjd,bje->bie"])
def test_out_dtype_holds_what_16_bits_cannot(eq, dtype, device):
    ops = [t * 127 for t in on(device, *shapes_of(eq, dict(b=2, i=19, j=21, d=40, e=3)), dtype=dtype)]
    got = einsum(eq, *ops, out_dtype=f32)
    want = by_numpy(eq, *ops).float()
    close(got.cpu(), want, rtol=0, atol=1e-5 * want.abs().max())


def test_out_dtype_under_autograd(device):
    ops = [t.requires_grad_() for t in on(device, (3, 4), (4, 5), dtype=f16)]
    close(grads(einsum(MM, *ops, out_dtype=f32), ops), grads(ops[0].float() @ ops[1].float(), ops))


def test_out_dtype_makes_no_upcast_copy(route):
    q = meta(16, 4096, 40, dtype=f16)
    (step,) = steps_of("bid,bjd->bij", q, q, out_dtype=f32, device="cpu" if route == "native" else "cuda")
    assert step.scratch_bytes < q.nbytes / 4 * torch.get_num_threads()


def test_out_dtype_must_not_be_narrower():
    with pytest.raises(EinsumError, match="at least as wide"):
        einsum(MM, *operands(MM), out_dtype=f32)
