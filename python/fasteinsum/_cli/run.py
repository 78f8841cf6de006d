"""Run an unchanged Python program with the contractions of torch and NumPy patched."""

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib.machinery
import os
import runpy
import sys
import sysconfig
import time
import types
import zipfile
from typing import Any

from .._core.equation import EinsumError
from .._report.comparison import Comparison
from .._report.profile import Profile
from . import own_modules, workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | COMMAND | -m MODULE | -c CODE) [ARGS ...]"
    parser.add_argument(
        "--profile", action="store_true", help="at exit, print what each einsum cost to stderr"
    )
    parser.add_argument(
        "--compare", action="store_true", help="at exit, print what each einsum gained to stderr"
    )
    parser.add_argument("--memory-limit", metavar="AMOUNT", help="for each contraction, such as 256MiB")
    parser.add_argument(
        "--matmul",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="take linear layers, @ and dot as well",
    )
    parser.add_argument("--tune", action="store_true", help="try our own kernels on a GPU")
    parser.add_argument("--no-numpy", action="store_true", help="leave NumPy, pyscf and cotengra as they are")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("-m", dest="start", action="store_const", const=_start_module, help="as python -m")
    kinds.add_argument("-c", dest="start", action="store_const", const=_start_code, help="as python -c")


def _fresh_main() -> types.ModuleType:
    """It stays in place for good, so that threads, pickle and exit handlers find the program's names."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def _search_first(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
        own_modules.prefer_those_on(sys.path)


def _run_as_main(module: str, alter_argv: bool) -> None:
    # What the interpreter itself calls; run_module would put __main__ back afterwards.
    runpy._run_module_as_main(module, alter_argv)  # type: ignore[attr-defined]


def _start_module(name: str, main: types.ModuleType) -> None:
    sys.argv[0] = "-m"
    _search_first(os.getcwd())
    _run_as_main(name, alter_argv=True)


def _start_code(code: str, main: types.ModuleType) -> None:
    sys.argv[0] = "-c"
    _search_first("")
    exec(compile(code, "<string>", "exec", dont_inherit=True), vars(main))


def _start_script(target: str, main: types.ModuleType) -> None:
    path = os.path.abspath(target)
    if os.path.isdir(path) or zipfile.is_zipfile(path):
        sys.path[0] = path
        own_modules.prefer_those_on(sys.path)
        return _run_as_main("__main__", alter_argv=False)
    _search_first(os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _commands_named(name: str) -> Any:
    from importlib import metadata  # which brings many modules that a program may have its own of

    return metadata.entry_points(group="console_scripts", name=name)


def _start_command(name: str, main: types.ModuleType) -> None:
    command = _commands_named(name)[name]
    _search_first(sysconfig.get_path("scripts"))
    sys.exit(command.load()())


def run(parser: argparse.ArgumentParser, words: list[str]) -> None:
    is_target = [
        before == "-c" or not (word.startswith("-") or before == "--memory-limit")
        for before, word in zip(["", *words], words, strict=False)
    ]
    split = [*is_target, True].index(True)
    arguments = parser.parse_args([word for word in words[:split] if word != "--"])
    if split == len(words):
        parser.error("name a script or a command to run, a module after -m, or code after -c")
    sys.argv = words[split:]
    target = sys.argv[0]
    start = arguments.start or (_start_script if os.access(target, os.R_OK) else _start_command)
    if start is _start_command and not _commands_named(target):
        parser.error(
            f"cannot open {target!r}: no such readable file, nor a command of an installed Python package"
        )

    options = {
        "numpy": not arguments.no_numpy,
        "matmul": arguments.matmul,
        "memory_limit": arguments.memory_limit,
    }
    try:
        workers.start(options, arguments.tune, list(sys.path))
    except EinsumError as mistake:
        parser.error(str(mistake))
    if arguments.compare or arguments.profile:
        import tabulate  # noqa: F401  before a module of the program's can stand in for one that it needs
    # Until now this thread has done little but start Python and import NumPy.
    reports = [Comparison(time.thread_time())] * arguments.compare + [Profile()] * arguments.profile
    for report in reports:
        atexit.register(print, report.__enter__(), file=sys.stderr)
    try:
        start(target, _fresh_main())
    except Exception as failure:
        # Report it as Python would have, without our frames.
        trace = failure.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(failure), failure.with_traceback(trace), trace)
        sys.exit(1)
