"""Finds a product, a softmax and a product in one of Dynamo's graphs, and makes one attention of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .._core.attention import Attention, Role, read_attention
from .._core.equation import EinsumError, Equation, parse, spell
from .compiled import suit_kernels
from .internals import is_operator, size_hint

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous")
_SYNONYMS = {
    "truediv": "div",
    "divide": "div",
    "multiply": "mul",
    "einsum_in_graph": "einsum",
    "bmm": "matmul",
}
_SYNONYMS |= {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "setitem": "copy_"}
_KNOWN_MODULES = ("torch", "_operator", "math", "builtins", "einops", "fasteinsum")
_MOST_DEPTH, _LEAST_LEARNING_QUERIES = 256, 8  # measured on Zen 5
_TRANSPOSES = ("aten.mT", "aten.numpy_T")
_OPERATORS = {value for value in vars(operator).values() if callable(value)}


def _name(node: Node) -> str:
    """Of a method, or of a function of torch's or Python's. Otherwise it is empty.

    One that writes in place ends in an underscore.
    """
    target: Any = node.target
    if node.op == "call_method":
        return _SYNONYMS.get(target, target)
    is_known = node.op == "call_function" and (not is_operator(target) or str(target) in _TRANSPOSES)
    module = getattr(target, "__module__", None) or ""
    if not is_known or module.partition(".")[0] not in _KNOWN_MODULES:
        return ""
    name: str = target.__name__.replace("_sym_", "")
    if target in _OPERATORS and name.startswith("i") and name not in (*_SYNONYMS, "invert", "index"):
        return f"{name}_"
    return _SYNONYMS.get(name, name.rstrip("_") if target in _OPERATORS else name)


def _may_have_effects(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr"):
        return False
    name = _name(node)
    is_in_place = name.endswith("_") or "out" in node.kwargs or node.kwargs.get("inplace", False) is not False
    may_be_in_place = any(x is True for x in node.args)  # as in relu(x, True)
    return not name or name.startswith(("_", "set_")) or is_in_place or may_be_in_place


def _example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def _is_tensor(value: Any) -> bool:
    example = _example(value)
    return isinstance(example, torch.Tensor) and suit_kernels([example])


def _is_float(value: Any) -> bool:
    return _is_tensor(value) and _example(value).is_floating_point()


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


def _argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


class _Product(NamedTuple):
    labels: Equation
    left: Node
    right: Node


def _product(node: Node) -> _Product | None:
    name, arguments = _name(node), node.args
    if name not in ("einsum", "matmul", "baddbmm") or node.kwargs.keys() - {"alpha", "beta"}:
        return None
    operands: Any = arguments[name != "matmul" :]
    if len(operands) != 2 or not all(map(_is_float, operands)) or (name != "baddbmm" and node.kwargs):
        return None
    equation = arguments[0] if name == "einsum" else "...ij,...jk->...ik"
    try:
        return _Product(parse(str(equation), [_example(x).shape for x in operands]), *operands)
    except EinsumError:
        return None


class _Scores(NamedTuple):
    """What comes before a softmax, as far as it has been read, from the last node back."""

    nodes: tuple[Node, ...] = ()
    factors: tuple[tuple[Any, bool], ...] = ()  # each with whether it divides
    bias: Node | None = None
    fill: float | None = None  # then the bias is a mask
    is_inverted: bool = False  # the mask is true where it hides
    product: _Product | None = None

    def with_bias(self, bias: Any, **more: Any) -> _Scores | None:
        fits = _is_tensor(bias) and _example(bias).dtype == torch.bool if more else _is_float(bias)
        return self._replace(bias=bias, **more) if fits and self.bias is None and not self.factors else None

    def with_factor(self, factor: Any, divides: bool = False) -> _Scores | None:
        example = _example(factor)
        is_number = type(example) in (int, float, torch.SymInt, torch.SymFloat) or (
            _is_float(factor) and example.dim() == 0
        )
        return (
            self._replace(factors=(*self.factors, (factor, divides)))
            if is_number and not (divides and factor == 0)
            else None
        )


def _ways_back(node: Node, found: _Scores) -> list[tuple[Any, _Scores | None]]:
    """Each argument through which the scores may have come, with what this node then adds."""
    name, arguments = _name(node).rstrip("_"), node.args
    if name in _CASTS:
        is_exact = _is_float(arguments[0]) and _holds(_example(node).dtype, _example(arguments[0]).dtype)
        return [(arguments[0], found)] if is_exact else []
    if len(arguments) == 2 and not node.kwargs and name in ("add", "mul"):
        extend = found.with_bias if name == "add" else found.with_factor
        orders = (
            [arguments] if _name(node) != name else [arguments, arguments[::-1]]
        )  # in place, it writes the first
        return [(scores, extend(other)) for scores, other in orders]
    if len(arguments) == 2 and not node.kwargs and name == "div":
        return [(arguments[0], found.with_factor(arguments[1], divides=True))]
    if len(arguments) == 3 and name in ("masked_fill", "where") and type(arguments[2]) in (int, float):
        scores, mask = arguments[1::-1] if name == "where" and node.op == "call_function" else arguments[:2]
        return [(scores, found.with_bias(mask, fill=float(arguments[2]), is_inverted=name != "where"))]  # type: ignore[arg-type]
    return []


def _scores(node: Any, found: _Scores | None, shape: torch.Size) -> _Scores | None:
    if found is None or not _is_float(node) or len(node.users) > 1 or str(_example(node).shape) != str(shape):
        return None
    found = found._replace(nodes=(*found.nodes, node))
    if product := _product(node):
        beta, whole = node.kwargs.get("beta", 1), found._replace(product=product)
        biased = (
            whole
            if _name(node) != "baddbmm" or (beta == 0 and not _example(node.args[0]).requires_grad)
            else whole.with_bias(node.args[0])
            if beta == 1
            else None
        )
        return biased and biased.with_factor(node.kwargs.get("alpha", 1))
    return next(
        filter(None, (_scores(earlier, more, shape) for earlier, more in _ways_back(node, found))), None
    )


def _passes_weights_on(node: Node, weights: Node) -> bool:
    if _name(node) == "dropout":
        return (
            _argument(node, 1, "p", 0.5) == 0
            or _argument(node, 2, "training", node.kwargs.get("train")) is False
        )
    return _name(node) in _CASTS and node.args[0] is weights and _is_float(node)


def _fused(
    equation: str,
    axes: list[int],
    dtypes: tuple[torch.dtype, ...],
    found: tuple[Any, ...],
    *given: torch.Tensor,
) -> Any:
    """Later stages trace this. The `axes` give the result the strides that it had."""
    (factors, fill, is_inverted), (of_scores, of_result) = found, dtypes
    working = torch.promote_types(of_scores, of_result)
    if any(type(factor) not in (int, float) for factor, _ in factors):  # which then multiply the query
        working = torch.promote_types(working, torch.float32)
    query, key, value = (
        x.to(lowered).to(working)
        for x, lowered in zip(given, (of_scores, of_scores, of_result), strict=False)
    )
    scale = 1.0
    for factor, divides in factors:
        apply: Callable[[Any, Any], Any] = operator.truediv if divides else operator.mul
        scale, query = (
            (apply(scale, factor), query) if type(factor) in (int, float) else (scale, apply(query, factor))
        )
    operands = [query, key, value, *(~bias if is_inverted else bias for bias in given[3:])]
    result, _ = torch.ops.fasteinsum.attention(equation, operands, scale, fill=fill, hidden_rows_are_nan=True)
    return result.to(of_result, copy=True).permute(axes)  # the program may change it, and backward needs it


def _is_worth_fusing(attention: Attention, operands: list[Node]) -> bool:
    """Not if the scores are small beside the operands, or if a value is broadcast along the softmax."""
    examples = [_example(x) for x in operands]
    sizes = [
        dict(zip(term, map(size_hint, x.shape), strict=True))
        for term, x in zip(attention.parsed.terms, examples, strict=True)
    ]
    queries, depth, keys, values = (
        math.prod(sizes[place].get(label, 1) for label in attention.labels(role))
        for place, role in [(0, Role.QUERY), (0, Role.DOT), (1, Role.KEY), (2, Role.KEY)]
    )
    if any(x.requires_grad for x in examples) and queries < _LEAST_LEARNING_QUERIES:
        return False
    return keys == values and (depth <= _MOST_DEPTH or min(queries, keys) > depth)


def _fuse_at(graph: Graph, softmax: Node) -> None:
    axis, given = _argument(softmax, 1, "dim"), _argument(softmax, 0, "input")
    scores = (
        _scores(given, _Scores(), _example(softmax).shape)
        if type(axis) is int and _is_float(softmax)
        else None
    )
    after = [softmax]
    while len(after[-1].users) == 1 and _passes_weights_on(user := next(iter(after[-1].users)), after[-1]):
        after.append(user)
    if not (scores and scores.product) or len(after[-1].users) != 1:
        return
    last = next(iter(after[-1].users))
    first, second = scores.product, _product(last)
    if second is None or _name(last) == "baddbmm" or second.left is second.right:
        return

    # The second product's labels follow those of the first.
    of_weights, of_value = second.labels.terms[:: 1 if second.left is after[-1] else -1]
    label_of = dict(
        enumerate(range(len(first.labels.names), len(first.labels.names) + len(second.labels.names)))
    )
    label_of |= {label: place for place, label in enumerate(of_weights)}
    key_label = axis % first.labels.rank
    order = slice(None, None, 1 if key_label in first.labels.terms[1] else -1)
    operands = [first.left, first.right][order]
    operands.append(second.right if second.left is after[-1] else second.left)
    terms = [*first.labels.terms[order], tuple(label_of[label] for label in of_value)]
    if scores.bias is not None:
        operands.append(scores.bias)
        terms.append(tuple(range(first.labels.rank - _example(scores.bias).dim(), first.labels.rank)))
    result = _example(last)
    by_stride = sorted(range(result.dim()), key=lambda place: -size_hint(result.stride(place)))
    output = [label_of[label] for label in by_stride]
    try:
        attention = read_attention(spell(terms, output), [_example(x).shape for x in operands], False)
    except EinsumError:
        return
    summed = set(range(first.labels.rank)) - set(output)
    if (
        summed != {key_label}
        or len(attention.labels(Role.KEY)) != 1
        or len(set(of_weights)) < len(of_weights)
    ):
        return

    # Everything moves to the last node's place, so nothing in between may change an operand or a mode.
    replaced, node = [*scores.nodes[::-1], *after, last], scores.nodes[-1]
    has_wide_bias = not _holds(torch.promote_types(result.dtype, torch.float32), _example(operands[-1]).dtype)
    if has_wide_bias or any(x in replaced for x in operands) or not _is_worth_fusing(attention, operands):
        return
    while node is not last:
        if (node := node.next) not in replaced and _may_have_effects(node):
            return
    axes, dtypes = (
        [by_stride.index(place) for place in range(result.dim())],
        (_example(replaced[0]).dtype, result.dtype),
    )
    with graph.inserting_before(last):
        found = scores.factors, scores.fill, scores.is_inverted
        fused = graph.call_function(_fused, (attention.equation, axes, dtypes, found, *operands))
    fused.meta = last.meta
    last.replace_all_uses_with(fused)
    for node in reversed(replaced):
        graph.erase_node(node)


def _follow_updates(graph: Graph) -> None:
    """After the statement x.mul_(2), later nodes read that node in place of x, which is the same tensor."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if _name(node) in ("add_", "mul_", "div_", "masked_fill_") and _is_float(node.args[0]):
            for user in [user for user in node.args[0].users if places[user] > places[node]]:
                user.replace_input_with(node.args[0], node)


def fuse_attention(graph: Graph) -> bool:
    """Returns whether the graph may have changed."""
    softmaxes = [node for node in graph.nodes if _name(node) == "softmax" and "out" not in node.kwargs]
    if softmaxes:
        _follow_updates(graph)
    for softmax in softmaxes:
        _fuse_at(graph, softmax)
    return bool(softmaxes)
