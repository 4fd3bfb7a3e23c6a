"""How additive noise moves a Gaussian of log spectra, by a vector Taylor series (VTS)."""

from typing import NamedTuple

import numpy as np

from cepmill.pipeline.spec import Array, Float32
from cepmill.stages.jit import inline, kernel
from cepmill.stages.vector import (
    LANES,
    Vector,
    exp,
    fma,
    load_first,
    log,
    maximum,
    minimum,
    store_first,
)


class Noisy(NamedTuple):
    """Gaussians of noisy log spectra. Each part is (noises, bands, Gaussians)."""

    shift: Array
    """Δ = ln(1 + e^(n - μ)), by which the noise raises the mean: Kraft and Wölfel's equation 9."""
    share: Array
    """J = e^-Δ, the speech's share of the power and the slope of the result in the speech."""
    variances: Array
    """J² times the speech's variance, plus (1 - J)² times the noise's, plus the phase term."""


def add_noise(
    means: Array, variances: Array, noise_means: Array, noise_variances: Array, phase: float = 0.0
) -> Noisy:
    """Expand y = ln(e^x + e^n) to first order around the means of speech x and noise n, in nats.

    The speech is (bands, Gaussians) and the noise (noises, bands). The noisy means are
    `means + shift`. With full covariances C and B, use the shares to form
    J C J + (I - J) B (I - J).
    """
    given = means, variances, noise_means, noise_variances
    parts = np.empty((3, len(noise_means), *means.shape), np.float32)
    _add_noise(parts, phase, *(np.ascontiguousarray(part, np.float32) for part in given))
    return Noisy(*parts)


@inline
def noisy_variance(share: Vector, speech: Vector, noise: Vector, phase: float) -> Vector:
    """J² speech + (1 - J)² noise + 4 phase J (1 - J), from the two variances.

    `phase` is the variance of the cosine between speech and noise in a band.
    """
    rest = 1 - share
    return fma(rest * rest, noise, share * fma(share, speech, 4 * phase * rest))


@kernel
def _add_noise(
    out: Float32,
    phase: float,
    means: Float32,
    variances: Float32,
    noise_means: Float32,
    noise_variances: Float32,
) -> None:
    for n, d in np.ndindex(noise_means.shape):
        for g in range(0, means.shape[1], LANES):
            left = means.shape[1] - g
            gap = noise_means[n, d] - load_first(means, (d, g), left)
            ratio = 1 + exp(minimum(maximum(gap, -40), 20))
            speech = load_first(variances, (d, g), left)
            spread = noisy_variance(1 / ratio, speech, noise_variances[n, d], phase)
            store_first(out, (0, n, d, g), log(ratio) + maximum(gap - 20, 0), left)
            store_first(out, (1, n, d, g), 1 / ratio, left)
            store_first(out, (2, n, d, g), spread, left)
