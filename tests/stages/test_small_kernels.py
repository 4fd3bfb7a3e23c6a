"""The kernels that no larger oracle pins down, each against its literal definition."""

from itertools import groupby

import numpy as np
import pytest

from cepmill.stages.cckf.hops import hops_at
from cepmill.stages.cckf.paper import _expect_speech
from cepmill.stages.cckf.recording import _gather, _spread
from cepmill.stages.kalman import peak
from cepmill.stages.lda import _add_outer
from cepmill.stages.logmel import remove_offset
from cepmill.stages.mask.network import Network
from cepmill.stages.recogniser.audible import audible
from cepmill.stages.recogniser.estimation import _add_path
from cepmill.stages.recogniser.mllr import _add_precisions
from cepmill.stages.resample import _next_zeros

pytestmark = pytest.mark.oracle


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def gappy(rng):
    """Samples with runs of zeros of many lengths."""
    sounding = np.repeat(np.arange(60) % 2, rng.integers(1, 30, 60))
    return np.float32(sounding * rng.normal(size=len(sounding)))


def zero_runs(samples, least):
    at = 0
    for zero, run in groupby(samples == 0):
        start, at = at, at + len(list(run))
        if zero and at - start >= least:
            yield start, at


def test_the_peak_of_any_length(gappy):
    for length in range(70):
        assert peak(gappy[:length]) == np.abs(gappy[:length]).max(initial=0)


def test_offset_compensation_comes_to_rest_in_silence(gappy):
    expected, y = np.zeros(len(gappy)), 0.0
    for n, step in enumerate(np.diff(np.float64(gappy), prepend=0)):
        expected[n] = y = step + 0.999 * y if gappy[max(n - 10, 0) : n + 1].any() else 0.0
    np.testing.assert_allclose(remove_offset(gappy, 10), expected, rtol=1e-6)


def test_the_next_run_of_zeros(gappy):
    start = 0
    for run in zero_runs(gappy, 12):
        assert _next_zeros(gappy, start, 12) == run
        start = run[1] + 1
    assert _next_zeros(gappy, start, 12) == (len(gappy), len(gappy))


def test_silence_is_cut_out_and_put_back(gappy):
    expected = np.zeros(len(gappy), bool)
    for start, stop in zero_runs(gappy, 12):
        expected[start:stop] = True
    silent, out = np.zeros_like(expected), np.empty_like(gappy)
    count = _gather(gappy, 0.0, 12, silent, out)
    np.testing.assert_array_equal(silent, expected)
    np.testing.assert_array_equal(out[:count], gappy[~expected])
    _spread(gappy, silent, count, out)
    np.testing.assert_array_equal(out, gappy)


def test_autocorrelations_are_the_spectrums_inverse_transform(rng):
    power = rng.lognormal(0, 2, (7, 257)).astype(np.float32)
    expected = np.fft.irfft(np.float64(power))[:, :17] * [1 + 1e-7, *[1] * 16]
    np.testing.assert_allclose(hops_at(16000).autocorrelations(power, 16), expected, atol=1e-11)


def test_the_decision_directed_rule(rng):
    power, noise = (rng.lognormal(0, 2, shape).astype(np.float32) for shape in [(9, 21), 21])
    expected, previous = [], np.maximum(power[0] / noise - 1, 0)
    for ratio in np.float64(power) / noise:
        snr = np.maximum(0.9 * previous + 0.1 * np.maximum(ratio - 1, 0), 0.03)
        previous = (gain := snr / (1 + snr)) ** 2 * ratio
        expected.append((previous + gain) * noise)
    _expect_speech(power, noise)
    np.testing.assert_allclose(power, expected, rtol=1e-4)


@pytest.mark.parametrize("across", [1, 3])
@pytest.mark.parametrize(("times", "dilation"), [(1, 1), (9, 1), (9, 2), (3, 8), (32, 4)])
def test_the_masks_convolutions(rng, times, dilation, across):
    x, weights = rng.normal(size=(2, times, 4, 5)), rng.normal(size=(3 * across * 5 + 1, 7))
    padded = np.pad(x, [(0, 0), (dilation, dilation), (across // 2, across // 2), (0, 0)])
    taps, expected = weights[:-1].reshape(3, across, 5, 7), weights[-1]
    for t, f in np.ndindex(3, across):
        expected = expected + padded[:, t * dilation :][:, :times, f : f + 4] @ taps[t, f]
    found = Network({"layer": weights}).convolve("layer", np.float32(x), across, dilation)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_outer_products_by_class(rng):
    frames, classes = rng.normal(size=(50, 5)).astype(np.float32), rng.integers(0, 3, 50)
    _add_outer(sums := np.zeros((3, 5, 5)), classes, frames)
    expected = np.einsum("tc,ti,tj->cij", np.eye(3)[classes], frames, frames)
    np.testing.assert_allclose(sums, expected, atol=1e-5)


def test_frames_near_a_repeated_one_are_inaudible(rng):
    frames = rng.normal(size=(80, 3)).astype(np.float32)
    frames[1], frames[40:44], frames[71, :2] = frames[0], 0, frames[70, :2]
    distance = np.abs(np.arange(80)[:, None] - [0, 1, 40, 41, 42, 43]).min(1)
    np.testing.assert_array_equal(audible(frames), distance > 9)


def test_the_counts_along_a_path():
    chain_of = np.int32([0, 0, 1, 1, 1])
    places, lengths = np.int32([0, 1, 2, 4, 2, 3, 4, 0]), np.arange(1, 9, dtype=np.int32)
    frames, visits, passes = np.zeros(5), np.zeros(5), np.zeros(2)
    _add_path(frames, visits, passes, chain_of, places, lengths)
    np.testing.assert_array_equal(frames, np.bincount(places, lengths))
    np.testing.assert_array_equal(visits, np.bincount(places))
    assert passes.tolist() == [2, 2]


def test_each_frames_expected_precisions(rng):
    means, variances = rng.normal(size=(6, 3)), rng.uniform(0.5, 2, (6, 3))
    shares = rng.dirichlet(np.ones(6), 4).astype(np.float32)
    rows, owners = np.indices(shares.shape, np.int32).reshape(2, -1)
    found = np.zeros((2, 4, 3), np.float32)
    _add_precisions(*found, means, variances, rows, owners, shares.ravel())
    np.testing.assert_allclose(found, shares @ [1 / variances, means / variances], atol=1e-5)
