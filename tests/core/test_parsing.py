"""The forms of a call, and the spellings of an equation."""

import string

import numpy as np
import torch

import fasteinsum
from common import each, linux
from fasteinsum import einsum
from helpers import MM, agree, both_routes, by_numpy, close, f64, grads, in_child, operands, rand

pytestmark = both_routes


@each("eq", ["ij->j", MM, "ij,jk,kl->li"])
@each("pack", [list, tuple])
def test_operands_in_one_sequence(eq, pack):
    ops = operands(eq)
    close(einsum(eq, pack(ops)), by_numpy(eq, *ops))


def test_equation_may_be_a_str_subclass():
    a, b = operands(MM)
    close(einsum(np.str_(MM), a, b), a @ b)


@each(
    "inputs, output, eq",
    [
        ([[0, 1], [1, 2]], [2, 0], "ij,jk->ki"),
        ([[0, 1], [1, 2]], None, "ij,jk->ik"),
        ([[2, 1], [1, 0]], None, "ij,jk->ki"),
        ([[26, 1], [1, 25]], None, "ij,jk->ki"),  # 0..25 are A..Z and 26..51 are a..z
        ([[0, 51]], [], "ij->"),
        ([[7, 7]], None, "ii->"),
        ([[]], None, "->"),
        ([[], [3]], [3], ",i->i"),
        ([[..., 1], [1, 2]], [2, ...], "bij,jk->kbi"),
        ([[..., 1], [1, 2]], [2], "bij,jk->k"),
        ([[1, ..., 0]], None, "ibj->bji"),
        ([(0, 1), range(1, 3), np.array([2, 3])], (3, 0), "ij,jk,kl->li"),
    ],
)
def test_sublist_form(inputs, output, eq):
    ops = operands(eq)
    args = [x for pair in zip(ops, inputs) for x in pair] + ([] if output is None else [output])
    close(einsum(*args), by_numpy(eq, *ops))


# equation as given, shapes, the same thing spelled out for numpy
SPELLINGS = [
    (" i j , j k -> k i ", [(2, 3), (3, 4)], "ij,jk->ki"),
    (" ... j , j k , k -> ... ", [(2, 3), (3, 4), (4,)], "ij,jk,k->i"),
    ("i j -> ", [(2, 3)], "ij->"),
    ("ji", [(2, 3)], "ji->ij"),
    ("aA", [(2, 3)], "ij->ji"),  # implicit output: A..Z come before a..z
    ("Za", [(2, 3)], "ij->ij"),
    ("bA,AZ", [(2, 3), (3, 4)], "ij,jk->ki"),
    ("bA,Ac,cZ", [(2, 3), (3, 4), (4, 5)], "ij,jk,kl->li"),
    ("ii", [(3, 3)], "ii->"),
    ("iij", [(3, 3, 2)], "iij->j"),
    ("i,i,i", [(3,)] * 3, "i,i,i->"),
    ("iji,j->ij", [(3, 2, 3), (2,)], "iji,j->ij"),
    ("iii->i", [(3, 3, 3)], "iii->i"),
    ("ijij->ji", [(2, 3, 2, 3)], "ijij->ji"),
    ("i...i", [(3, 2, 4, 3)], "ijki->jk"),
    ("j...i", [(2, 3, 4)], "jbi->bij"),  # implicit output: the ellipsis comes first
    ("...", [(2, 3)], "ij->ij"),
    ("...->", [(2, 3)], "ij->"),  # an ellipsis left out of the output is summed
    ("...j,j...->j", [(2, 5, 3), (3, 5)], "abj,jb->j"),
    ("...j,jk,kl->l", [(2, 3), (3, 4), (4, 5)], "ij,jk,kl->l"),
    ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)], "abij,bjk->abik"),
    ("i...,...->...i", [(2, 3, 1), (4,)], "iab,b->abi"),
    ("...i,...i->...", [(3,), (3,)], "i,i->"),
    ("ij->i...j", [(2, 3)], "ij->ij"),  # an ellipsis in the output alone is empty
    ("ij,jk,kl->...il", [(2, 3), (3, 4), (4, 5)], "ij,jk,kl->il"),
    ("", [()], "->"),
    ("->", [()], "->"),
    ("...", [()], "->"),
    (",", [(), ()], ",->"),
    (",,->", [(), (), ()], ",,->"),
    (",ij,", [(), (2, 3), ()], ",ij,->ij"),
    (MM, [(2, 1), (3, 4)], MM),  # named labels broadcast too, even summed ones
    (MM, [(2, 3), (1, 4)], MM),
    (MM, [(1, 1), (1, 1)], MM),
    ("bij,bjk->bik", [(1, 2, 3), (5, 3, 4)], "bij,bjk->bik"),
    ("ij,ij->ij", [(1, 3), (2, 1)], "ij,ij->ij"),
    ("ii,i->i", [(1, 1), (3,)], "ii,i->i"),
    ("i,i,i->", [(1,), (3,), (1,)], "i,i,i->"),
    (MM, [(2, 0), (0, 3)], MM),
    (MM, [(0, 2), (2, 3)], MM),
    (MM, [(2, 1), (0, 3)], MM),  # 1 broadcasts to 0
    ("i,i->i", [(1,), (0,)], "i,i->i"),
    ("i,j->i", [(2,), (0,)], "i,j->i"),
    ("ii", [(0, 0)], "ii->"),
    ("ij->i", [(3, 0)], "ij->i"),
    ("...j,j", [(0, 3), (3,)], "ij,j->i"),
    ("ij,jk,kl", [(2, 0), (0, 3), (3, 4)], "ij,jk,kl->il"),
]


@each("eq, shapes, spelled", SPELLINGS, ids=[f"{n}:{s[0]}" for n, s in enumerate(SPELLINGS)])
def test_equation_value_and_gradient(eq, shapes, spelled):
    ops = [rand(*s, grad=True) for s in shapes]
    close(einsum(eq, *[t.detach() for t in ops]), by_numpy(spelled, *ops))
    agree(lambda fn: grads(fn(eq, *ops), ops))


def test_all_52_labels():
    ops = [rand(2, 2) for _ in range(51)]
    eq = ",".join(string.ascii_letters[n : n + 2] for n in range(51))
    close(einsum(eq, *ops), torch.linalg.multi_dot(ops).T)  # implicit output "Za"


def test_more_than_64_operands():
    ops = [1 + rand(3) / 100 for _ in range(70)]
    close(einsum(",".join("i" * 70), *ops), torch.stack(ops).prod(0).sum())


@each("shape", [(1,) * 57 + (2, 3), (2,) * 12 + (3,)], ids=["rank59", "rank13"])
def test_high_rank(shape):
    x = rand(*shape).permute(*reversed(range(len(shape) - 1)), -1)
    v = rand(3)
    close(einsum("...i,i->...", x, v), (x * v).sum(-1))


@linux
def test_no_loop_over_the_product_of_all_sizes():
    def body():
        ops = [torch.ones(2000, dtype=f64)] * 4
        assert einsum("i,j,k,l->", *ops).item() == 2000.0**4
        ring = ",".join(a + b for a, b in zip("abcdefghij", "bcdefghija"))
        assert einsum(ring, *[torch.ones(16, 16, dtype=f64)] * 10).item() == 16.0**10

    in_child(body)


def test_tabs_and_line_ends_are_spaces():
    a, b = operands(MM)
    close(einsum("i\tj,\r\n j\N{NO-BREAK SPACE}k\n->ik\n", a, b), a @ b)


@each("grad", [False, True])
def test_labels_beyond_the_52_letters(grad):
    from opt_einsum import get_symbol

    ops = [rand(2, 2, grad=grad) for _ in range(70)]
    want = torch.linalg.multi_dot(ops)
    eq = ",".join(get_symbol(n) + get_symbol(n + 1) for n in range(70))
    by_number = [x for n, t in enumerate(ops) for x in (t, [n * 10**9, (n + 1) * 10**9])]
    for got in (einsum(eq, *ops), einsum(*by_number)):
        close(got, want)
        if grad:
            close(grads(got, ops), grads(want, ops, retain_graph=True))


def test_digits_are_labels_once_letters_have_run_out():
    a, b = operands(MM)
    close(einsum("é0,0k->ék", a, b), a @ b)


@each("grad", [False, True])
def test_intermediate_with_more_axes_than_aten_takes(grad):
    a, b = rand(3, *[1] * 40, 4, grad=grad), rand(4, *[1] * 40, 5)
    left, right = range(100, 140), range(200, 240)
    c = rand(5, *[1] * 40)
    got = einsum(a, [0, *left, 1], b, [1, *right, 2], c, [2, *left], [0], optimize=False)
    close(got, a.view(3, 4) @ b.view(4, 5) @ c.view(5))


def test_a_repeated_output_label_makes_a_diagonal():
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    want = torch.diag_embed(x)
    for got in (einsum("bk->bkk", x), einsum("...k -> ... k k", x), einsum(x, [0, 1], [0, 1, 1])):
        assert torch.equal(got, want)
    assert torch.equal(fasteinsum.plan("bk->bkk", x)(x), want)
    assert torch.equal(einsum("bk->bkk", x.detach(), out=torch.ones_like(want)), want)
    deltas = torch.einsum("ij,kj,ia,ib,kc->ikabc", x, x, *[torch.eye(2, dtype=x.dtype)] * 3)
    torch.testing.assert_close(einsum("ij,kj->ikiik", x, x), deltas)
    assert torch.autograd.gradcheck(lambda x: einsum("ij,kj->kik", x, x), x)


def test_any_hashable_is_a_label_in_a_sublist():
    a, b = torch.randn(2, 3), torch.randn(3, 4)
    for i, j, k in [("row", "term", "column"), (-1, 1, -2), ((0, 1), None, 2.5), (60, "j", 0)]:
        torch.testing.assert_close(einsum(a, [i, j], b, [j, k], [k, i]), (a @ b).T)
    torch.testing.assert_close(einsum(a, ["y", "term"], b, ["term", "x"]), (a @ b).T)
    torch.testing.assert_close(einsum(a, [-1, 1], b, [1, -2]), (a @ b).T)
