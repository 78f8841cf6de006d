#!/usr/bin/env python3
"""Time whole programs, unchanged, with and without the patch. Needs the `programs` extra.

    python bench/programs.py                  # all of them
    python bench/programs.py dmrg pyscf       # those whose names contain a word

A program is a function that prepares its data and returns the step to time. It runs in two processes, one
plain and one patched, whose results must agree. They take short turns, each stopped while the other runs, so
that both meet the same noise. A figure is the median of plain time over patched time, with its quartiles.
"""

import argparse
import multiprocessing
import os
import runpy
import signal
import statistics
import string
import sys
import time
import warnings

import numpy
import torch
from torch.func import grad, jacrev, vmap


def circuit(apply, qubits=20):
    def unitary(n):
        return torch.linalg.qr(torch.randn(2**n, 2**n, dtype=torch.complex64))[0].reshape([2] * 2 * n)

    wires = [
        w
        for layer in range(2)
        for w in [*([q] for q in range(qubits)), *([q, q + 1] for q in range(layer, qubits - 1, 2))]
    ]
    gates = [(unitary(len(w)), w) for w in wires]

    def step():
        state = torch.zeros([2] * qubits, dtype=torch.complex64)
        state.view(-1)[0] = 1
        for gate, on in gates:
            state = apply(state, gate, on)
        return state.reshape(-1)

    return step


def program_circuit_einsum():
    def apply(state, gate, on):
        old, new = string.ascii_letters[: state.dim()], string.ascii_letters[state.dim() :][: len(on)]
        result = "".join(new[on.index(q)] if q in on else label for q, label in enumerate(old))
        return torch.einsum(f"{new}{''.join(old[q] for q in on)},{old}->{result}", gate, state)

    return circuit(apply)


def program_circuit_tensordot():
    def apply(state, gate, on):
        return torch.tensordot(gate, state, (list(range(len(on), 2 * len(on))), on)).movedim(
            list(range(len(on))), on
        )

    return circuit(apply)


def program_dmrg_tensordot():
    left, right = torch.randn(2, 96, 5, 96, dtype=torch.float64)
    site, start = torch.randn(5, 5, 2, 2, dtype=torch.float64), torch.randn(96, 2, 2, 96, dtype=torch.float64)

    def step():
        x = start
        for _ in range(20):
            x = torch.tensordot(torch.tensordot(left, x, ([2], [0])), site, ([1, 2], [0, 3]))
            x = torch.tensordot(torch.tensordot(x, site, ([3, 1], [0, 3])), right, ([3, 1], [1, 2]))
            x = x / x.norm()
        return x

    return step


def program_quimb_lattice():
    import cotengra
    import quimb.tensor

    inputs, output, shapes, sizes = cotengra.utils.lattice_equation([8, 8], d_min=5, d_max=5)
    tree = cotengra.array_contract_tree(inputs, output, sizes, optimize="greedy").subtree_reconfigure()
    tensors = [
        quimb.tensor.Tensor(torch.rand(shape, dtype=torch.float64) * 0.2, inds=i)
        for shape, i in zip(shapes, inputs, strict=True)
    ]
    network = quimb.tensor.TensorNetwork(tensors)
    return lambda: network.contract(all, optimize=tree)


def coupled_cluster(make, basis):
    from pyscf import gto, scf

    solver = make(scf.RHF(gto.M(atom="N 0 0 0; N 0 0 1.1", basis=basis, verbose=0)).run(conv_tol=1e-12))
    integrals = solver.ao2mo()
    _, singles, doubles = solver.init_amps(integrals)
    return lambda: solver.energy(*solver.update_amps(singles, doubles, integrals), integrals)


def program_pyscf_gccsd():
    from pyscf import cc, scf

    return coupled_cluster(lambda field: cc.GCCSD(scf.addons.convert_to_ghf(field)), "cc-pvdz")


def program_pyscf_rccsd():
    from pyscf import cc

    return coupled_cluster(cc.CCSD, "cc-pvtz")


def program_numpy_fock():
    integrals, (orbitals, density) = numpy.random.randn(48, 48, 48, 48), numpy.random.randn(2, 48, 48)

    def step():
        for _ in range(5):
            fock = 2 * numpy.einsum("pqrs,rs->pq", integrals, density) - numpy.einsum(
                "prqs,rs->pq", integrals, density
            )
        return fock + numpy.einsum(
            "pi,qj,pqrs,rk,sl->ijkl", orbitals, orbitals, integrals, orbitals, orbitals, optimize=True
        )

    return step


def program_e3nn_scripted():
    import e3nn
    from e3nn import o3

    e3nn.set_optimization_defaults(jit_mode="script")
    features, harmonics = o3.Irreps("32x0e+32x1o+32x2e"), o3.Irreps.spherical_harmonics(2)
    paths = [
        (i, j, c)
        for i, (_, a) in enumerate(features)
        for j, (_, b) in enumerate(harmonics)
        for c in a * b
        if c in features
    ]
    product = o3.TensorProduct(
        features,
        harmonics,
        o3.Irreps([(32, c) for *_, c in paths]),
        [(i, j, n, "uvu", True) for n, (i, j, _) in enumerate(paths)],
        shared_weights=False,
        internal_weights=False,
    )
    x, offsets = torch.randn(4000, features.dim), torch.randn(4000, 3, requires_grad=True)
    weights = torch.randn(4000, product.weight_numel, requires_grad=True)
    return lambda: torch.autograd.grad(
        product(x, o3.spherical_harmonics(harmonics, offsets, True), weights).square().sum(),
        (offsets, weights),
    )[0]


def program_per_sample_gradients():
    weights, samples = {name: torch.randn(128, 4, 32) * 0.05 for name in "qkvo"}, torch.randn(32, 64, 128)

    def loss(weights, x):
        q, k, v = (torch.einsum("sc,chd->shd", x, weights[name]) for name in "qkv")
        mixed = torch.einsum("hst,thd->shd", torch.einsum("shd,thd->hst", q, k).softmax(-1), v)
        return torch.einsum("shd,chd->sc", mixed, weights["o"]).square().mean()

    return lambda: vmap(grad(loss), (None, 0))(weights, samples)["q"]


def program_vmap_elements():
    operands = torch.randn(20000, 8, 3, 3), torch.randn(20000, 8, 3), torch.rand(20000, 8)
    return lambda: vmap(lambda *xs: torch.einsum("qij,qj,q->i", *xs))(*operands)


def program_vmap_jacobians():
    form, points = torch.randn(24, 24, 24) * 0.1, torch.randn(256, 24)
    return lambda: vmap(jacrev(lambda z: torch.einsum("ijk,j,k->i", form, z, z).tanh()))(points)


def attention(q, k, v):
    return torch.einsum("bhij,bjhd->bihd", (torch.einsum("bihd,bjhd->bhij", q, k) / 8).softmax(-1), v)


def program_attention_eager():
    operands = torch.randn(3, 2, 1024, 8, 64)
    return lambda: attention(*operands)


def program_attention_compiled():
    operands, compiled = torch.randn(3, 2, 1024, 8, 64), torch.compile(attention)
    return lambda: compiled(*operands)


def programs_in(file):
    return {
        name[8:]: x
        for name, x in (runpy.run_path(file) if file else globals()).items()
        if name.startswith("program_")
    }


def serve(file, name, patched, pipe):
    """Send the step's result, then its best time in each turn that is asked for."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    numpy.random.seed(0)
    if patched:
        import fasteinsum

        fasteinsum.patch(numpy=True, matmul=True)
    step = programs_in(file)[name]()
    pipe.send(torch.as_tensor([step() for _ in range(3)][-1]).detach().numpy())
    while pipe.recv():
        times = []
        while len(times) < 2 or sum(times) < 0.1:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        pipe.send(min(times))


def paired_times(file, name, turns):
    """(plain, patched) seconds for each turn of one pair of processes."""
    context, workers = multiprocessing.get_context("spawn"), []

    def turn(process, pipe):
        os.kill(process.pid, signal.SIGCONT)
        pipe.send(True)
        seconds = pipe.recv()
        os.kill(process.pid, signal.SIGSTOP)
        return seconds

    try:
        for patched in (False, True):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(file, name, patched, theirs))
            process.start()
            theirs.close()
            workers.append((process, ours))
        expected, result = (pipe.recv() for _, pipe in workers)
        assert numpy.linalg.norm(result - expected) <= 1e-3 * numpy.linalg.norm(expected), (
            f"{name}: the results differ"
        )
        return [[turn(*worker) for worker in workers] for _ in range(turns + 1)][1:]
    finally:
        for process, _ in workers:
            process.kill()
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--file", help="take the programs from this file")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of processes")
    parser.add_argument("--need", type=float, default=0, help="least geometric mean")
    parser.add_argument("--worst", type=float, default=0, help="least single ratio")
    args = parser.parse_args()
    ratios = {}
    for name in (name for name in programs_in(args.file) if any(word in name for word in args.words)):
        pairs = [pair for _ in range(args.rounds) for pair in paired_times(args.file, name, turns=5)]
        low, ratios[name], high = statistics.quantiles(plain / patched for plain, patched in pairs)
        plain, patched = map(statistics.median, zip(*pairs, strict=True))
        times = f"{plain * 1e3:9.1f} ms {patched * 1e3:9.1f} ms"
        print(f"  {name:24} {times} {ratios[name]:6.2f}x  ({low:.2f}-{high:.2f})", flush=True)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    print(f"{len(ratios)} programs: {mean:.2f}x (worst {ratios[worst]:.2f} {worst})")
    return mean < args.need or ratios[worst] < args.worst


if __name__ == "__main__":
    sys.exit(main())
