"""The particle filter's kernels against its equations, in float64 and one particle at a time."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from cepmill.stages.gmm import GmmModel
from cepmill.stages.particle.likelihood import LEAST_VARIANCE, PHASE, lay_out
from cepmill.stages.particle.noise import Noise
from cepmill.stages.particle.sir import DRAWS, Settings, expected_shift, normals, track
from cepmill.stages.vts import add_noise

pytestmark = pytest.mark.oracle


def problem(bands, components=5, particles=7, frames=12):
    rng = np.random.default_rng(bands)
    speech = GmmModel(
        rng.dirichlet(np.full(components, 5)),
        rng.normal(0, 1, (components, bands)),
        rng.uniform(0.5, 2, (components, bands)),
        rng.dirichlet(np.full(components, 5), components),
    )
    parts = (
        rng.normal(-1, 0.3, bands),
        0.7 * np.eye(bands) + rng.normal(0, 0.03, (bands, bands)),
        *rng.uniform(0.1, 0.3, (3, bands)),
    )
    noise = Noise(*(part.astype(np.float32) for part in parts))
    clean = speech.means[rng.integers(components, size=frames)]
    y = np.logaddexp(clean + rng.normal(0, 1, clean.shape), noise.mean).astype(np.float32)
    return y, speech, noise, rng.normal(0, 0.3, (particles, bands)), rng.random((frames, 2))


def paper_scores(y, n, speech, noise, margin):
    """Equations 3 and 4 for one particle: the noise it keeps, x, and each component's score."""
    excess = np.maximum(n - (y - margin), 0)
    if not margin and (n >= y).any():
        return n, y, np.full(len(speech.weights), -np.inf)
    loss = np.log(1 - np.exp(n - excess - y))
    scores = norm.logpdf(y + loss, speech.means, np.sqrt(speech.variances)).sum(1)
    return n - excess, y + loss, scores - loss.sum() - (excess**2 / (2 * noise.white)).sum()


def soft_scores(y, n, centre, speech, noise):
    shift = np.log(1 + np.exp(centre - speech.means))
    j = np.exp(-shift)
    variance = j**2 * speech.variances + (1 - j) ** 2 * noise.white + 4 * PHASE * j * (1 - j)
    mean = speech.means + shift + (1 - j) * (n - centre)
    return norm.logpdf(y, mean, np.sqrt(variance + LEAST_VARIANCE)).sum(1)


def literal(frames, speech, noise, start, chances, settings):
    """Each frame's mean noise, component evidence, direct estimate and loss of all weights."""
    count, bands = start.shape
    n, prior = noise.mean + start, speech.weights
    for t, y in enumerate(frames.astype(float)):
        for j in range(count if t else 0):
            at = (int(chances[t, 0] * DRAWS) + j * (bands + 1)) % DRAWS
            common, *own = normals(bands)[at : at + bands + 1]
            step = noise.own * own + noise.common * common
            n[j] = noise.mean + noise.feedback.T @ (n[j] - noise.mean) + step
        each = [paper_scores(y, row, speech, noise, settings.margin) for row in n]
        kept, x, scores = map(np.array, zip(*each, strict=True))
        if settings.soft:
            scores = np.array([soft_scores(y, row, n.mean(0), speech, noise) for row in n])
        else:
            n = kept
        scores *= settings.exponent
        lost = np.isinf(scores).all()
        weights = np.ones(count) / count if lost else softmax(logsumexp(scores, 1, prior))
        if settings.soft:
            evidence = softmax(logsumexp(scores, 0))
            prior = prior * evidence / (prior @ evidence) @ speech.transitions
        else:
            shifted = np.logaddexp(speech.means, weights @ n)
            scores = norm.logpdf(y, shifted, np.sqrt(speech.variances + LEAST_VARIANCE))
            evidence = softmax(settings.exponent * scores.sum(1))
        yield weights @ n, evidence, weights @ x, lost
        n = n[np.searchsorted(weights.cumsum(), (np.arange(count) + chances[t, 1]) / count)]


@pytest.mark.parametrize("bands", [3, 16, 23])
@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(
    ("soft", "margin", "exponent"), [(True, 0.2, 0.3), (False, 0.2, 0.7), (False, 0.0, 1.0)]
)
def test_the_filter_follows_its_equations(bands, direct, soft, margin, exponent):
    y, speech, *rest = problem(bands)
    settings = Settings(soft, direct, margin, exponent)
    found = track(y, lay_out(speech), *rest, settings)
    noise, evidence, clean, lost = map(
        np.array, zip(*literal(y, speech, *rest, settings), strict=True)
    )
    np.testing.assert_array_equal(found.lost, lost)
    np.testing.assert_allclose(found.noise, noise, atol=1e-3)
    if direct:
        np.testing.assert_allclose(found.direct, clean, atol=2e-3)
    else:
        shares = found.evidence[:, :5] / found.evidence[:, :5].sum(1, keepdims=True)
        np.testing.assert_allclose(shares, evidence, atol=1e-3)


def test_weights_vanish_only_without_a_margin():
    y, speech, *rest = problem(23)
    printed, repaired = (
        track(y - 0.3, lay_out(speech), *rest, Settings(False, True, margin, 1.0))
        for margin in (0.0, 0.2)
    )
    assert printed.lost.any()
    np.testing.assert_array_equal(printed.direct[printed.lost], (y - 0.3)[printed.lost])
    assert not repaired.lost.any()


@pytest.mark.parametrize("bands", [1, 20, 80])
def test_expected_shift_is_equation_10(bands):
    rng = np.random.default_rng(0)
    noise, means = rng.normal(0, 5, (9, bands)), rng.normal(0, 5, (6, bands))
    posteriors = rng.dirichlet(np.full(6, 5), 9)
    expected = np.einsum("tg,tgd->td", posteriors, np.log(1 + np.exp(noise[:, None] - means)))
    found = expected_shift(*(a.astype(np.float32) for a in (noise, posteriors, means)))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_expansion_predicts_the_moments_of_sampled_sums():
    rng = np.random.default_rng(0)
    means = np.array([-200.0, -3, 0, 2, 200])
    x, n = rng.normal(means, 0.1, (50_000, 5)), rng.normal(0, 0.05, (50_000, 5))
    speech, noise = np.full((1, 5), 0.01), np.full((1, 1), 0.0025)
    y, noisy = np.logaddexp(x, n), add_noise(means[None], speech, np.zeros((1, 1)), noise)
    np.testing.assert_allclose(means + noisy.shift[0, 0], y.mean(0), atol=0.005)
    np.testing.assert_allclose(noisy.variances[0, 0], y.var(0), rtol=0.03)


@pytest.mark.oracle
def test_the_expansion_follows_its_equations():
    rng = np.random.default_rng(0)
    x, n = rng.normal(0, 15, (3, 37)), rng.normal(0, 15, (2, 3, 1))
    c, b = rng.uniform(0.1, 2, x.shape), rng.uniform(0.1, 2, n.shape)
    shift = np.logaddexp(x, n) - x
    j = np.exp(-shift)
    expected = shift, j, j**2 * c + (1 - j) ** 2 * b + 4 * 0.1 * j * (1 - j)
    found = add_noise(x, c, n[..., 0], b[..., 0], phase=0.1)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
