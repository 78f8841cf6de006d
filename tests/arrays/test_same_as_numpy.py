"""NumPy's functions give the same with the patch as without it. These tests need no torch."""

import contextlib
import random
import warnings

import numpy as np
import pytest

import fasteinsum
from common import FUZZ, SEED, each, falls_back, linux, on_engine, python
from fasteinsum import einsum


class Marked(np.ndarray):
    pass


def patched():
    return fasteinsum.patch(numpy=True)


def draw_operand(rng, shape, dtype, is_exact):
    can_wrap = is_exact and dtype in ("i1", "u1", "u2")
    top = 120 if can_wrap else 3
    values = np.array([rng.randint(0, top) for _ in range(int(np.prod(shape)))]).reshape(shape).astype(dtype)
    kind = rng.choice(
        ["plain"] * 5 + ["columns", "reversed", "field", "subclass", "read-only", "list", "swapped"]
    )
    if kind == "field":
        records = np.zeros(shape, [("flag", "u1"), ("x", dtype)])
        records["x"] = values
        return records["x"]
    values.flags.writeable = kind != "read-only"
    change = {
        "columns": lambda x: x.copy("F"),
        "reversed": lambda x: np.flip(x.copy())[...] if x.ndim else x,
        "subclass": lambda x: x.view(Marked),
        "list": np.ndarray.tolist,
        "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    }
    return change.get(kind, lambda x: x)(values)


def draw_call(rng):
    size = {letter: rng.choice([0, *[1, 2, 3] * 8]) for letter in "abcd"}
    terms = ["".join(rng.choices("abcd", k=rng.randint(0, 3))) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    present = sorted(set("".join(terms)))
    output = "".join(rng.sample(present, rng.randint(0, len(present))))
    dtypes = rng.choices(["?", "i1", "u1", "u2", "i4", "i8", "f4", "f8", "f8", "c16"], k=2)
    operands = [
        draw_operand(rng, [size[letter] for letter in term], rng.choice(dtypes), "f4" not in dtypes)
        for term in terms
    ]
    choices = {"dtype": ["f8", complex, "i4"], "order": "CFAK", "casting": ["no", "safe", "unsafe"]}
    keywords = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.2}
    if rng.random() < 0.15:
        keywords["out"] = np.zeros([size[letter] for letter in output], rng.choice([*dtypes, "c16"]))
    if rng.random() < 0.3:
        keywords["optimize"] = rng.choice([True, "optimal"])
    sublist = rng.choice([None, None, list, tuple, iter, lambda labels: np.array(labels, int)])
    if sublist is None:
        return [",".join(terms) + "->" + output, *operands], keywords, operands
    numbers = lambda term: sublist([ord(letter) - ord("a") for letter in term])
    return (
        [*(y for x, term in zip(operands, terms) for y in (x, numbers(term))), numbers(output)],
        keywords,
        operands,
    )


def outcome_of(seed):
    """All that a program can see."""
    args, keywords, operands = draw_call(random.Random(seed))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            result = np.einsum(*args, **keywords)
    except Exception as refusal:
        return type(refusal), str(refusal)
    seen = [type(result), result.dtype, result.shape, result.tolist(), result is keywords.get("out")]
    has_a_layout = "optimize" not in keywords or keywords.get("order", "K") != "K"
    if not (has_a_layout and isinstance(result, np.ndarray) and result.size):
        return seen
    aliases = [np.shares_memory(result, x) for x in operands if isinstance(x, np.ndarray)]
    strides = [stride for stride, size in zip(result.strides, result.shape) if size > 1]
    return [*seen, aliases, result.flags.writeable, strides]


@falls_back  # for some of the calls
def test_random_calls():
    count = int(4000 * FUZZ)
    with on_engine(count // 2):
        for seed in range(SEED * count, (SEED + 1) * count):
            want = outcome_of(seed)
            with patched():
                assert outcome_of(seed) == want, f"seed {seed}"


@falls_back
@each("equation, shapes", [("ij,i->i", [(2, 300), (2,)]), ("i,i,ij->j", [(9,), (9,), (9, 50)])])
@each("dtype, value", [("?", True), ("i1", 100), ("u2", 60000)])
def test_with_optimize_narrow_operands_wrap_as_in_numpys_steps(equation, shapes, dtype, value):
    operands = [*(np.full(shape, value, dtype) for shape in shapes[:-1]), np.ones(shapes[-1])]
    want = np.einsum(equation, *operands, optimize=True)
    with patched():
        np.testing.assert_array_equal(np.einsum(equation, *operands, optimize=True), want)


def test_any_byte_but_zero_is_true():
    mask, ones = np.full((40, 40), 255, "u1").view(bool), np.ones((40, 40))
    with patched():
        assert np.einsum("ij,ij", mask, ones) == np.tensordot(mask, ones) == 1600


@each("fields", [[("x", "f8"), ("id", "i4")], [("x", "c16"), ("w", "f8")], [("id", "u1"), ("x", "u2")]])
@each("function", [np.einsum, einsum])
def test_a_view_of_a_field_can_be_written_through(fields, function):
    x = np.zeros((3, 3), fields)["x"]
    with patched():
        function("ii->i", x)[:] = 5
    assert x.trace() == 15


@falls_back
@each("small, large", [(1e-30, 1e25), (1e30, 1e-25)], ids=["overflow", "underflow"])
def test_our_order_neither_overflows_nor_underflows_where_numpys_does_not(small, large):
    kernel, u = np.full((600, 600), small, "f4"), np.full(600, large, "f4")
    with patched():
        np.testing.assert_allclose(
            np.einsum("ij,j,j->i", kernel, u, u), 600 * small * large * large, rtol=1e-4
        )


@falls_back
@each("setting, value", [("over", 1e200), ("under", 1e-200)])
@each("call", [lambda a: np.tensordot(a, a, 1), lambda a: np.einsum("ij,ij->ij", a, a, optimize=True)])
def test_errstate_is_heeded(setting, value, call):
    def raises():
        with np.errstate(**{setting: "raise"}), contextlib.suppress(FloatingPointError):
            call(np.full((64, 64), value))
            return False
        return True

    want = raises()
    with patched():
        assert raises() == want


@each("function", [np.einsum, einsum])
def test_float16_is_rounded_only_at_the_end(function):
    a, b = np.full((2, 1000), 100, "f2"), np.full(2, 0.01, "f2")
    with patched():
        np.testing.assert_allclose(function("ij,i->i", a, b), 1000, rtol=0.01)
        np.testing.assert_allclose(function("ij,ij,i,i->i", a, a, b, b), 1000, rtol=0.01)


@each("equation", ["i,i->", "i->", "i,i,i->", ",->"])
@each("optimize", [False, True, "optimal"])
def test_a_result_without_axes_has_numpys_type(equation, optimize):
    operands = [np.ones([3] * len(term)) for term in equation[:-2].split(",")]
    want = type(np.einsum(equation, *operands, optimize=optimize))
    with patched():
        assert type(np.einsum(equation, *operands, optimize=optimize)) is want


@each(
    "call",
    [
        lambda x: np.einsum("ij,jk", x, x),
        lambda x: np.einsum("ij,jk", x, x, optimize=True),
        lambda x: np.tensordot(x, x, 1),
        lambda x: einsum("ij,jk", x, x),
    ],
)
def test_a_mapped_file_runs_on_the_engine(call, tmp_path):
    mapped = np.memmap(tmp_path / "file", float, "w+", shape=(30, 30))
    mapped[:] = 2
    with patched(), on_engine():
        result = call(mapped)
    assert type(result) is np.ndarray and (result == 120).all()


def test_tensordot_takes_out_and_dims():
    x, out = np.ones((2, 3, 4)), np.empty((2, 2))
    assert fasteinsum.tensordot(x, x, dims=([1, 2], [1, 2]), out=out) is out and (out == 12).all()
    with pytest.raises(TypeError, match="not both"):
        fasteinsum.tensordot(x, x, 1, dims=1)


def test_an_operand_of_another_library_is_named():
    Lazy = type("Array", (), {"__module__": "dask.array.core", "shape": (2,), "__array_function__": None})
    for others in (Lazy(),), (np.ones(2),):
        with pytest.raises(TypeError, match="not dask's Array. Convert it with numpy.asarray"):
            einsum("i,i", Lazy(), *others)


@each(
    "equation, shapes, quoted",
    [
        ("e\u0301...->...", [(2, 3, 4)], "accent U\\+0301"),
        ("row inner, inner col -> row col", [(2, 3), (3, 4)], "'row inner, inner col -> row col'"),
        ("i" * 3_000_000, [(3,)], "longer than the limit"),
    ],
    ids=["accent", "repeats", "long"],
)
def test_mistakes_are_named(equation, shapes, quoted):
    for function in einsum, fasteinsum.plan:
        with pytest.raises(fasteinsum.EinsumError, match=quoted):
            function(equation, *map(np.ones, shapes))


def test_a_daemon_thread_in_a_call_lets_the_process_exit():
    script = """
import threading, time, numpy as np, fasteinsum
fasteinsum.patch(numpy=True)
a = np.ones((200, 200))
def loop():
    while True:
        np.einsum("ij,jk,kl", a, a, a), fasteinsum.cache_clear()
threading.Thread(target=loop, daemon=True).start()
time.sleep(0.2)
"""
    assert [python("-c", script, check=False).returncode for _ in range(3)] == [0, 0, 0]


@linux
def test_spare_pages_take_nothing_from_a_limited_process():
    script = """
import re, resource, numpy as np, fasteinsum
outer = lambda n: fasteinsum.einsum("i,j->ij", np.ones(n), np.ones(n))
outer(1000), fasteinsum.cache_clear()
size = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_AS, (size + (330 << 20),) * 2)
results = [outer(2500) for _ in range(5)]
del results
print(np.ones(25_000_000).nbytes, outer(5000).nbytes)
"""
    assert python("-c", script).stdout.split() == ["200000000"] * 2


@each("signed, unsigned", [("i1", "u1"), ("i2", "u2"), ("i4", "u4"), ("i8", "u8"), ("i4", "f4"), ("u1", "?")])
def test_views_of_one_buffer_in_two_dtypes_are_different_operands(signed, unsigned):
    rng = np.random.default_rng(SEED)
    for side in 2, 7, 70:  # the last is large enough for a symmetric product
        a = rng.integers(-3 * ("u" in unsigned and signed != "u1"), 2, (side, side)).astype(signed)
        b = a.view(unsigned)
        calls = [
            lambda: np.einsum("ik,jk->ij", a, b),
            lambda: np.einsum("ij,kl->ik", b, a),
            lambda: np.tensordot(a, b, (1, 1)),
        ]
        want = [call() for call in calls]
        with patched(), on_engine(3):
            for call, expected in zip(calls, want):
                np.testing.assert_allclose(call(), expected, rtol=1e-12, atol=1e6 * (signed == "i8"))
