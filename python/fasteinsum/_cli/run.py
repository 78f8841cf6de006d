"""Run an unchanged Python program with the contractions of torch and NumPy patched."""

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib.machinery
import os
import runpy
import sys
import types
import zipfile

from .._patch import patch
from .._report.profile import profile
from .._tune import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--profile] [--tune] [--no-numpy] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--profile", action="store_true", help="at exit, print what each einsum cost to stderr"
    )
    parser.add_argument("--tune", action="store_true", help="try our own kernels on a GPU")
    parser.add_argument("--no-numpy", action="store_true", help="leave NumPy and pyscf as they are")
    parser.add_argument("-m", dest="as_module", action="store_true", help="run a module, as python -m does")


def _fresh_main() -> types.ModuleType:
    """It stays in place for good, so that threads, pickle and exit handlers find the program's names."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def _start(target: str, as_module: bool) -> None:
    main = _fresh_main()
    holds_main = not as_module and (os.path.isdir(target) or zipfile.is_zipfile(target))
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(target))
    if holds_main:
        sys.path[0] = os.path.abspath(target)
    if as_module or holds_main:
        # What the interpreter itself calls for these; run_module would put __main__ back afterwards.
        runpy._run_module_as_main(target if as_module else "__main__", alter_argv=as_module)  # type: ignore[attr-defined]
        return
    path = os.path.abspath(target)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def run(parser: argparse.ArgumentParser, words: list[str]) -> None:
    split = next((n for n, word in enumerate(words) if not word.startswith("-")), len(words))
    arguments = parser.parse_args([word for word in words[:split] if word != "--"])
    if split == len(words):
        parser.error("name a script to run, or a module after -m")
    target, *rest = words[split:]
    if not arguments.as_module and not os.access(target, os.R_OK):
        parser.error(f"cannot open {target!r}: no such readable file")

    sys.argv = ["-m" if arguments.as_module else target, *rest]
    patch(numpy=not arguments.no_numpy)
    if arguments.tune:
        tune()
    if arguments.profile:
        recorded = profile().__enter__()
        atexit.register(lambda: print(recorded, file=sys.stderr))
    try:
        _start(target, arguments.as_module)
    except Exception as failure:
        # Report it as Python would have, without our two frames.
        trace = failure.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(failure), failure.with_traceback(trace), trace)
        sys.exit(1)
