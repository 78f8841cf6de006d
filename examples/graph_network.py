"""Trains a graph network with attention, to find the communities of a random graph from a few known nodes."""

import time

import torch
from torch import nn

from fasteinsum import einsum

NODES, EDGES, COMMUNITIES, WIDTH = 20_000, 200_000, 8, 32
torch.manual_seed(0)

# Most edges stay within a community. A node's own features say little about which one it is in.
community = torch.arange(NODES) % COMMUNITIES
starts, ends = torch.randint(NODES, (2, EDGES))
ends = torch.where(torch.rand(EDGES) < 0.7, ends - ends % COMMUNITIES + community[starts], ends)
pairs = torch.stack([torch.cat([starts, ends]), torch.cat([ends, starts])])
graph = torch.sparse_coo_tensor(
    pairs, torch.ones(2 * EDGES), (NODES, NODES), check_invariants=True
).coalesce()
graph = einsum("ij,i->ij", graph, 1 / einsum("ij->i", graph))  # each row adds up to 1
features = torch.randn(NODES, WIDTH) + 0.3 * torch.randn(COMMUNITIES, WIDTH)[community]
is_known = torch.rand(NODES) < 0.05

first, keys, last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8), nn.Linear(WIDTH, COMMUNITIES)
optimizer = torch.optim.Adam([*first.parameters(), *keys.parameters(), *last.parameters()], 0.02)


def predict() -> torch.Tensor:
    hidden = einsum("ij,jd->id", graph, first(features)).relu()
    key = keys(hidden).sigmoid()
    # Each edge is weighed by how well the keys at its ends agree.
    return einsum("ij,ik,jk,jc->ic", graph, key, key, last(hidden))


start = time.perf_counter()
for _ in range(40):
    optimizer.zero_grad()
    nn.functional.cross_entropy(predict()[is_known], community[is_known]).backward()
    optimizer.step()
accuracy = (predict().argmax(1) == community)[~is_known].float().mean()
print(f"{accuracy:.1%} of the other nodes are right, after 40 steps in {time.perf_counter() - start:.1f} s")
