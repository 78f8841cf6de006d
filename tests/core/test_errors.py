"""Bad equations, shapes and arguments."""

import itertools
import signal

import numpy as np
import pytest
import torch

import fasteinsum
from common import each, falls_back, linux
from fasteinsum import EinsumError, einsum
from helpers import MM, both_routes, close, in_child, operands, oracle, rand, warm

pytestmark = both_routes


BAD = [
    ("i1", [(2, 3)]),
    ("i_", [(2, 3)]),
    ("ij\0", [(2, 3)]),
    ("ij-", [(2, 3)]),
    ("ij>i", [(2, 3)]),
    ("ij- >i", [(2, 3)]),
    ("ij->i->", [(2, 3)]),
    ("ij->i,j", [(2, 3)]),
    ("ij->k", [(2, 3)]),
    ("ij->I", [(2, 3)]),
    ("i..", [(2, 3)]),
    ("....", [(2, 3)]),
    (". . .", [(2, 3)]),
    ("...i...", [(2, 3)]),
    ("...->..", [(2, 3)]),
    ("...->......", [(2, 3)]),
    ("", [(2,)]),
    ("i", [()]),
    ("i", [(2, 3)]),
    ("ijk", [(2, 3)]),
    ("ijk...", [(2, 3)]),
    ("ij,jk", [(2, 3)]),
    ("ij", [(2, 3), (3, 4)]),
    ("ii", [(2, 3)]),
    ("ii", [(1, 3)]),  # no broadcasting inside one operand
    ("ii,i", [(3, 1), (3,)]),
    ("ij,jk", [(2, 3), (4, 5)]),
    ("i,i", [(2,), (0,)]),
    ("ij,jk", [(0, 3), (4, 0)]),  # checked although the result would be empty
    ("...,...", [(2, 3), (2,)]),
    ("...,...->", [(2,), (3,)]),
]


@each("eq, shapes", BAD, ids=[f"{n}:{b[0]!a}" for n, b in enumerate(BAD)])
def test_bad_equation_or_shape(eq, shapes):
    ops = [rand(*s) for s in shapes]
    for _ in range(2):
        with pytest.raises(RuntimeError):
            einsum(eq, *ops)
    # With three operands or more torch raises whatever opt_einsum does, mostly ValueError.
    more = (",," + eq, rand(), rand(), *ops)
    with pytest.raises((RuntimeError, ValueError, KeyError)):
        einsum(*more)
    with torch.backends.opt_einsum.flags(enabled=False), pytest.raises(RuntimeError):
        einsum(*more)


V = torch.ones(3)
BAD_CALLS = {
    "nothing": (ValueError, ()),
    "no operand": (ValueError, ("i",)),
    "no sublist": (ValueError, (V,)),
    "empty list": (ValueError, ("i", [])),
    "equation None": (TypeError, (None, V)),
    "equation int": (TypeError, (3, V)),
    "operand None": (TypeError, ("i", None)),
    "operand float": (TypeError, ("i,", V, 2.0)),
    "operand ndarray": (TypeError, ("i,i", V, np.ones(3, "f"))),
    "list and tensor": (TypeError, ("i,i", [V], V)),
    "unhashable label": (TypeError, (V, [[0]])),
    "labels without an order": (TypeError, (V, ["i"], V, [0])),
    "sublist is int": (TypeError, (V, 0)),
    "two ellipses": (RuntimeError, (V, [..., ...])),
    "unknown output": (RuntimeError, (V, [0], [1])),
    "two devices": (RuntimeError, ("i,i->i", V, V.to("meta"))),
}


@each("name", BAD_CALLS)
@falls_back
def test_bad_call(name):
    einsum(V, [0]), einsum("i,i->i", V, V)
    error, args = BAD_CALLS[name]
    with pytest.raises(error):
        einsum(*args)


def test_unknown_keyword():
    with pytest.raises(TypeError):
        einsum("i", V, no_such_option=1)


def test_shapes_are_checked_after_a_good_call():
    a, b = operands(MM)
    warm(MM, a, b)
    for bad in [(a[:, :3], b), (a, b[:2]), (a[None], b), (a.flatten(), b), (a,)]:
        with pytest.raises(RuntimeError):
            einsum(MM, *bad)
    close(einsum(MM, a, b), a @ b)


@each(
    "eq, shapes, words",
    [
        (MM, [(2, 3), (4, 5)], "label 'j' has size 3 in operand 0 but 4 in operand 1"),
        ("i,j,jk,j", [(2,), (1,), (3, 2), (4,)], "label 'j' has size 3 in operand 2 but 4 in operand 3"),
        ("ii", [(2, 3)], "label 'i' is repeated in operand 0 with sizes 2 and 3"),
        ("...,...", [(2, 3), (2,)], "axis -1 of '...' has size 3 in operand 0 but 2 in operand 1"),
        ("ij,j", [(2, 3), (3, 1)], "operand 1 has 2 dimension(s), but 'j' has 1 label(s)"),
        ("ij->k", [(2, 3)], "output label 'k' is in no operand"),
        ("ij,jk→ik", [(2, 3), (3, 4)], "Type '->' in place of '→'"),
        ("…j,jk->…k", [(5, 2, 3), (3, 4)], "Type '...' in place of '…'"),
        ("\ufeffij->i", [(2, 3)], "Remove the invisible character U+FEFF"),
    ],
)
def test_message_names_the_fault(eq, shapes, words):
    with pytest.raises(EinsumError) as caught:
        einsum(eq, *[rand(*s) for s in shapes])
    assert isinstance(caught.value, RuntimeError) and isinstance(caught.value, ValueError)
    assert all(part in str(caught.value) for part in [words, repr(eq), *map(str, shapes)])


def test_stated_limits():
    for words, call in [
        ("1,000,000 characters", lambda: einsum("i" + " " * 1_000_000, V)),
        ("100,000", lambda: einsum("," * 100_000, *[V[0]] * 100_001)),
        ("limit of 256", lambda: einsum("...", torch.ones([1] * 257))),
        ("at most 10 operands", lambda: einsum(",".join("i" * 11), *[V] * 11, optimize="optimal")),
        ("100,000", lambda: einsum(*[x for n in range(10**6) for x in (V, [n])])),
        ("2\\^58", lambda: fasteinsum.plan("ij,jk", (2**20, 2**20), (2**20, 2**20))),
        ("no amount", lambda: einsum("i", V, memory_limit="1e308TB")),
        ("U\\+D800", lambda: einsum("i->i\ud800", V)),
        ("U\\+D800", lambda: fasteinsum.plan("\ud800", V)),
    ]:
        with pytest.raises(EinsumError, match=words):
            call()


@each("count", [3, 5])
def test_result_too_large_to_allocate(count):
    with pytest.raises(RuntimeError, match="cannot allocate"):
        einsum(",".join("abcde"[:count]), *[torch.ones(100_000)] * count)


@linux
def test_ctrl_c_ends_a_long_contraction():
    def body():
        x = torch.eye(900)
        eq = ",".join(chr(300 + n) + chr(301 + n) for n in range(3000))  # more than a minute of work
        planned = fasteinsum.plan(eq, *[x] * 3000, optimize=False)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        with pytest.raises(KeyboardInterrupt):
            planned(*[x] * 3000)

    in_child(body, seconds=20)


# Not among the slow tests, since some of those leave autograd unable to run in a forked child.
@linux
@each("backward", [False, True])
def test_ctrl_c_ends_a_chain_of_small_results_under_autograd(backward):
    def body():
        vector, matrix, count = torch.ones(1, 3000, requires_grad=True), torch.eye(3000), 800
        chain = [vector, [0, 1], *[x for n in range(1, count) for x in (matrix, [n, n + 1])], [0, count]]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        result = einsum(*chain, optimize=False)
        first_node = torch.autograd._get_sequence_nr()
        with torch.profiler.profile() as trace, pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            result.backward(torch.ones_like(result)) if backward else einsum(*chain, optimize=False)
        steps = torch.autograd._get_sequence_nr() - first_node
        steps += sum(event.name.startswith("torch::autograd::CppNode") for event in trace.events())
        assert 0 < steps < count // 2

    in_child(body, seconds=120)


def test_result_too_large_to_allocate_in_slices():
    ops = torch.ones(2**23, 2, requires_grad=True), torch.ones(2, 2), torch.ones(2, 1).expand(2, 2**23)
    with pytest.raises(torch.OutOfMemoryError):
        einsum("ia,ja,jk->ik", *ops, memory_limit="10GB", optimize=False)


@each("stray", "\u2009\u202f\u200b\u3000\u2060\ufeff\u3164\ufe0f\x85\xad→⇒⟶–，…")
@each("eq", ["...i{}->...", "{}...i", "...i{}i", "…i{}i", "…i{}"])
def test_a_pasted_character_is_never_a_label_beside_an_ellipsis(eq, stray):
    for rank in (2, 3, 4):
        with pytest.raises(EinsumError, match="Remove the invisible|in place of"):
            einsum(eq.format(stray), torch.ones([2] * rank))


def test_every_generated_label_works():
    from opt_einsum import get_symbol

    for start in range(0, 70_000, 200):
        labels = "".join(map(get_symbol, range(start, start + 200))).encode(errors="ignore").decode()
        assert einsum(f"...{labels}->...", torch.ones([3] + [1] * len(labels))).tolist() == [1] * 3
    for label in "\u2009→…\u200b":
        close(einsum(f"a{label},{label}->a", torch.eye(3), V), V)


@falls_back
@each(
    "args", [("i->ii", V), (V, [0], [0, 0]), (V, ["i"], ["i"]), (V, [-1]), ("i,i", V, V[1:]), ("i1", V), (V,)]
)
def test_under_the_patch_errors_are_torchs(args):
    with pytest.raises(Exception) as theirs:
        oracle(*args)
    with fasteinsum.patch(), pytest.raises(theirs.type) as ours:
        torch.einsum(*args)
    assert str(ours.value) == str(theirs.value)


def test_an_endless_sublist_is_refused_at_once():
    for sublist in range(10**10), itertools.count():
        with pytest.raises(fasteinsum.EinsumError, match="more labels than the limit"):
            fasteinsum.einsum(torch.ones(2), sublist)
    with fasteinsum.patch(), pytest.raises(fasteinsum.EinsumError, match="labels"):
        torch.einsum(torch.ones(2), range(10**10))
    with pytest.raises(fasteinsum.EinsumError, match="cannot sum over"):
        fasteinsum.tensordot(torch.ones(2), torch.ones(2), (range(10**10), range(10**10)))
