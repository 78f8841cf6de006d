"""One amplitude of a random circuit on 36 qubits, whose state vector would take 512 GiB.

python examples/random_circuit.py
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/random_circuit.py --distributed
"""

import argparse
import itertools

import cotengra
import torch
import torch.distributed as dist

import fasteinsum

parser = argparse.ArgumentParser()
parser.add_argument("--depth", type=int, default=12, help="layers of gates")
parser.add_argument("--memory-limit", default="256MiB", help="for each process")
parser.add_argument("--distributed", action="store_true", help="share the slices among torchrun's processes")
args = parser.parse_args()


def random_circuit(side):
    """Random gates on two qubits. The layers take turns among four ways to pair neighbours on a grid."""
    torch.manual_seed(0)  # so that every process draws the same circuit
    grid = torch.arange(side * side).view(side, side)
    for layer in range(args.depth):
        lines = (grid.T if layer % 2 else grid).tolist()
        for line, start in itertools.product(lines, range(layer // 2 % 2, side - 1, 2)):
            unitary = torch.linalg.qr(torch.randn(4, 4, dtype=torch.complex64)).Q
            yield unitary.reshape(2, 2, 2, 2), line[start], line[start + 1]


def network(side):
    """The tensors of <0|circuit|0>, and their terms. Each stretch of a qubit's wire is a label."""
    labels = map(cotengra.get_symbol, itertools.count())
    zero, wires = torch.tensor([1, 0], dtype=torch.complex64), [next(labels) for _ in range(side * side)]
    tensors, terms = [zero] * len(wires), list(wires)
    for gate, a, b in random_circuit(side):
        before = wires[a] + wires[b]
        wires[a], wires[b] = next(labels), next(labels)
        tensors.append(gate)
        terms.append(wires[a] + wires[b] + before)
    return tensors + [zero] * len(wires), terms + wires


def amplitude(side, progress=False):
    tensors, terms = network(side)
    equation = ",".join(terms) + "->"
    if not args.distributed:
        return fasteinsum.einsum(equation, *tensors, memory_limit=args.memory_limit, progress=progress)

    # The search is seeded, so every process finds the same path, and cuts the same wires.
    path = fasteinsum.plan(equation, *tensors, memory_limit=args.memory_limit).path
    tree = cotengra.ContractionTree.from_path(terms, "", dict.fromkeys("".join(terms), 2), path=path)
    tree.slice_(target_slices=dist.get_world_size(), seed=0)
    total = torch.zeros((), dtype=torch.complex64)
    for number in range(dist.get_rank(), tree.nslices, dist.get_world_size()):
        pieces = tree.slice_arrays(tensors, number)
        total += fasteinsum.einsum(
            tree.get_eq_sliced(), *pieces, optimize=path, memory_limit=args.memory_limit
        )
    dist.all_reduce(torch.view_as_real(total))
    return total


def amplitude_by_state_vector(side):
    state = torch.zeros([2] * side**2, dtype=torch.complex64)
    state.view(-1)[0] = 1
    for gate, a, b in random_circuit(side):
        state = torch.tensordot(gate, state, ([2, 3], [a, b])).movedim((0, 1), (a, b))
    return state.flatten()[0]


if args.distributed:
    dist.init_process_group("gloo")
torch.testing.assert_close(amplitude(4), amplitude_by_state_vector(4), rtol=1e-3, atol=0)
found = amplitude(6, progress=True)
if not args.distributed or dist.get_rank() == 0:
    print(f"16 qubits agree with a state vector. The amplitude on 36 is {found:.3e}.")
if args.distributed:
    dist.destroy_process_group()
