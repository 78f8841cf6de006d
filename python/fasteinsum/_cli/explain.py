"""Show the steps, copies, memory and likely time of a contraction, without allocating its operands."""

from __future__ import annotations

import argparse

from .._core import semirings
from .._core.description import Outline, label_letters
from .._core.dtypes import ITEM_BYTES
from .._core.equation import parse, without_repeats
from .._core.units import format_bytes, format_count, format_equation, format_seconds
from .._order.formats import to_pairs
from .._order.network import Network, Pairs
from .._order.paths import follow_torch_flags, torchs_pairs
from .._plan import Plan, plan
from .._report.plans import estimate_seconds
from .._tune import tune
from .arguments import UsageError, add_common, dtype, mark_sparse, read_contraction
from .workbench import load_torch

_MOST_STEPS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "equation", metavar="EQUATION", help='in quotes, such as "bid,bjd->bij", or @ for a matmul'
    )
    add_common(parser, "the contraction tree")
    parser.add_argument(
        "--optimize", default="auto", help="an opt_einsum strategy, or False for left to right"
    )
    parser.add_argument("--out-dtype", type=dtype, help="a wider dtype for the result")
    parser.add_argument(
        "--tune", action="store_true", help="show the kernels that tuning has chosen on this GPU"
    )
    parser.add_argument(
        "--sparse",
        action="append",
        default=[],
        metavar="PLACE=ENTRIES",
        help="such as 0=5000 for the first operand",
    )
    parser.add_argument("--attention", action="store_true", help="the equation is for fasteinsum.attention")
    parser.add_argument(
        "--causal", nargs="?", const=True, default=False, metavar="LABEL", help="of an attention"
    )
    parser.add_argument("--semiring", choices=semirings.NAMES)
    parser.add_argument("--memory-limit", metavar="AMOUNT", help="such as 256MiB")


def _time(planned: Plan) -> str:
    if planned._device != "cpu":
        return f"Time: there is no model of {planned._device}. `fasteinsum bench` measures it."
    seconds, threads = estimate_seconds(planned._problem()), planned._library().thread_count()
    return f"Time: about {format_seconds(seconds)} on {threads} thread(s), by the cost model"


def _paths(planned: Plan) -> list[str]:
    """Ours, and the one that torch.einsum takes."""
    equation, shapes = without_repeats(planned.equation), planned.shapes
    if len(shapes) < 3:
        return ["Path: the same as torch's, since there is only one"]
    network, parsed = Network.of(equation, shapes).summed_alone(), parse(equation, shapes)
    letters, as_typed = label_letters(parsed.names), {frozenset(term): term for term in parsed.terms}

    def spell(term: frozenset[int]) -> str:
        return "".join(letters[label] for label in as_typed.get(term, sorted(term)))

    def show(pairs: Pairs) -> str:
        steps = list(network.steps([(min(pair), max(pair)) for pair in pairs]))
        terms = [map(spell, step) for step in steps[:_MOST_STEPS]]
        order = "  ".join(format_equation("{},{}->{}".format(*step), 30) for step in terms)
        products = sum(network.elements(left | right) for left, right, _ in steps)
        largest = max(network.elements(result) for *_, result in steps[:-1]) * ITEM_BYTES[planned._dtype]
        more = f" and {len(steps) - len(terms)} more" * (len(steps) > len(terms))
        return (
            f"{order}{more} ({format_count(products)} products, largest intermediate {format_bytes(largest)})"
        )

    theirs = torchs_pairs(equation, shapes, follow_torch_flags("auto"))
    return [
        f"Our path:     {show(to_pairs(planned.path, equation, shapes))}",
        f"torch's path: {show(theirs)}",
    ]


def _matmul_equation(outlines: list[Outline]) -> str:
    if len(outlines) != 2 or not all(outline.shape for outline in outlines):
        raise UsageError("@ takes two shapes, each with an axis or more")
    (left, rows), (right, columns) = (
        ("...ij", "i") if len(outlines[0].shape) > 1 else ("j", ""),
        ("...jk", "k") if len(outlines[1].shape) > 1 else ("j", ""),
    )
    return f"{left},{right}->...{rows}{columns}"


def _who_runs_matmul(outlines: list[Outline], device: str) -> str:
    if not load_torch():
        raise UsageError("@ is torch's, which is not installed")
    import torch

    from .._torch.binding import binding

    left, right = (
        torch.empty_strided(x.shape, x.strides, dtype=getattr(torch, x.dtype), device="meta")
        for x in outlines
    )
    if device == "cpu" and binding.takes_matmul(left, right):
        return "With matmul=True, fasteinsum runs this product."
    return "Even with matmul=True, torch runs this product, since fasteinsum promises no clear gain."


def _start_tuning() -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.init()
        tune()


def run(arguments: argparse.Namespace) -> None:
    equation, outlines = read_contraction(arguments)
    if is_matmul := equation.strip() == "@":
        equation = _matmul_equation(outlines)
    if not load_torch() and arguments.device != "cpu":
        raise UsageError("devices other than the CPU need torch, which is not installed")
    if arguments.tune and arguments.device.startswith("cuda"):
        _start_tuning()
    if arguments.attention and arguments.plot:
        raise UsageError("an attention is one step, so it has no tree to plot")
    planned = plan(
        equation,
        *mark_sparse(outlines, arguments.sparse),
        optimize={"false": False, "true": True}.get(arguments.optimize.lower(), arguments.optimize),
        out_dtype=arguments.out_dtype,
        memory_limit=arguments.memory_limit,
        device=arguments.device,
        semiring=arguments.semiring,
        attention=arguments.attention,
        causal=arguments.causal,
    )
    print(
        planned,
        _time(planned),
        *([] if arguments.sparse or arguments.attention else _paths(planned)),
        sep="\n",
    )
    if is_matmul:
        print(_who_runs_matmul(outlines, arguments.device))
    if arguments.plot:
        from .plots import draw_tree

        draw_tree(planned, arguments.plot)
