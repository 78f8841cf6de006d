"""DTensor operands, in real processes over gloo on loopback."""

import socket

from common import ROOT, each, linux, python, slow

pytestmark = [linux, slow]


def torchrun(script, processes, *words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node", processes, "--master-addr", "127.0.0.1", "--master-port", port]
    return python(
        "-m", "torch.distributed.run", *options, ROOT / script, *words, env={"GLOO_SOCKET_IFNAME": "lo"}
    ).stdout


@each("processes", [2, 4], ids=["1-D mesh", "2-D mesh"])
def test_placements_values_and_gradients(processes):
    assert torchrun("tests/sharded_worker.py", processes).count("checked") == processes


def test_example():
    assert "hidden: (Shard(dim=2),), output: (Partial(sum),)" in torchrun("examples/sharded_mlp.py", 2)


def test_two_processes_find_the_amplitude_that_one_does():
    alone = python(ROOT / "examples/random_circuit.py", "--depth", 8).stdout
    assert torchrun("examples/random_circuit.py", 2, "--depth", 8, "--distributed") == alone != ""
