"""Reads the equation of an attention, and says why one is none."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._extension import engine
from .caches import cached
from .description import Description, Problem, StepRow, contiguous_strides
from .equation import LETTERS, Equation, bind, error, parse

_OPERANDS = ("query", "key", "value", "bias")


class Role(enum.IntEnum):
    """Of a label, as in csrc/core/attention.h."""

    BATCH = 0
    QUERY = 1
    KEY = 2
    DOT = 3
    FEATURE = 4
    NONE = 5


class Attention(NamedTuple):
    """A call without its operands."""

    equation: str
    parsed: Equation
    roles: tuple[Role, ...]  # by label
    causal: int = -1  # the label of the queries' positions

    def labels(self, role: Role) -> list[int]:
        return [label for label, its_role in enumerate(self.roles) if its_role == role]


def _fault_of(attention: Attention) -> str | None:
    terms, _, names = attention.parsed
    for name, term in zip(_OPERANDS, terms, strict=False):
        if len(set(term)) < len(term):
            return f"the {name} has a label twice. Take its diagonal first."
    for label in attention.labels(Role.NONE):
        owners = " and the ".join(name for name, term in zip(_OPERANDS, terms, strict=False) if label in term)
        name = "..." if len(names[label]) > 1 else names[label]
        return (
            f"label {name!r} is in the {owners}, and not in the result. Such a label must be in the query "
            "and the key alone, or in the key and the value and perhaps the bias."
        )
    if not attention.labels(Role.DOT):
        return "there is no dot product: the query and the key must share a label that the result lacks."
    if not attention.labels(Role.KEY):
        return "there is no softmax: the key and the value must share a label that the result lacks."
    return f"it has more labels than the limit of {len(LETTERS)}." if len(names) > len(LETTERS) else None


@cached
def _with_roles(equation: str, parsed: Equation) -> Attention | str:
    labels = range(len(parsed.names))
    roles = tuple(Role(engine.attention_role(parsed.terms, parsed.rank, label)) for label in labels)
    return _fault_of(attention := Attention(equation, parsed, roles)) or attention


def _position(attention: Attention, shapes: Sequence[Sequence[Any]], causal: bool | str) -> int:
    """Beside the position, the queries may have labels for the heads that share a key."""
    terms, _, names = attention.parsed
    keys, candidates = attention.labels(Role.KEY), attention.labels(Role.QUERY)
    if isinstance(causal, str):
        candidates = [label for label in candidates if names[label] == causal]
    elif len(candidates) > 1:
        sizes = dict(zip(terms[0], shapes[0], strict=True)) | dict(zip(terms[1], shapes[1], strict=True))
        candidates = [label for label in candidates if sizes.get(label) == sizes[keys[0]]]
    if len(keys) > 1:
        raise error("a causal attention has one label for its keys.", attention.equation, shapes)
    if len(candidates) != 1:
        fault = "name the label of the queries' positions, as in causal='i'. The key must lack it."
        raise error(fault, attention.equation, shapes)
    return candidates[0]


def read_attention(equation: str, shapes: Sequence[Sequence[Any]], causal: bool | str) -> Attention:
    if len(shapes) not in (3, 4):
        raise error("an attention has a query, a key, a value and perhaps a bias.", equation, shapes)
    attention = _with_roles(equation, parse(equation, shapes))
    if isinstance(attention, str):
        raise error(f"this is no attention: {attention}", equation, shapes)
    return attention._replace(causal=_position(attention, shapes, causal)) if causal else attention


def check_dtypes(names: Sequence[str]) -> None:
    floats = ("float16", "bfloat16", "float32", "float64")
    if len(set(names[:3])) > 1 or names[0] not in floats:
        raise TypeError(
            f"the query, the key and the value must have one float dtype, not {', '.join(names[:3])}"
        )
    if names[-1] not in (*floats, "bool"):
        raise TypeError(f"the bias must be floats or bools, not {names[-1]}")


class AttentionProblem(Problem):
    def describe(self) -> Description:
        return _describe(self)


def _describe(problem: Problem) -> Description:
    attention = read_attention(problem.equation, problem.shapes, problem.causal)
    check_dtypes([outline.dtype for outline in problem.outlines])
    parsed, sizes = bind(problem.equation, problem.shapes)
    batch, queries, keys, depth, width = (
        math.prod(sizes[x] for x in attention.labels(role)) for role in list(Role)[:5]
    )
    shape = sizes[: parsed.rank]
    step = StepRow(
        equation=problem.equation.replace(" ", ""),
        flops=2 * batch * queries * keys * (depth + width),
        kernel="scaled_dot_product_attention",
        batch_m_n_k=(batch, queries, width, keys),
        slices=1,
        launches=1,
        copied_bytes=0,
        live_bytes=0,
        scratch_bytes=0,
        cycles=0,
        threads=1,
        busiest=1,
    )
    if all(shape) and problem.device == "cpu":
        outlines = [(x.shape, x.strides, x.dtype) for x in problem.outlines]
        threads = problem.planner.thread_count()
        step = step._replace(
            **engine.describe_attention(problem.equation, outlines, attention.causal, threads)
        )
    steps = [step] if all(shape) else []
    return Description(
        steps, [], problem.outlines[0].dtype, contiguous_strides(shape), False, {}, step.scratch_bytes
    )
