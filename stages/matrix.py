"""A matrix product for kernels to share, on the CPU's widest vectors and with no call into BLAS."""

import numpy as np

from cepmill.pipeline.spec import Array, Float32
from cepmill.stages.jit import inline, kernel
from cepmill.stages.vector import LANES, TILE, fma, load_first, splat_as, store_first


@kernel
def matmul(a: Array, b: Array, out: Array) -> None:
    """Write a @ b into `out`: (m, k) times (k, n), for any sizes.

    `b` and `out` are both float32 or both float64, with contiguous rows. It is fastest when `b`
    stays in cache and n is a multiple of `LANES`. Each entry is summed in the order of k, so its
    bits do not depend on the rows and columns around it.
    """
    width = b.shape[1]
    for i in range(0, len(a), 6):
        for j in range(0, width, TILE):
            # The compiler drops whatever a constant count leaves unused.
            if TILE > LANES and width - j > LANES:
                _tile(a, b, out, i, j, LANES, width - j - LANES)
            elif width - j >= LANES:
                _tile(a, b, out, i, j, LANES, 0)
            else:
                _tile(a, b, out, i, j, width - j, 0)


@inline
def _tile(a: Array, b: Array, out: Array, i0: int, j: int, near: int, far: int) -> None:
    """Six rows of two vectors, of which `near` and `far` lanes count. The last row may repeat."""
    last = len(a) - 1
    i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
    i4, i5 = min(i0 + 4, last), min(i0 + 5, last)
    p0 = p1 = p2 = p3 = p4 = p5 = q0 = q1 = q2 = q3 = q4 = q5 = splat_as(0, out)
    for k in range(a.shape[1]):
        p, q = load_first(b, (k, j), near), load_first(b, (k, j + LANES), far)
        p0, q0 = fma(p, a[i0, k], p0), fma(q, a[i0, k], q0)
        p1, q1 = fma(p, a[i1, k], p1), fma(q, a[i1, k], q1)
        p2, q2 = fma(p, a[i2, k], p2), fma(q, a[i2, k], q2)
        p3, q3 = fma(p, a[i3, k], p3), fma(q, a[i3, k], q3)
        p4, q4 = fma(p, a[i4, k], p4), fma(q, a[i4, k], q4)
        p5, q5 = fma(p, a[i5, k], p5), fma(q, a[i5, k], q5)
    for i, p, q in (
        (i0, p0, q0),
        (i1, p1, q1),
        (i2, p2, q2),
        (i3, p3, q3),
        (i4, p4, q4),
        (i5, p5, q5),
    ):
        store_first(out, (i, j), p, near)
        store_first(out, (i, j + LANES), q, far)


def transform(frames: Float32, matrix: Float32) -> Float32:
    """`frames @ matrix` as a new float32 array. A frame's bits do not depend on the others."""
    if frames.ndim != 2 or frames.shape[1] != len(matrix):
        raise ValueError(f"expected frames of {len(matrix)} values, not shape {frames.shape}")
    out = np.empty((len(frames), matrix.shape[1]), np.float32)
    matmul(np.ascontiguousarray(frames, np.float32), np.ascontiguousarray(matrix, np.float32), out)
    return out
