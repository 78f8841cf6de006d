"""The command line."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fasteinsum
from common import each, falls_back, python, slow
from fasteinsum import einsum
from fasteinsum._cli import bench, device_report, main, peers, workbench
from fasteinsum._cli.arguments import parse_shapes
from fasteinsum._extension import engine
from helpers import MM


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fasteinsum", *map(str, words)])
        main()
        return capsys.readouterr().out

    return run


@each(
    "typed",
    [
        "16x4096x40",
        "16,4096,40",
        "(16, 4096, 40)",
        "16×4096×40",
        "[16,4096,40],",
        "16 X 4096 X 40",
        "torch.Size([16, 4096, 40])",
        "16, 4096, 40",
    ],
)
def test_shapes_as_people_type_them(typed):
    want = ((16, 4096, 40), (), (7,), (16, 4096, 40))
    assert parse_shapes([typed, "()", "(7,)", typed]) == want
    assert parse_shapes([*typed.split(), "()", "(7,)", *typed.split()]) == want


def test_explain_prints_the_plan_and_draws_it(command, tmp_path):
    text = command("explain", "ij,jk,k->i", "90x80", "--plot", tmp_path / "tree.svg", "80x70", "70")
    assert text.startswith(str(fasteinsum.plan("ij,jk,k->i", (90, 80), (80, 70), (70,))) + "\nTime: about ")
    assert "80x70" in (tmp_path / "tree.svg").read_text()


@each("equation, shape", [("ij->i", "100x100:10000000x1"), ("ii->", "30000x30000")])
def test_explain_does_not_charge_for_elements_that_are_not_read(command, equation, shape):
    assert re.search(r"Time: about [\d.]+ us", command("explain", equation, shape))


@falls_back  # for the reference result
def test_bench_checks_and_times(command, tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "installed", lambda device: ["torch", "numpy"])
    table = command(
        "bench",
        MM,
        "8x9",
        "9x7",
        "--dtype",
        "bf16",
        "--json",
        tmp_path / "b.json",
        "--plot",
        tmp_path / "b.png",
    )
    (case,) = json.loads((tmp_path / "b.json").read_text())["cases"]
    assert (
        case["right"]
        and list(case["seconds"]) == ["fasteinsum", "torch"]
        and list(case["skipped"]) == ["numpy"]
    )
    assert " ok " in table and (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr(workbench, "einsum", lambda *args, **_: 2 * einsum(*args))
    with pytest.raises(SystemExit, match="off by more"):
        command("bench", MM, "8x9", "9x7")


def test_explain_shows_torchs_path_beside_ours(command):
    *_, ours, theirs = command(
        "explain", "ij,jk,k->i", "90x80", "80x70", "70", "--optimize", "False"
    ).splitlines()
    assert ours.startswith("Our path:     ij,jk->ik  k,ik->i (510 k products")
    assert theirs == "torch's path: jk,k->j  ij,j->i (12.8 k products, largest intermediate 320 B)"


def test_paths_spell_operands_as_they_were_typed(command):
    assert "torch's path: bjd,bje->" in command("explain", "bid,bjd,bje->bie", *["2x90x4"] * 3)


def test_the_estimate_grows_with_the_work(command):
    def estimate(side, *options):
        return command("explain", MM, *[f"{side}x{side}"] * 2, *options).splitlines()[-2]

    assert [estimate(side).split()[3] for side in (4, 2000, 60000)] == ["us", "ms", "s"]
    assert "no model of cuda" in estimate(4, "--device", "cuda")


@falls_back  # for the reference result
def test_bench_takes_strides_and_backward(command, monkeypatch):
    seen = []
    monkeypatch.setattr(peers, "einsum", lambda *args: seen.append(args[1:]) or einsum(*args))
    words = "bench", MM, "8x9:1x8", "(9,", "7)", ":", "(0,", "2)", "--backward", "--json"
    (case,) = json.loads(command(*words))["cases"]
    assert [(x.stride(), x.requires_grad) for x in seen[-1]] == [((1, 8), True), ((0, 2), True)]
    assert case["right"] and list(case["spread"]) == ["fasteinsum", "torch", "opt_einsum"]

    monkeypatch.setattr(workbench, "einsum", lambda *args, **_: 2 * einsum(*args) - einsum(*args).detach())
    with pytest.raises(SystemExit, match="off by more"):  # only in its gradients
        command(*words)


@falls_back
@each("timings, spread, warns", [([1, 1.05, 1.1], "(5%)", False), ([1, 1.5, 2], "(50%)", True)])
def test_bench_shows_the_spread_and_warns_of_noise(timings, spread, warns, monkeypatch, capsys):
    monkeypatch.setattr(peers, "installed", lambda device: ["torch"])
    monkeypatch.setattr(peers, "timings", lambda *_: timings)
    monkeypatch.setattr(sys, "argv", ["fasteinsum", "bench", MM, "2x2", "2x2"])
    main()
    printed = capsys.readouterr()
    assert printed.out.count(spread) == 2 and ("noisy" in printed.err) == warns


def test_info(command):
    text = command("info")
    assert all(
        word in text for word in [torch.__version__, "loaded", engine.machine()["instruction_set"], "threads"]
    )


@each(
    "words, cause",
    [
        ([], "required"),
        (["explian"], "invalid choice"),
        (["explain", MM], "give a shape"),
        (["explain", "ij,jk-", "2x3", "3x4"], "in quotes"),
        (["explain", MM, "2x3", "4x5"], "label 'j' has size 3"),
        (["explain", "ij,jk→ik", "2x3", "3x4"], "Type '->'"),
        (["explain", MM, "2x3", "3xfour"], "not a shape"),
        (["explain", "ij", "9999999999x9999999999"], "2^58"),
        (["explain", "i", "2", "--dtype", "real"], "not one of"),
        (["explain", "i", "2", "--memory-limit", "lots"], "no amount"),
        (["explain", "i", "2", "--plot", "no/such/folder.png"], "cannot write"),
        (["bench", "i", "2", "--device", "tpu"], "not one of"),
        (["explain", "i", ""], "give a shape"),
        (["explain", "i", "2", "--memory-limit", "1e308TB"], "no amount"),
        (["explain", "i\udcff", "2x2"], "U+DCFF"),
        (["explain", "i", "2", "--a\nb"], "unrecognized"),
        (["explain", "ij", "2x3:1"], "one stride for each axis"),
        (["explain", "ij", ":1x2"], "one stride for each axis"),
        (["bench", "ij", "2x3:"], "one stride for each axis"),
        (["bench", "i->", "2", "--backward", "--dtype", "int32"], "floating-point"),
        (["run", "-c"], "code after -c"),
        (["run", "-m", "-c", "x"], "not allowed with"),
        (["run"], "name a script"),
        (["run", "missing.py"], "cannot open"),
    ],
)
def test_a_mistake_gets_one_line(words, cause, command, capsys):
    with pytest.raises(SystemExit) as caught:
        command(*words)
    (line,) = capsys.readouterr().err.splitlines()
    assert caught.value.code == 2 and cause in line


PROGRAM = """
import atexit, pickle, sys, torch
class Own: pass
atexit.register(lambda: print(len(pickle.dumps(Own()))))
print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()))
print(torch.einsum("i,i", torch.ones(3), torch.ones(3)))
if "raise" in sys.argv: raise KeyError(1)
sys.exit(3)
"""


@slow
@each(
    "words",
    [
        ["app/__main__.py", "--profile", "-m", "a b"],
        ["app/__main__.py", "raise"],
        ["-m", "app", "-h"],
        ["app"],
    ],
    ids=str,
)
def test_run_is_like_plain_python(words, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(PROGRAM)
    plain = python(*words, cwd=tmp_path, check=False)
    ours = python("-m", "fasteinsum", "run", "--profile", *words, cwd=tmp_path, check=False)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.startswith(plain.stderr) and "app/__main__.py:6" in ours.stderr


@each("flags, calls", [([], "1"), (["--no-numpy"], "0")])
def test_run_patches_numpy_unless_told_not_to(flags, calls, tmp_path):
    (tmp_path / "a.py").write_text(
        "import numpy, fasteinsum\nnumpy.einsum('i,i', [1], [2])\nprint(fasteinsum.cache_info().misses)"
    )
    assert python("-m", "fasteinsum", "run", *flags, tmp_path / "a.py").stdout.strip() == calls


@slow
def test_run_takes_code_as_python_does():
    words = "-c", "-1; " + PROGRAM.lstrip().replace("__file__, ", ""), "--profile", "raise"
    plain, ours = (
        python(*words, check=False),
        python("-m", "fasteinsum", "run", "--profile", *words, check=False),
    )
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.startswith(plain.stderr) and "<string>:5 " in ours.stderr


@slow
def test_run_takes_a_console_script(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import torch\ndef test(): assert not torch.einsum('i->', torch.ones(2))"
    )
    done = python("-m", "fasteinsum", "run", "--profile", "pytest", "-q", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "1 failed" in done.stdout and "test_it.py:2" in done.stderr


@slow
def test_bench_writes_its_json_though_the_tables_reader_has_gone(tmp_path):
    read, write = os.pipe()
    os.close(read)
    words = "-u", "-m", "fasteinsum", "bench", "i,i", "4", "4", "--backward", "--json", tmp_path / "b.json"
    subprocess.run([sys.executable, *words], stdout=write, check=True)
    assert json.loads((tmp_path / "b.json").read_text())["cases"][0]["right"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (file := tmp_path / "b.json").write_text("old")
    with pytest.raises(UnicodeError):
        bench.write_whole(file, "\ud800")
    assert file.read_text() == "old" and list(tmp_path.iterdir()) == [file]


@each("module", ["statistics", "argparse"])
def test_run_finds_the_programs_own_module_first(module, tmp_path):
    (tmp_path / f"{module}.py").write_text("OWNER = 'program'")
    (tmp_path / "main.py").write_text(f"import numpy, {module}; print({module}.OWNER)")
    assert python("-m", "fasteinsum", "run", "--compare", tmp_path / "main.py").stdout == "program\n"


@each("module", ["dataclasses", "argparse"])
def test_a_module_in_the_working_folder_does_not_stand_in_for_ours(module, tmp_path):
    (tmp_path / f"{module}.py").write_text("OWNER = 'program'")
    (tmp_path / "main.py").write_text(f"import {module}; print({module}.OWNER)")
    assert python("-m", "fasteinsum", "run", "--compare", "main.py", cwd=tmp_path).stdout == "program\n"


WORKERS = """
import multiprocessing, sys, numpy

def calls_in_worker(_):
    numpy.einsum("ij,jk", *numpy.ones((2, 9, 9)))
    return sum(sys.modules["fasteinsum"].cache_info()[:2])

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(pool.map(calls_in_worker, [0]))
"""


@slow
@each("method", ["spawn", "forkserver"])
def test_run_patches_workers(method, tmp_path):
    (tmp_path / "a.py").write_text(WORKERS)
    assert python("-m", "fasteinsum", "run", tmp_path / "a.py", method).stdout.strip() == "[1]"


POOLS = {
    "concurrent.futures": "concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))"
    ".map(calls_in_worker, [0])",
    "joblib": "joblib.Parallel(2)([joblib.delayed(calls_in_worker)(0)])",
    "dask": "dask.compute(dask.delayed(calls_in_worker)(0), scheduler='processes', num_workers=1)",
}


@slow
@each("library", POOLS)
def test_run_patches_the_workers_of_other_pools(library, tmp_path):
    program = WORKERS.partition("    with ")[0] + f"    import {library}\n    print(*{POOLS[library]})"
    (tmp_path / "a.py").write_text(program)
    assert python("-m", "fasteinsum", "run", tmp_path / "a.py").stdout.strip() == "1"


@each("semiring", ["log", "min_plus"])
def test_semirings(semiring, command):
    assert semiring in command("explain", MM, "30x40", "40x50", "--semiring", semiring)
    table = command("bench", MM, "30x40", "40x50", "--semiring", semiring, "--backward")
    assert "broadcast" in table and " ok " in table


@falls_back
def test_the_report_names_what_is_wrong_or_slower(command, monkeypatch, tmp_path):
    cases = [
        device_report.Case(name, MM, ((n, n), (n, n)))
        for name, n in [("sound", 3), ("sluggish", 4), ("amiss", 5)]
    ]
    monkeypatch.setattr(device_report, "CASES", cases)
    monkeypatch.setattr(peers, "ROUNDS", 1)
    monkeypatch.setattr(workbench, "einsum", lambda eq, a, b, **_: einsum(eq, a, b) + (len(a) == 5))
    times = itertools.cycle([1, 2, 2, 1, 1, 2])
    monkeypatch.setattr(peers, "timings", lambda *_: [next(times)])
    with pytest.raises(SystemExit, match="wrong"):
        command("bench", "--report", tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert torch.__version__ in text and "| sound" in text and "- sound" not in text
    assert "- sluggish, with backward: slower" in text and "- amiss, forward: wrong" in text


@slow
@each("method", ["spawn", "forkserver"])
@each("module, folder", [("statistics", "."), ("argparse", "."), ("numbers", "."), ("fractions", "lib")])
def test_a_worker_finds_the_programs_own_module_too(module, folder, method, tmp_path):
    (tmp_path / folder / module).mkdir(parents=True)
    (tmp_path / folder / module / "__init__.py").write_text("OWNER = 'program'")
    (tmp_path / "main.py").write_text(f"""
import multiprocessing, sys
sys.path.insert(0, {str(tmp_path / folder)!r})
import {module}
def work():
    return {module}.OWNER, "fasteinsum" in sys.modules
if __name__ == "__main__":
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        print(pool.apply_async(work).get(60))
""")
    command = Path(sys.executable).with_name("fasteinsum")
    assert python(command, "run", "main.py", cwd=tmp_path).stdout.strip() == "('program', True)"


@slow
def test_a_worker_keeps_the_modules_that_python_gave_it(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "signal.py").write_text("OWNER = 'program'")
    (tmp_path / "main.py").write_text("""
import multiprocessing.pool, signal, sys
def work():
    return hasattr(signal, "OWNER")
if __name__ == "__main__":
    sys.path.insert(0, "lib")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply_async(work).get(60))
""")
    assert python("-m", "fasteinsum", "run", "main.py", cwd=tmp_path).stdout.strip() == "False"
