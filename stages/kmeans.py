"""k-means, and the nearest-entry search that it shares with the codebook of AR models."""

import math

import numpy as np
from numpy.typing import NDArray

from cepmill.pipeline.spec import Array, Float32, Float64
from cepmill.stages.jit import inline, kernel
from cepmill.stages.vector import (
    LANES,
    TILE,
    Vector,
    aligned_zeros,
    fma,
    load,
    minimum,
    select,
    splat,
    splat_as,
    store_first,
)

Indices = NDArray[np.int32]

_OVERSHOOT = 1.9
_TOLERANCE = 1e-5


def kmeans(rows: Array, count: int, seed: int = 0, passes: int = 300) -> Float64:
    """(count, dims): centres of (rows, dims) with a low sum of squared distances.

    Greedy k-means++ places a few centres too many. After some passes of Lloyd's algorithm, the
    pairs that are least worth keeping apart are merged, which frees the result from much of the
    luck of the start. At most `passes` more then follow.
    """
    if not 0 < count <= len(rows):
        raise ValueError(f"cannot form {count} clusters from {len(rows)} rows")
    origin = rows.mean(0, dtype=np.float64).astype(np.float32)
    points = np.ascontiguousarray(rows - origin, np.float32)
    rng = np.random.default_rng(seed)
    sample = points[rng.permutation(len(points))[: max(64 * count, 16_384)]]
    centres = _spread_out(sample, min(count + count // 4, len(sample)), rng)
    centres = _merge(*_lloyd(points, centres, 10), count)
    return np.asarray(_lloyd(points, centres, passes)[0] + origin)


def nearest(rows: Array, centres: Array) -> Indices:
    """(rows,): the number of each row's nearest centre."""
    origin = centres.mean(0).astype(np.float32)
    moved = centres - origin
    return least_products(rows - origin, -2 * moved, (moved**2).sum(1))[0]


def least_products(
    rows: Array, table: Array, offsets: Array | None = None
) -> tuple[Indices, Float32]:
    """For each row, the entry of `table` with the least `row @ entry + offset`, and that value.

    The search is exhaustive and in float32. Of equal entries the first wins.
    """
    offsets = np.zeros(len(table), np.float32) if offsets is None else offsets
    winners, values = np.empty(len(rows), np.int32), np.empty(len(rows), np.float32)
    rows, table, offsets = (np.require(a, np.float32, ["C", "W"]) for a in (rows, table, offsets))
    _search(rows, table, offsets, winners, values)
    return winners, values


def cluster_means(
    rows: Float32, owners: Indices, count: int, misfit: Array
) -> tuple[Float64, Float64]:
    """Each cluster's mean and size. Empty clusters restart at the rows of greatest `misfit`."""
    sums, sizes = np.zeros((count, rows.shape[1])), np.zeros(count)
    _accumulate(rows, owners, sums, sizes)
    if len(empty := np.flatnonzero(sizes == 0)):
        sums[empty] = rows[np.argsort(-misfit, kind="stable")[: len(empty)]]
    return sums / np.maximum(sizes, 1)[:, None], sizes


def _lloyd(points: Float32, centres: Float64, passes: int) -> tuple[Float64, Float64]:
    """The clusters' means and sizes, once a pass gains next to nothing.

    A centre moves almost twice as far as to its mean, which still lowers the sum, in fewer passes.
    """
    squares, previous = np.einsum("ij,ij->i", points, points, dtype=np.float64), math.inf
    for _ in range(max(passes, 1)):
        owners, scores = least_products(points, -2 * centres, (centres**2).sum(1))
        distances = squares + scores
        means, sizes = cluster_means(points, owners, len(centres), distances)
        inertia = distances.sum() - sizes @ ((means - centres) ** 2).sum(1)
        if previous - inertia <= _TOLERANCE * abs(inertia):
            break
        step = np.where(sizes > 1, _OVERSHOOT, 1)[:, None]
        centres, previous = centres + step * (means - centres), inertia
    return means, sizes


def _merge(means: Float64, sizes: Float64, count: int) -> Float64:
    """Join the disjoint pairs that add least to the sum (Ward's cost) until `count` are left."""
    sizes, squares = sizes + 1e-9, (means**2).sum(1)
    costs = (squares[:, None] + squares - 2 * means @ means.T) / (1 / sizes[:, None] + 1 / sizes)
    costs[np.tril_indices(len(means))] = np.inf
    kept = np.ones(len(means), bool)
    for _ in range(len(means) - count):
        a, b = divmod(int(costs.argmin()), len(means))
        means[a] += (means[b] - means[a]) * sizes[b] / (sizes[a] + sizes[b])
        costs[[a, b]] = costs[:, [a, b]] = np.inf
        kept[b] = False
    return means[kept]


def _spread_out(points: Float32, count: int, rng: np.random.Generator) -> Float64:
    """Greedy k-means++: of a few far points, each next centre is the one that helps most."""
    squares = np.einsum("ij,ij->i", points, points)
    columns = np.vstack([-2 * points.T, squares])
    distances = np.full(len(points), np.inf, np.float32)
    chosen, trials = [], np.zeros(1, np.intp)
    for _ in range(count):
        after = points[trials] @ columns[:-1] + columns[-1] + squares[trials, None]
        best = np.minimum(after, distances, out=after).sum(1).argmin()
        chosen.append(trials[best])
        distances = np.maximum(after[best], 0)
        reach = distances.cumsum(dtype=np.float64)
        trials = reach.searchsorted(reach[-1] * rng.random(2 + int(2 * math.log(count))))
    return points[chosen].astype(np.float64)


@kernel
def _accumulate(rows: Float32, owners: Indices, sums: Float64, sizes: Float64) -> None:
    for i in range(len(rows)):
        owner = owners[i]
        sizes[owner] += 1
        for j in range(rows.shape[1]):
            sums[owner, j] += rows[i, j]


@inline
def _better(value: Vector, entry: int, least: Vector, winner: Vector) -> tuple[Vector, Vector]:
    return minimum(least, value), select(value < least, entry, winner)


@kernel
def _search(
    rows: Float32, table: Float32, offsets: Float32, winners: Indices, values: Float32
) -> None:
    """One or two vectors of rows meet four entries at a time, so the products stay in registers."""
    dims, last = rows.shape[1], len(table) - 1
    columns = aligned_zeros((dims, 2 * LANES), np.float32)
    for first in range(0, len(rows), TILE):
        left = len(rows) - first
        for i in range(min(left, TILE)):
            for j in range(dims):
                columns[j, i] = rows[first + i, j]
        least_p = least_q = splat(np.inf)
        winner_p = winner_q = splat_as(0, winners)
        for k0 in range(0, last + 1, 4):
            k1, k2, k3 = min(k0 + 1, last), min(k0 + 2, last), min(k0 + 3, last)
            p0, p1 = q0, q1 = splat(offsets[k0]), splat(offsets[k1])
            p2, p3 = q2, q3 = splat(offsets[k2]), splat(offsets[k3])
            for j in range(dims):
                p, q = load(columns, j), load(columns, (j, LANES))
                t0, t1, t2, t3 = table[k0, j], table[k1, j], table[k2, j], table[k3, j]
                p0, p1, p2, p3 = fma(p, t0, p0), fma(p, t1, p1), fma(p, t2, p2), fma(p, t3, p3)
                q0, q1, q2, q3 = fma(q, t0, q0), fma(q, t1, q1), fma(q, t2, q2), fma(q, t3, q3)
            for k, p, q in ((k0, p0, q0), (k1, p1, q1), (k2, p2, q2), (k3, p3, q3)):
                least_p, winner_p = _better(p, k, least_p, winner_p)
                least_q, winner_q = _better(q, k, least_q, winner_q)
        store_first(values, first, least_p, left)
        store_first(winners, first, winner_p, left)
        if TILE > LANES:
            store_first(values, first + LANES, least_q, left - LANES)
            store_first(winners, first + LANES, winner_q, left - LANES)
