"""The command line. Each command is a module with add_arguments(parser) and run(arguments)."""

from __future__ import annotations

import os
import sys

from .. import __version__
from . import bench, explain, info, run
from .arguments import Parser, UsageError

_COMMANDS = {"explain": explain, "bench": bench, "run": run, "info": info}


def main() -> None:
    parser = Parser(prog="fasteinsum", description="A faster, drop-in einsum for torch and NumPy.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="{" + ",".join(_COMMANDS) + "}")
    parsers = {}
    for name, module in _COMMANDS.items():
        parsers[name] = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(parsers[name])

    words = sys.argv[1:]
    if words[:1] == ["run"]:
        # The program's arguments are not ours to parse, nor its errors ours to shorten.
        return run.run(parsers["run"], words[1:])
    name = words[0] if words and words[0] in parsers else parser.parse_args(words[:1]).command
    try:
        _COMMANDS[name].run(parsers[name].parse_intermixed_args(words[1:]))
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UsageError, RuntimeError, OSError, MemoryError) as fault:
        parsers[name].error(str(fault).partition("\n")[0])
    except KeyboardInterrupt:
        sys.exit(130)
