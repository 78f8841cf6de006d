"""Activation checkpointing."""

import contextlib

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fasteinsum
from common import each, falls_back
from fasteinsum import einsum
from helpers import Functions, Operators, agree, both_routes, grads, operands

pytestmark = both_routes


def checkpointed(fn, around=contextlib.nullcontext, **options):
    ops = operands("bij,jk,kl", grad=True)
    block = lambda x, y, z: fn("bik,kl->bl", fn("bij,jk->bik", x, y).tanh(), z)
    with around():
        out = checkpoint(block, *ops, **options)
    out.square().sum().backward()
    return [out] + [t.grad for t in ops]


@each("reentrant", [False, True])
@falls_back
def test_checkpoint(reentrant):
    agree(lambda fn: checkpointed(fn, use_reentrant=reentrant))


@falls_back
def test_selective_checkpoint():
    contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])
    agree(lambda fn: checkpointed(fn, use_reentrant=False, context_fn=contexts))


@each("mode", [Functions, Operators, lambda: torch.device("cpu")], ids=["fn", "op", "device"])
@falls_back
def test_checkpoint_when_only_the_forward_pass_is_under_a_mode(mode):
    """Recomputation must save the same tensors, even if it takes another route."""
    agree(lambda fn: checkpointed(fn, mode, use_reentrant=False))


@falls_back
@each("patched", [False, True])
@each("mode", [Functions, Operators], ids=["fn", "op"])
@each("under_mode", ["forward", "backward"])
def test_checkpoint_when_one_pass_is_under_a_mode(under_mode, mode, patched):
    def scenario(fn):
        ops = operands("bij,jk,kl", grad=True)
        block = lambda x, y, z: fn("bik,kl->bl", fn("bij,jk->bik", x, y).tanh(), z)
        with mode() if under_mode == "forward" else contextlib.nullcontext():
            out = checkpoint(block, *ops, use_reentrant=False)
        with mode() if under_mode == "backward" else contextlib.nullcontext():
            return grads(out, ops)

    def through_the_patch(fn):
        with fasteinsum.patch() if fn is einsum else contextlib.nullcontext():
            return scenario(torch.einsum)

    agree(through_the_patch if patched else scenario)
