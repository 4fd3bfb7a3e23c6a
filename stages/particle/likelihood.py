"""How well a particle's noise explains a frame: the paper's likelihood, and the soft one.

Under either, the score of particle j and speech component g is a sum over bands of terms in j times
terms in g. All of a frame's scores are therefore one product, `terms @ table`.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cepmill.pipeline.spec import Float32
from cepmill.stages.forward_backward import STRIP, in_strips
from cepmill.stages.gmm import GmmModel
from cepmill.stages.jit import inline
from cepmill.stages.mixture import projection
from cepmill.stages.particle.noise import Noise
from cepmill.stages.vector import (
    LANES,
    exp,
    fma,
    largest,
    load,
    load_first,
    log,
    maximum,
    minimum,
    select,
    splat,
    store,
    store_first,
    total,
)
from cepmill.stages.vts import noisy_variance

IMPOSSIBLE = -1e30
"""The score of a zero weight."""
PHASE = 0.15
"""The variance of the cosine between speech and noise in a band."""
LEAST_VARIANCE = 0.001


class Speech(NamedTuple):
    """A speech model laid out for the kernels, with its components `in_strips` on the last axis."""

    means: Float32
    """(bands, components)."""
    variances: Float32
    inverse_powers: Float32
    """e^-means."""
    table: Float32
    """(2 bands + 2, components): [x², x, 1, c] times this is ln N(x; mean, variance) + c."""
    weights: Float32
    transitions: Float32


@lru_cache(maxsize=8)
def lay_out(model: GmmModel) -> Speech:
    """The padding repeats the last component, with no weight."""
    count = len(model.weights)
    repeated = np.minimum(np.arange(-(-count // STRIP) * STRIP), count - 1)
    means, variances = model.means[repeated], model.variances[repeated]
    table = np.hstack([projection(means, variances), np.ones((len(means), 1))])
    inverse_powers = np.exp(np.minimum(-means, 60))
    parts = means.T, variances.T, inverse_powers.T, table.T, model.weights, model.transitions
    return Speech(*map(in_strips, parts))


@inline
def subtract(
    frame: Float32, particles: Float32, noise: Noise, margin: np.float32, move: bool, terms: Float32
) -> None:
    """Equation 4's terms: [x², x, 1, ln Jacobian], where x = y + ln(1 - e^(n - y)).

    Noise within `margin` of the observation is taken to lie just that far below it, and pays for
    the distance as for a step of its own. With `move`, the particle stays there. With no margin,
    a particle that reaches the observation is impossible, as in the paper.
    """
    bands = len(frame)
    for j in range(len(particles)):
        cost, nearest = splat(0), splat(IMPOSSIBLE)
        for d in range(0, bands, LANES):
            left = bands - d
            y, white = load_first(frame, d, left), load_first(noise.white, d, left)
            gap = load(particles, (j, d)) + load_first(noise.mean, d, left) - y
            gap = select(white > 0, gap, -80)  # lanes past the last band hold no noise
            excess = maximum(gap + margin, 0)
            loss = log(maximum(1 - exp(gap - excess), 1e-7))
            cost += loss + 0.5 * excess * excess / maximum(white, LEAST_VARIANCE)
            nearest = maximum(nearest, gap)
            store_first(terms, (j, d), (y + loss) * (y + loss), left)
            store_first(terms, (j, bands + d), y + loss, left)
            if move:
                store(particles, (j, d), load(particles, (j, d)) - excess)
        terms[j, 2 * bands] = 1
        terms[j, 2 * bands + 1] = -total(cost) if margin > 0 or largest(nearest) < 0 else IMPOSSIBLE


@inline
def distances(particles: Float32, centre: Float32, terms: Float32) -> None:
    """The soft likelihood's terms: [δ², δ, 1, 0], where δ is a particle minus `centre`."""
    bands = len(centre)
    for j in range(len(particles)):
        for d in range(0, bands, LANES):
            distance = load(particles, (j, d)) - load_first(centre, d, bands - d)
            store_first(terms, (j, d), distance * distance, bands - d)
            store_first(terms, (j, bands + d), distance, bands - d)
        terms[j, 2 * bands], terms[j, 2 * bands + 1] = 1, 0


@inline
def expand(
    frame: Float32, centre: Float32, speech: Speech, noise: Noise, first_order: bool, table: Float32
) -> None:
    """The table of ln N(y; μ + Δ + (1 - J) δ, V) as a polynomial in δ. It uses up `centre`.

    Δ, J and V are those of `vts.add_noise` at the noise `centre`, with its white part integrated
    out. The paper's expansion is of order zero, and leaves V as the speech's own variance.
    """
    bands, powers = len(frame), centre
    for d in range(0, bands, LANES):
        level = load_first(centre, d, bands - d) + load_first(noise.mean, d, bands - d)
        store_first(powers, d, exp(minimum(level, 20)), bands - d)
    for g in range(0, table.shape[1], LANES):
        cost, volume = splat(0), splat(1)
        for d in range(bands):
            ratio = fma(load(speech.inverse_powers, (d, g)), powers[d], 1)
            share = 1 / minimum(ratio, 1e9)
            rest, variance = 1 - share, load(speech.variances, (d, g))
            if first_order:
                variance = noisy_variance(share, variance, noise.white[d], PHASE)
            variance += LEAST_VARIANCE
            residual = frame[d] - load(speech.means, (d, g)) - log(ratio)
            precision = 1 / variance
            store(table, (d, g), -0.5 * rest * rest * precision)
            store(table, (bands + d, g), rest * residual * precision)
            cost = fma(residual * residual, precision, cost)
            volume *= variance
            if d % 8 == 7 or d == bands - 1:  # one logarithm serves eight bands
                cost, volume = cost + log(volume), splat(1)
        store(table, (2 * bands, g), -0.5 * cost)
