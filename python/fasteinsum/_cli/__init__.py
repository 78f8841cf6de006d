"""The command line. Each command is a module with add_arguments(parser) and run(arguments)."""

from __future__ import annotations

import importlib
import os
import sys

from .. import __version__
from .arguments import Parser, UsageError

_COMMANDS = {
    "explain": "Show the steps, copies, memory and likely time of a contraction, without running it.",
    "bench": "Check and time a contraction, or a built-in set, beside the libraries that are installed.",
    "run": "Run an unchanged Python program with the contractions of torch and NumPy patched.",
    "info": "Print what a bug report needs.",
}


def main() -> None:
    parser = Parser(prog="fasteinsum", description="A faster, drop-in einsum for torch and NumPy.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="{" + ",".join(_COMMANDS) + "}")
    parsers = {
        name: commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()
    }

    words = sys.argv[1:]
    name = words[0] if words and words[0] in parsers else parser.parse_args(words[:1]).command
    # Only one is imported, so that `run` loads nothing that the program has not asked for.
    command = importlib.import_module(f"{__name__}.{name}")
    command.add_arguments(parsers[name])
    if name == "run":  # the program's arguments are not ours to parse, nor its errors ours to shorten
        command.run(parsers[name], words[1:])
        return
    try:
        command.run(parsers[name].parse_intermixed_args(words[1:]))
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UsageError, RuntimeError, OSError, MemoryError) as fault:
        parsers[name].error(str(fault).partition("\n")[0])
    except KeyboardInterrupt:
        sys.exit(130)
