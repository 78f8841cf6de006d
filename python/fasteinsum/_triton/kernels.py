"""Two Triton kernels that run one step on operands where they lie.

An axis of a tile is a tuple of dimensions, innermost first, each (size, left stride, right stride, result
stride). Sizes and strides are run-time values, so new sizes reuse a compiled kernel. launches.py describes a
LAYOUT. A complex64 element travels as one int64. Triton reads annotations, so only constants have them.
"""

import triton
import triton.language as tl


@triton.jit
def offsets(index, dims, SIDE: tl.constexpr, AXIS: tl.constexpr, LAYOUT: tl.constexpr):
    unsigned: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32  # which divides faster
    rest = index.to(unsigned)
    total = index * 0
    for n in tl.static_range(len(dims) - 1):
        size = tl.cast(dims[n][0], unsigned)
        total += (rest % size).to(index.dtype) * dims[n][1 + SIDE]
        rest = rest // size
    last = rest.to(index.dtype) * dims[len(dims) - 1][1 + SIDE]
    # A false hint is a fault. Each attaches to the defining operation, which must not be one that folds away.
    total = total + last if len(dims) > 1 else last
    total = tl.multiple_of(total, LAYOUT[1])
    if LAYOUT[0] == AXIS:
        total = tl.max_contiguous(total, LAYOUT[2])
    return total


@triton.jit
def below(index, extent, WIDTH: tl.constexpr):
    return tl.max_constancy(index < extent, WIDTH)


@triton.jit
def unpack(x, CONJUGATED: tl.constexpr):
    imaginary = (x >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return x.to(tl.int32).to(tl.float32, bitcast=True), -imaginary if CONJUGATED else imaginary


@triton.jit
def pack(real, imaginary):
    low, high = real.to(tl.uint32, bitcast=True), imaginary.to(tl.uint32, bitcast=True)
    return (low.to(tl.uint64) | (high.to(tl.uint64) << 32)).to(tl.int64, bitcast=True)


@triton.jit
def to_tf32(x):
    """The matrix units would cut off the last 13 bits, which makes every product too small."""
    rounded = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(x == x, rounded, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def tiles(
    left, right, result, rows, columns, terms, batch, M, N, K, piece, result_size,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, RESULT: tl.constexpr, WIDTHS: tl.constexpr, BLOCK: tl.constexpr,
    INDEX: tl.constexpr, SUM_TYPE: tl.constexpr, COMPLEX: tl.constexpr, CONJUGATED: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """A matrix product on the matrix units. Axes: 0 rows, 1 columns, 2 summed, 3 batch."""
    program, part = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX)
    row_tiles, column_tiles = tl.cdiv(M, BLOCK[0]), tl.cdiv(N, BLOCK[1])
    n = program % column_tiles * BLOCK[1] + tl.arange(0, BLOCK[1])
    m = program // column_tiles % row_tiles * BLOCK[0] + tl.arange(0, BLOCK[0])
    b = program // column_tiles // row_tiles
    m_in, n_in = below(m, M, WIDTHS[0])[:, None], below(n, N, WIDTHS[1])[None, :]
    left += offsets(b, batch, 0, 3, LEFT) + offsets(m, rows, 0, 0, LEFT)[:, None]
    right += offsets(b, batch, 1, 3, RIGHT) + offsets(n, columns, 1, 1, RIGHT)[None, :]

    total = tl.zeros((BLOCK[0], BLOCK[1]), SUM_TYPE)
    imaginary = tl.zeros((BLOCK[0], BLOCK[1]), SUM_TYPE)
    for block in range(part * piece, tl.minimum((part + 1) * piece, tl.cdiv(K, BLOCK[2]))):
        k = tl.cast(block, INDEX) * BLOCK[2] + tl.arange(0, BLOCK[2])
        k_in = below(k, K, WIDTHS[2])
        x = tl.load(left + offsets(k, terms, 0, 2, LEFT)[None, :], m_in & k_in[None, :], 0)
        y = tl.load(right + offsets(k, terms, 1, 2, RIGHT)[:, None], k_in[:, None] & n_in, 0)
        if COMPLEX:
            xr, xi = unpack(x, CONJUGATED[0])
            yr, yi = unpack(y, CONJUGATED[1])
            total = tl.dot(-xi, yi, tl.dot(xr, yr, total, PRECISION), PRECISION)
            imaginary = tl.dot(xi, yr, tl.dot(xr, yi, imaginary, PRECISION), PRECISION)
        else:
            if PRECISION == "tf32":
                x, y = to_tf32(x), to_tf32(y)
            total = tl.dot(x, y, total, PRECISION, out_dtype=SUM_TYPE)

    result += tl.multiple_of(part * result_size, RESULT[1]) + offsets(b, batch, 2, 3, RESULT)
    result += offsets(m, rows, 2, 0, RESULT)[:, None] + offsets(n, columns, 2, 1, RESULT)[None, :]
    tl.store(result, pack(total, imaginary) if COMPLEX else total, m_in & n_in)


@triton.jit
def locate(y, x, y_in, x_in, outer, inner, SIDE: tl.constexpr, LAYOUT: tl.constexpr):
    """Offsets and mask over the kept axes, of size 1 along one that the tensor lacks."""
    where, mask = tl.zeros((1, 1, 1), y.dtype), tl.full((1, 1, 1), 1, tl.int1)
    if LAYOUT[3] & 1:
        where, mask = where + offsets(y, outer, SIDE, 0, LAYOUT)[:, None, None], mask & y_in[:, None, None]
    if LAYOUT[3] & 2:
        where, mask = where + offsets(x, inner, SIDE, 1, LAYOUT)[None, :, None], mask & x_in[None, :, None]
    return where, mask


@triton.jit
def stream(
    left, right, result, outer, inner, terms, Y, X, K, piece, result_size,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, RESULT: tl.constexpr, WIDTHS: tl.constexpr, BLOCK: tl.constexpr,
    INDEX: tl.constexpr, SUM_TYPE: tl.constexpr, COMPLEX: tl.constexpr, CONJUGATED: tl.constexpr,
    UNARY: tl.constexpr, SUMS: tl.constexpr,
):  # fmt: skip
    """What memory bounds: copies, outer products, dots, tiny matrices. Axes: 0 and 1 kept, 2 summed."""
    program, part, y_tiles = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX), tl.cdiv(Y, BLOCK[0])
    y = program % y_tiles * BLOCK[0] + tl.arange(0, BLOCK[0])
    x = program // y_tiles * BLOCK[1] + tl.arange(0, BLOCK[1])
    y_in, x_in = below(y, Y, WIDTHS[0]), below(x, X, WIDTHS[1])
    left_at, left_in = locate(y, x, y_in, x_in, outer, inner, 0, LEFT)
    right_at, right_in = locate(y, x, y_in, x_in, outer, inner, 1, RIGHT)

    total = tl.full((BLOCK[0], BLOCK[1], BLOCK[2]), -0.0, SUM_TYPE)
    imaginary = total
    first = part * piece if SUMS else 0
    for block in range(first, tl.minimum(first + piece, tl.cdiv(K, BLOCK[2])) if SUMS else 1):
        k = tl.cast(block, INDEX) * BLOCK[2] + tl.arange(0, BLOCK[2])
        k_in = below(k, K, WIDTHS[2])[None, None, :]
        a = tl.load(left + left_at + offsets(k, terms, 0, 2, LEFT)[None, None, :], left_in & k_in, 0)
        if not UNARY:
            b = tl.load(right + right_at + offsets(k, terms, 1, 2, RIGHT)[None, None, :], right_in & k_in, 0)
        if COMPLEX:
            ar, ai = unpack(a, CONJUGATED[0])
            if not UNARY:
                br, bi = unpack(b, CONJUGATED[1])
                ar, ai = ar * br - ai * bi, ar * bi + ai * br
            total, imaginary = total + ar, imaginary + ai
        else:
            total += a.to(SUM_TYPE) if UNARY else a.to(SUM_TYPE) * b.to(SUM_TYPE)

    result += tl.multiple_of(part * result_size, RESULT[1])
    result += offsets(y, outer, 2, 0, RESULT)[:, None] + offsets(x, inner, 2, 1, RESULT)[None, :]
    value = pack(tl.sum(total, 2), tl.sum(imaginary, 2)) if COMPLEX else tl.sum(total, 2)
    tl.store(result, value, y_in[:, None] & x_in[None, :])
