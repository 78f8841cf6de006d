"""What the cases of kinds.py share."""

import contextlib

import torch

import fasteinsum


def under_patch(name, call, *others):
    """Timed inside one `with`, so that patching itself is not."""

    def ours():
        return call()

    ours.context = lambda: fasteinsum.patch(numpy=True, matmul=True)
    return name, ours, call, *others


def context_of(call):
    return getattr(call, "context", contextlib.nullcontext)()


def with_gradients(call, *leaves):
    """The first leaf's gradient, though all are computed."""
    seed = torch.randn_like(call())
    return lambda: torch.autograd.grad(call(), leaves, seed)[0]
