"""Run by test_sharded.py in every process of a torchrun."""

import itertools
import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import fasteinsum
from common import calls_so_far
from helpers import close, oracle, rand, shapes_of

COLLECTIVES = ("gloo:", "c10d")
R, P = Replicate(), Partial()


def spread(tensor, mesh, placements):
    whole = distribute_tensor(tensor.detach(), mesh, [R if p == P else p for p in placements])
    share = whole.to_local()
    for mesh_dim, placement in enumerate(placements):
        share = share / mesh.size(mesh_dim) if placement == P else share
    return DTensor.from_local(
        share, mesh, placements, shape=whole.shape, stride=whole.stride()
    ).requires_grad_()


def check(mesh, eq, placements, result=None, communicates=None):
    ops = [rand(*shape, grad=True) for shape in shapes_of(eq, dict(b=4, i=3, j=5, k=40, l=2))]
    shards = [spread(t, mesh, p) for t, p in zip(ops, placements)]
    before = calls_so_far()
    with torch.profiler.profile() as trace:
        got = fasteinsum.einsum(eq, *shards)
    assert calls_so_far() == before + 1, (eq, placements)
    assert result is None or got.placements == tuple(result), (eq, placements, got.placements)
    assert communicates in (None, any(name in e.name for e in trace.events() for name in COLLECTIVES)), (
        eq,
        placements,
    )
    want, seed = oracle(eq, *ops), rand(*got.shape)
    close(got.full_tensor(), want)
    found = torch.autograd.grad(got.full_tensor(), shards, seed)
    close([g.full_tensor() for g in found], list(torch.autograd.grad(want, ops, seed)))


dist.init_process_group("gloo")
torch.manual_seed(0)
BMM = "bij,bjk->kib"
if dist.get_world_size() == 2:
    line = init_device_mesh("cpu", (2,))
    check(line, BMM, [[Shard(0)], [Shard(0)]], [Shard(2)], False)
    check(line, BMM, [[Shard(1)], [R]], [Shard(1)], False)
    check(line, BMM, [[R], [Shard(2)]], [Shard(0)], False)
    check(line, BMM, [[Shard(2)], [Shard(1)]], [P], False)
    check(line, BMM, [[Shard(2)], [R]], [P], False)
    check(line, BMM, [[P], [R]], [P], False)
    check(line, "ij,jk,kl->l", [[Shard(0)], [R], [R]], [P], False)
    check(
        line, BMM, [[Shard(1)], [Shard(2)]], [Shard(0)], True
    )  # the left operand is the smaller, so it moves
    check(line, "ii,ij->j", [[Shard(0)], [R]], [R], True)
    for pair in itertools.product([R, P, Shard(0), Shard(1), Shard(2)], repeat=2):
        check(line, BMM, [[p] for p in pair])
else:
    grid = init_device_mesh("cpu", (2, 2))
    check(grid, BMM, [[Shard(0), Shard(2)], [Shard(0), Shard(1)]], [Shard(2), P], False)
    check(grid, BMM, [[Shard(1), R], [R, Shard(2)]], [Shard(1), Shard(0)], False)
    check(grid, BMM, [[Shard(2), Shard(2)], [Shard(1), Shard(1)]], [P, P], False)
    check(grid, BMM, [[Shard(1), Shard(0)], [Shard(2), Shard(1)]], None, True)
print("checked", flush=True)
dist.destroy_process_group()
os._exit(0)  # examples/sharded_mlp.py gives the reason
