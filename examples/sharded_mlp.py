"""A tensor-parallel MLP whose two einsums need no communication.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_mlp.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import fasteinsum

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
x, up, down = torch.randn(4, 32, 64), torch.randn(64, 256) / 8, torch.randn(256, 64) / 16

hidden = fasteinsum.einsum(
    "bsd,df->bsf", distribute_tensor(x, mesh, [Replicate()]), distribute_tensor(up, mesh, [Shard(1)])
)
y = fasteinsum.einsum("bsf,fd->bsd", hidden.relu(), distribute_tensor(down, mesh, [Shard(0)]))

difference = (y.full_tensor() - (x @ up).relu() @ down).abs().max()  # the only all-reduce
if dist.get_rank() == 0:
    print(f"hidden: {hidden.placements}, output: {y.placements}")
    print(f"difference from one process: {difference:.0e}", flush=True)
dist.destroy_process_group()
# With or without fasteinsum, a mesh keeps gloo's threads alive. One that frees a tensor while Python
# shuts down aborts the process, so leave before that.
os._exit(0)
