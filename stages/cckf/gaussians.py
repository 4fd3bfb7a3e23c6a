"""Log densities of many full-covariance Gaussians in noise, as one matrix product."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import carray

from cepmill.pipeline.spec import Array, Float32
from cepmill.stages.jit import inline, kernel
from cepmill.stages.matrix import matmul
from cepmill.stages.vector import (
    LANES,
    Vector,
    aligned_empty,
    aligned_zeros,
    fma,
    load,
    load_first,
    log,
    splat,
    stack_floats,
    store,
    store_first,
)
from cepmill.stages.vts import Noisy

_TILE = 2 * LANES


def noisy_scores(
    rows: Array, means: Array, covariances: Array, noisy: Noisy, noise: Array, scale: float = 1.0
) -> Float32:
    """(rows, noises, Gaussians): `scale` times each log density, without its constant.

    The Gaussians lie along the last axis: `covariances` is (dims, dims, Gaussians), and `means`,
    which are the noisy ones, and the parts of `noisy` are (noises, dims, Gaussians). `noise` is the
    (noises, dims, dims) covariances. Off the diagonal, a covariance is J C J + (I - J) B (I - J).
    """
    noises, dims, count = means.shape
    terms = np.empty((len(rows), (dims + 1) * (dims + 2) // 2), np.float32)
    _terms(np.ascontiguousarray(rows, np.float32), terms)
    scores: Float32 = aligned_empty((len(rows), noises, count), np.float32)
    parts = means, covariances, noisy.share, noisy.variances, noise
    _score(dims)(scores, terms, scale, tuple(np.ascontiguousarray(a, np.float32) for a in parts))
    return scores


@kernel
def _terms(rows: Float32, terms: Float32) -> None:
    """The lower triangle of v vᵀ, row by row, where v is a row and then 1."""
    dims = rows.shape[1]
    for t in range(len(rows)):
        at = 0
        for i in range(dims + 1):
            factor, count = rows[t, i] if i < dims else np.float32(1), min(i + 1, dims)
            for j in range(0, count, LANES):
                product = load_first(rows, (t, j), count - j) * factor
                store_first(terms, (t, at + j), product, count - j)
            at += count
        terms[t, at] = 1


@inline
def _sweep(matrix: Float32, column: Float32) -> Vector:
    """Sweep the lower triangle of [[C, m], [mᵀ, 0]] on C, and return ln det C.

    It becomes [[-C⁻¹, C⁻¹m], [mᵀC⁻¹, -mᵀC⁻¹m]], the quadratic form of twice the log density.
    """
    size, log_determinant = len(matrix), splat(0)
    for p in range(size - 1):
        for i in range(size):
            store(column, i, load(matrix, (max(i, p), min(i, p))))
        log_determinant += log(load(column, p))
        inverse = 1 / load(column, p)
        for i in range(size):
            factor = load(column, i) * -inverse
            for j in range(i + 1):
                store(matrix, (i, j), fma(factor, load(column, j), load(matrix, (i, j))))
        for i in range(size):
            store(matrix, (max(i, p), min(i, p)), load(column, i) * inverse)
        store(matrix, (p, p), -inverse)
    return log_determinant


@inline
def _joint(matrix: Float32, column: Float32, n: int, k: int, parts: tuple[Float32, ...]) -> None:
    """Fill the lower triangle of [[C, m], [mᵀ, 0]] for noise n and the Gaussians from k on."""
    means, speech, shares, variances, noise = parts
    dims, left = len(matrix) - 1, means.shape[2] - k
    for i in range(dims):
        share = load_first(shares, (n, i, k), left)
        store(column, i, share)
        for j in range(i):
            other = load(column, j)
            entry = share * other * load_first(speech, (i, j, k), left)
            store(matrix, (i, j), fma((1 - share) * (1 - other), noise[n, i, j], entry))
        store(matrix, (i, i), load_first(variances, (n, i, k), left))
        store(matrix, (dims, i), load_first(means, (n, i, k), left))
    store(matrix, (dims, dims), splat(0))


@cache
def _score(dims: int) -> Callable[..., None]:
    """The kernel for this many dimensions, whose matrices have constant addresses."""
    room, whole = (dims + 1) * LANES, (dims + 1) ** 2 * LANES

    @kernel
    def score(scores: Float32, terms: Float32, scale: float, parts: tuple[Float32, ...]) -> None:
        """A tile of Gaussians at a time, so that their quadratic forms never leave the cache."""
        _, noises, count = scores.shape
        matrix = carray(stack_floats(whole), (dims + 1, dims + 1, LANES))
        column = carray(stack_floats(room), (dims + 1, LANES))
        forms = aligned_zeros((terms.shape[1], _TILE), np.float32)
        products = aligned_empty((len(terms), _TILE), np.float32)
        for n in range(noises):
            for k in range(0, count, LANES):
                _joint(matrix, column, n, k, parts)
                log_determinant = _sweep(matrix, column)
                store(matrix, (dims, dims), load(matrix, (dims, dims)) - log_determinant)
                term, place = 0, k % _TILE
                for i in range(dims + 1):
                    for j in range(i + 1):
                        weight = scale / 2 if i == j else scale
                        store(forms, (term, place), load(matrix, (i, j)) * weight)
                        term += 1
                if place + LANES == _TILE or k + LANES >= count:
                    matmul(terms, forms, products)
                    for t in range(len(terms)):
                        for j in range(0, place + 1, LANES):
                            first = k - place + j
                            values = load(products, (t, j))
                            store_first(scores, (t, n, first), values, count - first)

    return score
