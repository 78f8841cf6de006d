"""Bad equations, shapes and arguments."""

import signal

import numpy as np
import pytest
import torch

import fasteinsum
from fasteinsum import EinsumError, einsum
from helpers import MM, both_routes, close, each, falls_back, in_child, linux, operands, rand, warm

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
    ("ij->ii", [(2, 3)]),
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
    "label -1": (ValueError, (V, [-1])),
    "equation None": (TypeError, (None, V)),
    "equation int": (TypeError, (3, V)),
    "operand None": (TypeError, ("i", None)),
    "operand float": (TypeError, ("i,", V, 2.0)),
    "operand ndarray": (TypeError, ("i,i", V, np.ones(3, "f"))),
    "list and tensor": (TypeError, ("i,i", [V], V)),
    "sublist of str": (TypeError, (V, ["i"])),
    "sublist of float": (TypeError, (V, [0.0])),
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
