"""A linear-chain CRF: its partition function, marginals and Viterbi path from one contraction."""

import itertools

import torch

import fasteinsum

LENGTH, TAGS = 6, 4
torch.manual_seed(0)
emissions, transitions = torch.randn(LENGTH, TAGS, requires_grad=True), torch.randn(TAGS, TAGS)
transitions[0, 1] = -torch.inf  # a forbidden pair of tags


def score(semiring: str) -> torch.Tensor:
    """Label t is the tag at position t, and all of them are summed."""
    factors = [(emissions[t], [t]) for t in range(LENGTH)] + [
        (transitions, [t - 1, t]) for t in range(1, LENGTH)
    ]
    return fasteinsum.einsum(*itertools.chain(*factors), [], semiring=semiring)


log_partition = score("log")
(marginals,) = torch.autograd.grad(log_partition, emissions)
(on_best_path,) = torch.autograd.grad(score("max_plus"), emissions)
viterbi = on_best_path.argmax(1)
print(f"log Z = {log_partition:.4f}\nViterbi path: {viterbi.tolist()}\nMarginals:\n{marginals}")

paths = torch.cartesian_prod(*[torch.arange(TAGS)] * LENGTH)
scores = emissions[torch.arange(LENGTH), paths].sum(1) + transitions[paths[:, :-1], paths[:, 1:]].sum(1)
torch.testing.assert_close(log_partition, scores.logsumexp(0))
torch.testing.assert_close(marginals, (scores.softmax(0)[:, None, None] * torch.eye(TAGS)[paths]).sum(0))
assert torch.equal(viterbi, paths[scores.argmax()])
print(f"This agrees with all {len(paths)} paths, one by one.")
