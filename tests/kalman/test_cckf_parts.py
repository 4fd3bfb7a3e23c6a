import dense_kalman
import numpy as np
import pytest
from ar_signals import draw, random_models
from scipy.signal import lfilter
from scipy.stats import multivariate_normal

from cepmill.pipeline.data import Observations
from cepmill.pipeline.spec import Kind, Spec
from cepmill.pipeline.stage import Context
from cepmill.stages.cckf.codebook import ArCodebook, Codebook
from cepmill.stages.cckf.gaussians import noisy_scores
from cepmill.stages.cckf.hops import hops_at
from cepmill.stages.cckf.paper import fit_frames, is_stable
from cepmill.stages.cckf.recording import filter_recording
from cepmill.stages.cckf.soft import Surroundings, adapt
from cepmill.stages.cckf.states import CckfNoise, CckfSpeech, SpeechStates, fit_states
from cepmill.stages.vts import add_noise

BANDS = 18
WAVE = Spec(Kind.WAVEFORM, 8000)


def fit(estimator, waves):
    seen = [estimator.observe(wave.astype(np.float32), Context(WAVE)) for wave in waves]
    return estimator.fit(Observations(seen, WAVE))


def covariances(rng, count, dims):
    roots = rng.normal(0, 0.4, (count, dims, dims))
    return roots @ roots.transpose(0, 2, 1) + 0.05 * np.eye(dims)


@pytest.mark.oracle
def test_noisy_gaussians_score_as_their_definition():
    rng, dims = np.random.default_rng(0), 18
    means, speech = rng.normal(0, 2, (35, dims)), covariances(rng, 35, dims)
    levels, noise = rng.normal(0, 1, (2, dims)), covariances(rng, 2, dims)
    rows = rng.normal(0, 2, (7, dims))
    diagonals = speech.diagonal(0, 1, 2).T, noise.diagonal(0, 1, 2)
    noisy = add_noise(means.T, diagonals[0], levels, diagonals[1])
    halves = noisy_scores(rows, means.T + noisy.shift, speech.transpose(1, 2, 0), noisy, noise, 0.5)
    scores = 2 * halves - dims / 2 * np.log(2 * np.pi)
    for n, k in np.ndindex(2, 35):
        mean = np.logaddexp(means[k], levels[n])
        j = np.diag(np.exp(means[k] - mean))
        rest = np.eye(dims) - j
        density = multivariate_normal(mean, j @ speech[k] @ j + rest @ noise[n] @ rest)
        np.testing.assert_allclose(scores[:, n, k], density.logpdf(rows), rtol=1e-3)


@pytest.mark.oracle
@pytest.mark.parametrize("update", ["fixed", "free", "codebook"])
def test_a_step_of_em_maximises_equation_15(update):
    rng, order, hop, frames = np.random.default_rng(0), 3, 80, 20
    speech, noise = (random_models(rng, frames, order) for _ in range(2))
    y = (draw(rng, speech, hop) + draw(rng, noise, hop)).astype(np.float32)
    books = [random_models(rng, 50, order).polynomials.astype(np.float32) for _ in range(2)]
    choice = Codebook(books[1]) if update == "codebook" else update
    found = fit_frames(y, speech, noise, hop, Codebook(books[0]), choice, 1)

    def best(entries, moments):
        residuals = [a @ moments @ a / hop for a in entries]
        return entries[np.argmin(residuals)], min(residuals)

    state = dense_kalman.start(order)
    for t, models in enumerate(zip(*speech, *noise, strict=True)):
        _, sums, state = dense_kalman.filter_frame(y[t * hop :][:hop], *models, state)
        of_speech, of_noise, expected = sums[:4, :4], sums[4:, 4:], models[2:]
        if update == "free":
            expected = best(
                [np.r_[1, -np.linalg.solve(of_noise[1:, 1:], of_noise[1:, 0])]], of_noise
            )
        elif update == "codebook" and best(books[1], of_noise)[1] < best(models[2:3], of_noise)[1]:
            expected = best(books[1], of_noise)
        for got, (a, variance) in zip(found, (best(books[0], of_speech), expected), strict=True):
            np.testing.assert_allclose(got.polynomials[t], a, atol=0.02)
            assert got.variances[t] == pytest.approx(variance, rel=0.02)


def test_stability_agrees_with_the_roots():
    polynomials = np.c_[np.ones(300), np.random.default_rng(0).normal(0, 0.4, (300, 5))]
    expected = [np.abs(np.roots(a)).max() < 1 for a in polynomials]
    assert 50 < sum(expected) < 250
    np.testing.assert_array_equal(is_stable(polynomials), expected)


@pytest.mark.parametrize("rate_hz", [8000, 11025, 16000])
def test_spectra_give_back_the_model_of_an_ar_process(rate_hz):
    true, hops = [1, -1.2, 0.6], hops_at(rate_hz)
    x = lfilter([0.1], true, np.random.default_rng(0).normal(size=10 * rate_hz)).astype(np.float32)
    [polynomial], [variance] = hops.ar_models(hops.power(x).mean(0, keepdims=True), 2)
    np.testing.assert_allclose(polynomial, true, atol=0.02)
    assert variance == pytest.approx(0.01, rel=0.03)


def test_a_codebook_learns_the_models_behind_its_corpus():
    rng = np.random.default_rng(0)
    true = random_models(rng, 3, 4, radius=0.9).polynomials
    waves = [lfilter([0.01], a, rng.normal(size=40_000)) for a in true]
    book = fit(ArCodebook(entries=12, order=4), waves).polynomials
    assert np.abs(true[:, None] - book).max(2).min(1).max() < 0.1
    assert is_stable(book).all()


def test_a_small_corpus_gives_a_small_codebook():
    wave = np.random.default_rng(0).normal(0, 0.1, 8000)
    assert fit(ArCodebook(), [wave, np.zeros(900), np.zeros(0)]).polynomials.shape == (50, 11)


@pytest.mark.parametrize("estimator", [ArCodebook(), CckfSpeech(), CckfNoise()])
def test_a_silent_corpus_is_refused(estimator):
    with pytest.raises(ValueError, match="nothing to learn"):
        fit(estimator, [np.zeros(8000)])


def test_too_little_speech_is_refused():
    with pytest.raises(ValueError, match="too few"):
        fit(CckfSpeech(), [np.random.default_rng(0).normal(0, 0.1, 8000)])


@pytest.mark.oracle
def test_states_recover_a_markov_chain():
    rng = np.random.default_rng(0)
    means, spreads = np.array([[0, 0, 0], [9, 9, 9]]), covariances(rng, 2, 3)
    path = np.tile([0] * 15 + [1] * 5, 400)
    draws = [rng.multivariate_normal(means[k], spreads[k], len(path)) for k in range(2)]
    frames = np.where(path[:, None], draws[1], draws[0]).astype(np.float32)
    states = SpeechStates(*fit_states(Observations(np.split(frames, 4), WAVE), 2, 1000))
    order = np.argsort(states.means[:, 0])
    np.testing.assert_allclose(states.weights[order], [0.75, 0.25], atol=1e-3)
    np.testing.assert_allclose(states.means[order], means, atol=0.06)
    np.testing.assert_allclose(states.covariances[order], spreads + 0.02 * np.eye(3), atol=0.1)
    np.testing.assert_allclose(states.transitions.diagonal()[order], [14 / 15, 4 / 5], atol=0.01)


def test_adaptation_finds_the_channel_and_the_noise():
    rng, flat = np.random.default_rng(0), np.ones(BANDS, np.float32)
    means = np.outer([-12, 0], flat)
    parts = np.full(2, 0.5), means, np.array([0.1 * np.eye(BANDS)] * 2), np.full((2, 2), 0.5)
    speech = SpeechStates(*(part.astype(np.float32) for part in parts))
    channel = np.linspace(-1, 0.3, BANDS)
    clean = means[rng.integers(2, size=3000)] + channel + rng.normal(0, 0.1**0.5, (3000, BANDS))
    frames = np.logaddexp(clean, rng.normal(-5, 0.5, clean.shape)).astype(np.float32)
    around = Surroundings(0 * flat, -5.8 * flat, 0.6 * flat)
    for _ in range(5):
        around = adapt(frames, speech, around)
    np.testing.assert_allclose(around.channel, channel, atol=0.07)
    np.testing.assert_allclose(around.noise_mean, -5, atol=0.1)
    np.testing.assert_allclose(around.noise_variance, 0.25, atol=0.07)


@pytest.mark.parametrize("length", [256, 399, 401, 160_077])
def test_each_audible_sample_is_filtered_once_from_the_original(length):
    hops, rng = hops_at(8000), np.random.default_rng(0)
    sound = rng.uniform(0.1, 1, length).astype(np.float32)
    samples = np.insert(sound, [0] * 80 + [length // 2] * 500 + [length] * 99, 0)

    def negate(own, scene, span):
        assert own.min() > 0
        return -own[span.start * hops.hop : span.stop * hops.hop]

    np.testing.assert_array_equal(filter_recording(samples, hops, negate, 99), -samples)
